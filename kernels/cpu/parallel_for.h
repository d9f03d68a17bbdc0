/* A parallel for loop over the device's threads, in the device's instruction set.
 *
 * A loop is written once, in plain C, for a ThreadRange: the items that one thread processes.
 * DEFINE_LOOP compiles it for each instruction set and activation type, and run_parallel_for runs
 * it. The ranges depend only on the sizes and the thread count, so reductions over ranges are
 * deterministic. gather.c has short examples. */
#pragma once

#include "kernels/cpu/compiler.h"
#include "kernels/cpu/cpu.h"

constexpr int SCRATCH_BYTES = 3 << 20; /* the workspace has this much for each thread */

typedef struct {
    int64_t first, end; /* of the items */
    DType type;         /* fp32 or bf16; a constant in each compiled version */
    void *scratch;      /* SCRATCH_BYTES of the workspace, private to this range */
} ThreadRange;

typedef void LoopFunction(const void *arguments, ThreadRange range);

typedef struct {
    LoopFunction *portable, *avx2, *avx512;
} Loop;

typedef struct {
    int64_t item_count;
    int64_t item_cost; /* approximate, in elements read */
    DType type;
} LoopCost;

/* The number of ranges that run_parallel_for makes: one for each thread, or 1 if the loop is small.
 */
int count_loop_threads(const Device *device, LoopCost loop_cost);

/* Where a thread may leave a partial result for the caller. Null without a workspace. */
void *get_thread_scratch(const Device *device, int thread_index);

/* Denormals are flushed to zero inside the loop. Returns when every range is complete. */
void run_parallel_for(Device *device, Loop loop, const void *arguments, LoopCost loop_cost);

/* Each branch inlines the body with a constant type, so no test of the type is left in a loop. */
#define DEFINE_LOOP_FUNCTION(name, body)                                                           \
    static void name(const void *arguments, ThreadRange range) {                                   \
        if (range.type == BF16)                                                                    \
            body(arguments, (ThreadRange){range.first, range.end, BF16, range.scratch});           \
        else                                                                                       \
            body(arguments, (ThreadRange){range.first, range.end, FP32, range.scratch});           \
    }

/* Defines the Loop `name` from `INLINE void body(const Arguments *, ThreadRange)`. What the body
 * calls must be INLINE too, or it is compiled only for the oldest instruction set. */
#define DEFINE_LOOP(name, body)                                                                    \
    DEFINE_LOOP_FUNCTION(body##_portable, body)                                                    \
    COMPILED_FOR("avx2,fma")                                                                       \
    DEFINE_LOOP_FUNCTION(body##_avx2, body)                                                        \
    COMPILED_FOR("avx512f,avx512bw,avx512dq,avx512vl,fma")                                         \
    DEFINE_LOOP_FUNCTION(body##_avx512, body)                                                      \
    static const Loop name = {body##_portable, body##_avx2, body##_avx512}

/* The cost of a loop over a tensor's rows, or over its elements. */
static inline LoopCost get_row_loop_cost(Tensor tensor) {
    return (LoopCost){.item_count = tensor.rows, .item_cost = tensor.cols, .type = tensor.type};
}

static inline LoopCost get_element_loop_cost(Tensor tensor) {
    return (LoopCost){.item_count = get_element_count(tensor), .item_cost = 1, .type = tensor.type};
}
