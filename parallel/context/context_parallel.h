/* Context-parallel attention over sequences whose tokens are sharded across ranks: Ulysses within
 * groups, and ring attention or all-gather attention across them. On one rank it is a single kernel
 * call. */
#pragma once

#include "parallel/context/allgather.h"
#include "parallel/context/ring.h"
#include "parallel/context/ulysses.h"

typedef struct {
    int64_t heads, kv_heads, head_dim; /* after tensor parallelism */
    float scale;                       /* of the scores */
    DType type;
    ContextParallelMethod method;
    BatchShape batch;
    bool is_training;
} ContextParallelShape;

/* A qkv tensor has one row per token: the Q heads, the K heads, then the V heads. The tensors up to
 * `dout` are head-sharded: (block, this Ulysses rank's heads). token_* are token-sharded. */
typedef struct {
    Device *device;
    const ProcessGroup *group;
    ContextParallelShape shape;
    Ulysses ulysses;
    Ring ring;
    AllGather all_gather;
    Tensor accumulator; /* fp32: the running output, and later the gradient of qkv */
    Tensor softmax_delta, dout;
    Tensor token_qkv, token_dqkv, token_softmax_delta; /* only with Ulysses */
} ContextParallel;

/* The activations that one layer saves for its backward pass. */
typedef struct {
    Tensor qkv, lse; /* head-sharded */
    Tensor out;      /* (tokens, heads * head_dim) */
} SavedAttention;

ContextParallel context_parallel_allocate_buffers(Arena *arena, Device *device,
                                                  const ProcessGroup groups[AXIS_COUNT],
                                                  ContextParallelShape shape);

/* Returns tensors with shapes and types, and null data. */
SavedAttention get_saved_attention_shapes(const ContextParallel *context);

/* Returns the buffer for the caller's token-sharded qkv. Reusable after the backward pass. */
Tensor context_parallel_get_input(const ContextParallel *context, SavedAttention saved);

/* saved.out =. `window` must be one of the batch's. Collective over the context and Ulysses axes,
 * as is context_parallel_attention_backward. */
void context_parallel_attention_forward(const ContextParallel *context, SavedAttention saved,
                                        const DeviceBatch *batch, int64_t window);

/* Returns the gradient of qkv, in an fp32 scratch buffer. */
Tensor context_parallel_attention_backward(const ContextParallel *context, SavedAttention saved,
                                           const DeviceBatch *batch, int64_t window, Tensor dout);
