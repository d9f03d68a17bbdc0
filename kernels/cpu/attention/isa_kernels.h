/* Attention's kernels for one instruction set: portable.c, avx2.c, avx512.c or avx512_bf16.c. Each
 * defines the vector operations below and then includes the templates, which hold the algorithm.
 *
 *   forward_template.h   a task's forward pass; read this and the next one first
 *   backward_template.h  a task's backward pass
 *   softmax_template.h   the mask and the exponential
 *   packing_template.h   copies between the tensors and a thread's scratch memory
 *   gemm_template.h      register-tiled GEMMs
 *
 * The columns of scores (schedule.h) lie along a vector's lanes, so a softmax never reduces across
 * lanes. An instruction set defines
 *   TARGET                   the attribute that lets a function use the instruction set
 *   Vector, LANES            a vector of LANES floats
 *   TILE_ROWS, TILE_VECTORS  the register tile: 6 x 2, or 4 x 4
 *   PER_WORD                 the matrix operands in a 32-bit word: 1 fp32, or 2 bf16
 *   vector_broadcast(x)      x in every lane
 *   vector_fma(a, b, c)      a * b + c
 *   vector_split(x, &e)      x - floor(x); e = what vector_scale takes for floor(x)
 *   vector_scale(x, e)       x * 2^e
 * and, where PER_WORD is 2,
 *   vector_dot(a, b, c)      c + the dot GEMM of the pairs in each word of a and b
 *   vector_join(a, b)        as bf16: all of a, then all of b
 *   vector_interleave(a, b)  as bf16: a[0], b[0], a[1], b[1]... */
#pragma once

#include "kernels/cpu/attention/schedule.h"
#include "kernels/cpu/parallel_for.h"

/* `results` is an AttentionOutput in the forward pass, and an AttentionGradients in the backward
 * pass. `scratch` is SCRATCH_BYTES that no other thread uses. */
typedef void TaskKernel(const void *results, const AttentionTask *task, void *scratch);

typedef struct {
    TaskKernel *forward, *backward;
} AttentionIsaKernels;

extern const AttentionIsaKernels attention_portable, attention_avx2, attention_avx512,
    attention_avx512_bf16;
