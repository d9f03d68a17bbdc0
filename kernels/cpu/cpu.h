/* The CPU backend and its state. One executable contains code for every instruction set, and
 * selects the best at run time.
 *
 *   parallel_for.h  threads and vectorisation for a plain C loop; most kernels are such loops
 *   attention/      flash attention: start at attention.c
 *   matmul/         GEMM: start at matmul.c
 *
 * A *_template.h file contains code that is compiled once for each instruction set (compiler.h). */
#pragma once

#include "kernels/backend.h"

constexpr int LINE_BYTES = 64;
constexpr int LINE_WORDS = 16; /* a cache line, also in 32-bit words */

/* A CPU that has one of these has all those before it. */
typedef enum { ISA_PORTABLE, ISA_AVX2, ISA_AVX512, ISA_AVX512_BF16 } InstructionSet;

/* What `device->state` points to. */
typedef struct {
    int thread_count;
    InstructionSet isa;   /* tests may lower it between calls */
    bool has_amx;         /* Intel's AMX, for bf16 */
    int local_rank_count; /* that share this node's memory */
} Cpu;

extern const Runtime cpu_runtime;

#define DECLARE_CPU_KERNEL(name, parameters, bytes) void cpu_##name KERNEL_PARAMETERS parameters;
FOR_EACH_KERNEL(DECLARE_CPU_KERNEL)

InstructionSet cpu_get_best_isa(void);
const char *cpu_get_isa_name(InstructionSet isa);

/* "oneDNN 2.6.3". The caller frees it. */
char *describe_onednn_version(void);
