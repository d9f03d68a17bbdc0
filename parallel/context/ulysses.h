/* Ulysses: an all-to-all between token shards (local tokens, all heads) and head shards (the
 * group's tokens, local heads). The ranks hold consecutive ranges of one block, so the token order
 * is preserved. */
#pragma once

#include "parallel/comm/transport.h"

/* A tensor's columns, as up to three sections of heads, such as Q, K and V. A section with fewer
 * heads than the group has ranks replicates each head on several ranks. */
typedef struct {
    int64_t heads[3];
    int64_t width; /* of one head */
} HeadColumns;

/* Returns the number of heads per rank in a section of `head_count` heads. */
int64_t get_ulysses_head_columns(int64_t head_count, int rank_count);

typedef struct {
    Device *device;
    const ProcessGroup *group;
    Tensor packed; /* scratch, as large as the largest head shard */
} Ulysses;

/* head_shard (group size * n, local heads) =, from token_shard (n, all heads). Collective. */
void ulysses_to_heads(const Ulysses *ulysses, Tensor head_shard, Tensor token_shard,
                      HeadColumns columns);

/* The inverse: token_shard =, with replicated heads summed over their ranks. Collective. */
void ulysses_to_tokens(const Ulysses *ulysses, Tensor token_shard, Tensor head_shard,
                       HeadColumns columns);
