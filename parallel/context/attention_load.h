/* Counts of unmasked query-key pairs, queries and keys for each (query_rank, kv_rank) under a token
 * partition. They are exact, and computed without a pass over tokens x ranks. */
#pragma once

#include "parallel/context/mask.h"

typedef struct {
    int64_t pair_count;  /* unmasked query-key pairs */
    int64_t query_count; /* queries of query_rank that attend to any key of kv_rank */
    int64_t key_count;   /* keys of kv_rank that any query of query_rank attends to */
} AttentionLoad;

typedef struct {
    int rank_count;
    AttentionLoad *loads;
} AttentionLoadMatrix;

static inline AttentionLoad *load_matrix_get(AttentionLoadMatrix matrix, int query_rank,
                                             int kv_rank) {
    return &matrix.loads[(int64_t)query_rank * matrix.rank_count + kv_rank];
}

/* Returns a zeroed (rank_count, rank_count) matrix. */
AttentionLoadMatrix load_matrix_create(int rank_count);
void load_matrix_free(AttentionLoadMatrix *matrix);

/* Returns the load of one sequence whose token t is on token_ranks[t]. Fast if the partition has
 * few runs of consecutive tokens. */
AttentionLoadMatrix compute_load_of_runs(const SequenceMask *mask, const int32_t *token_ranks,
                                         int rank_count);

/* Returns the load of one sequence whose token t is on rank t % rank_count. */
AttentionLoadMatrix compute_load_of_stripes(const SequenceMask *mask, int rank_count);

void load_matrix_add(AttentionLoadMatrix sum, AttentionLoadMatrix addend);

typedef struct {
    int64_t pairs, max_rank_pairs; /* unmasked pairs: total, and maximum per query rank */
    int64_t sent_keys;             /* KV rows sent between ranks */
} AttentionLoadTotals;

AttentionLoadTotals load_matrix_sum(AttentionLoadMatrix matrix);
