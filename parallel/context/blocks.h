/* The operations of one ring step: the KV exchange, attention on the received block, and the KV
 * gradient exchange. ring.c and allgather.c differ only in their order. A KV block has one row per
 * token: all K heads, then all V heads. */
#pragma once

#include "kernels/kernels.h"
#include "parallel/comm/transport.h"
#include "parallel/context/batch.h"

/* The attention inputs and outputs of this rank's block in one layer. */
typedef struct {
    Device *device;
    const ProcessGroup *group; /* AXIS_CONTEXT */
    const DeviceBatch *batch;
    int plan_index; /* of the batch's ring plan for the layer's window */
    int64_t head_dim;
    float scale; /* of the scores */
    Tensor q, kv;
    Tensor lse;
    Tensor partial, out;                 /* forward, as in AttentionOutput */
    Tensor dout, softmax_delta, dq, dkv; /* backward */
} LocalAttentionShard;

/* One ring step's buffers. Each has a block's row count; a step uses the first send_count or
 * recv_count rows. */
typedef struct {
    Tensor send, recv;                   /* KV rows */
    Tensor send_gradient, recv_gradient; /* fp32: gradients of `recv` and of `send` */
} RingStepBuffers;

constexpr int RING_STEP_TRANSFER_COUNT = 2;

/* Packs the KV rows to send into buffers.send, and fills `transfers` without starting them. */
void make_kv_exchange(Transfer transfers[RING_STEP_TRANSFER_COUNT],
                      const LocalAttentionShard *shard, int step, RingStepBuffers buffers);

/* Merges attention on buffers.recv into `partial` and `lse`. Steps must run in ascending order,
 * after attend_local_block_forward: the last step with received rows writes `out`. */
void attend_remote_block_forward(const LocalAttentionShard *shard, int step,
                                 RingStepBuffers buffers);

/* dq +=, buffers.send_gradient =. */
void attend_remote_block_backward(const LocalAttentionShard *shard, int step,
                                  RingStepBuffers buffers);

/* Fills `transfers` with those that return the step's KV gradients to their source ranks. */
void make_kv_gradient_exchange(Transfer transfers[RING_STEP_TRANSFER_COUNT],
                               const LocalAttentionShard *shard, int step, RingStepBuffers buffers);

/* dkv += buffers.recv_gradient, scattered to the rows that the step sent. */
void add_returned_kv_gradient(const LocalAttentionShard *shard, int step, RingStepBuffers buffers);

/* Ring step 0, which has no transfer. Its backward pass runs in two halves, which overlap the first
 * KV exchange and the last gradient exchange. */
void attend_local_block_forward(const LocalAttentionShard *shard);
void attend_local_block_backward(const LocalAttentionShard *shard, QueryHalf half);
