/* All-gather attention. The KV exchanges of all ring steps start together and overlap attention on
 * the local block; the KV gradients return in one reduce-scatter. It synchronizes less often than
 * ring attention, and needs more memory. */
#pragma once

#include "parallel/context/blocks.h"

/* Each buffer has one block per remote rank. KV sends finish before the first gradient is written,
 * and received KV is last read before a gradient is received, so KV and gradients share them. */
typedef struct {
    Tensor send, recv;
} AllGather;

/* `kv` specifies a block's shape and type. */
AllGather allgather_allocate_buffers(Arena *arena, int rank_count, Tensor kv, bool is_training);

/* The same results as ring_forward and ring_backward. Collective over AXIS_CONTEXT. */
void allgather_forward(const AllGather *all_gather, const LocalAttentionShard *shard);
void allgather_backward(const AllGather *all_gather, const LocalAttentionShard *shard);
