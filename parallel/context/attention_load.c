#include "parallel/context/attention_load.h"

#include "base/heap.h"

AttentionLoadMatrix load_matrix_create(int rank_count) {
    return (AttentionLoadMatrix){rank_count, NEW(AttentionLoad, (int64_t)rank_count * rank_count)};
}

void load_matrix_free(AttentionLoadMatrix *matrix) { free(matrix->loads); }

static void add_load(AttentionLoad *sum, AttentionLoad addend) {
    sum->pair_count += addend.pair_count;
    sum->query_count += addend.query_count;
    sum->key_count += addend.key_count;
}

/* Consecutive tokens [first, end) on one rank. No query at or after `query_end` attends to them. */
typedef struct {
    int64_t first, end, query_end;
    int rank;
} TokenRun;

/* Returns the first query at or after `query` that attends to no key before `end`. */
static int64_t find_query_end(const SequenceMask *mask, int64_t end, int64_t query) {
    while (query < mask->length && mask->starts[query] < end)
        query++;
    return query;
}

static TokenRun *find_runs(const SequenceMask *mask, const int32_t *token_ranks, int64_t *count) {
    *count = mask->length > 0;
    for (int64_t token = 1; token < mask->length; token++)
        *count += token_ranks[token] != token_ranks[token - 1];
    TokenRun *runs = NEW(TokenRun, *count);
    for (int64_t i = 0, end = 0, query_end = 0; i < *count; i++) {
        int64_t first = end;
        while (end < mask->length && token_ranks[end] == token_ranks[first])
            end++;
        query_end = find_query_end(mask, end, query_end);
        runs[i] = (TokenRun){first, end, query_end, token_ranks[first]};
    }
    return runs;
}

/* Returns how many of `queries` attend to any token of the earlier run `keys`. */
static int64_t count_attending_queries(TokenRun queries, TokenRun keys) {
    return max64(0, min64(keys.query_end, queries.end) - queries.first);
}

/* Returns the pair count of `queries` with all keys before keys.end: all pairs of the attending
 * queries, minus those with later keys. */
static int64_t count_prefix_pairs(const SequenceMask *mask, TokenRun queries, TokenRun keys) {
    int64_t count = count_attending_queries(queries, keys);
    return mask_count_pairs(mask, queries.first, queries.first + count) -
           count * (queries.first - keys.end) - count * (count + 1) / 2;
}

AttentionLoadMatrix compute_load_of_runs(const SequenceMask *mask, const int32_t *token_ranks,
                                         int rank_count) {
    AttentionLoadMatrix matrix = load_matrix_create(rank_count);
    int64_t count;
    TokenRun *runs = find_runs(mask, token_ranks, &count);
    /* Each key counts once per query rank, and each query once per KV rank. */
    int64_t *counted_key_ends = NEW(int64_t, rank_count),
            *counted_query_ends = NEW(int64_t, rank_count);
    for (int64_t i = 0; i < count; i++) {
        TokenRun queries = runs[i];
        int64_t first_uncounted_key =
            max64(mask->starts[queries.first], counted_key_ends[queries.rank]);
        int64_t pairs = mask_count_pairs(mask, queries.first, queries.end);
        for (int64_t k = i; pairs > 0; k--) {
            int64_t prefix_pairs = k > 0 ? count_prefix_pairs(mask, queries, runs[k - 1]) : 0;
            TokenRun keys = runs[k];
            bool is_nearest_run = counted_query_ends[keys.rank] < queries.end;
            add_load(load_matrix_get(matrix, queries.rank, keys.rank),
                     (AttentionLoad){
                         .pair_count = pairs - prefix_pairs,
                         .query_count = is_nearest_run ? count_attending_queries(queries, keys) : 0,
                         .key_count = max64(0, keys.end - max64(keys.first, first_uncounted_key))});
            counted_query_ends[keys.rank] = queries.end;
            pairs = prefix_pairs;
        }
        counted_key_ends[queries.rank] = queries.end;
    }
    free(counted_key_ends);
    free(counted_query_ends);
    free(runs);
    return matrix;
}

/* A token contributes equally to all ranks up to some rank distance, so it is counted once at that
 * distance, and a suffix sum over distances yields the loads. Queries attend to lower ranks, and
 * keys are attended by higher ranks, modulo rank_count. */
AttentionLoadMatrix compute_load_of_stripes(const SequenceMask *mask, int rank_count) {
    AttentionLoadMatrix by_distance = load_matrix_create(rank_count),
                        matrix = load_matrix_create(rank_count);
    for (int64_t token = 0, query_end = 0, rank = 0; token < mask->length; token++) {
        AttentionLoad *rank_loads = load_matrix_get(by_distance, (int)rank, 0);
        int32_t earlier_key_count = (int32_t)token - mask->starts[token];
        query_end = find_query_end(mask, token + 1, query_end);
        rank_loads[rank_count - 1].pair_count += earlier_key_count / rank_count;
        rank_loads[earlier_key_count % rank_count].pair_count++;
        rank_loads[min64(earlier_key_count, rank_count - 1)].query_count++;
        rank_loads[min64(query_end - token, rank_count) - 1].key_count++;
        rank = rank + 1 < rank_count ? rank + 1 : 0;
    }
    for (int rank = 0; rank < rank_count; rank++) {
        AttentionLoad sum = {};
        for (int distance = rank_count - 1; distance >= 0; distance--) {
            add_load(&sum, *load_matrix_get(by_distance, rank, distance));
            add_load(load_matrix_get(matrix, rank, (rank - distance + rank_count) % rank_count),
                     (AttentionLoad){.pair_count = sum.pair_count, .query_count = sum.query_count});
            load_matrix_get(matrix, (rank + distance) % rank_count, rank)->key_count =
                sum.key_count;
        }
    }
    load_matrix_free(&by_distance);
    return matrix;
}

void load_matrix_add(AttentionLoadMatrix sum, AttentionLoadMatrix addend) {
    for (int64_t i = 0; i < (int64_t)sum.rank_count * sum.rank_count; i++)
        add_load(&sum.loads[i], addend.loads[i]);
}

AttentionLoadTotals load_matrix_sum(AttentionLoadMatrix matrix) {
    AttentionLoadTotals totals = {};
    for (int query_rank = 0; query_rank < matrix.rank_count; query_rank++) {
        AttentionLoad rank_total = {};
        for (int kv_rank = 0; kv_rank < matrix.rank_count; kv_rank++)
            add_load(&rank_total, *load_matrix_get(matrix, query_rank, kv_rank));
        totals.pairs += rank_total.pair_count;
        totals.max_rank_pairs = max64(totals.max_rank_pairs, rank_total.pair_count);
        totals.sent_keys +=
            rank_total.key_count - load_matrix_get(matrix, query_rank, query_rank)->key_count;
    }
    return totals;
}
