/* Token partitions (parallel.cp_layout): the ring rank of each token of a packed sequence. Pure
 * functions. */
#pragma once

#include "parallel/context/choices.h"
#include "parallel/context/cost.h"

/* Padding is not assigned. The ranks' token counts differ by at most one. */
typedef struct {
    LayoutKind kind;      /* never LAYOUT_AUTO */
    int32_t *token_ranks; /* (mask->length) */
    AttentionLoadMatrix load;
} TokenPartition;

/* LAYOUT_AUTO selects the layout with the lowest time under `model`. */
TokenPartition partition_tokens(LayoutKind kind, const SequenceMask *mask, int rank_count,
                                CostModel model);
void layout_free(TokenPartition *partition);

/* Returns the load of `partition` under `mask`, which may be any mask of the same sequence. */
AttentionLoadMatrix compute_partition_load(const TokenPartition *partition,
                                           const SequenceMask *mask, int rank_count);

const char *get_layout_name(LayoutKind kind);
