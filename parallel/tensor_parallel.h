/* Tensor parallelism with sequence parallelism. GEMMs process all of the group's tokens and a shard
 * of the heads, FFN columns or vocabulary. Norms and residuals process all columns and a shard of
 * the tokens. These functions convert between the two layouts, at no cost in a group of one. */
#pragma once

#include "parallel/comm/transport.h"

/* Returns this rank's range of `count` heads, columns or token ids. If `count` is less than the
 * group size, as it may be for KV heads, adjacent ranks replicate the same one. Local. */
Range get_local_columns(const ProcessGroup *group, int64_t count);

/* Returns this rank's rows of x (tokens, any). Local. */
Tensor get_local_tokens(const ProcessGroup *group, Tensor x);

/* Fills x (tokens, any) from every rank's local tokens, in place. Collective. */
void all_gather_tokens(const ProcessGroup *group, Tensor x);

/* Sums the fp32 x (tokens, any) over the ranks in place, and returns the local tokens. Collective.
 */
Tensor reduce_scatter_tokens(const ProcessGroup *group, Tensor x);
