/* The ring attention loops. In each step a rank attends to one KV block while the next step's KV
 * exchange is in flight. Each block comes directly from the rank that stores it. In the backward
 * pass, a block's gradient is sent back to that rank during the next step; together these steps are
 * a reduce-scatter of dK and dV. */
#pragma once

#include "parallel/context/blocks.h"

typedef struct {
    Tensor blocks[2], send;
    Tensor gradients[2], recv_gradient; /* fp32 */
} Ring;

/* `kv` specifies a block's shape and type. Allocates nothing if `rank_count` is 1. */
Ring ring_allocate_buffers(Arena *arena, int rank_count, Tensor kv, bool is_training);

/* Forward: shard->out =, lse =. Backward: shard->dq +=, dkv +=. Collective over AXIS_CONTEXT. */
void ring_forward(const Ring *ring, const LocalAttentionShard *shard);
void ring_backward(const Ring *ring, const LocalAttentionShard *shard);
