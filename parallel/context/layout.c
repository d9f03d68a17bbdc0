#include "parallel/context/layout.h"

#include "base/heap.h"
#include "parallel/context/layout_balanced.h"
#include "parallel/context/ring_schedule.h"

/* Assigns equal chunks to ranks 0 to rank_count - 1, and any further chunks in reverse order. */
static void assign_chunks(int32_t *token_ranks, int64_t length, int rank_count, int chunk_count) {
    for (int index = 0; index < chunk_count; index++) {
        Range chunk = partition_range(length, chunk_count, index);
        for (int64_t token = chunk.first; token < chunk.first + chunk.count; token++)
            token_ranks[token] = index < rank_count ? index : chunk_count - 1 - index;
    }
}

AttentionLoadMatrix compute_partition_load(const TokenPartition *partition,
                                           const SequenceMask *mask, int rank_count) {
    return partition->kind == LAYOUT_STRIPED
               ? compute_load_of_stripes(mask, rank_count)
               : compute_load_of_runs(mask, partition->token_ranks, rank_count);
}

static TokenPartition make_partition(LayoutKind kind, const SequenceMask *mask, int rank_count) {
    TokenPartition partition = {.kind = kind, .token_ranks = NEW(int32_t, mask->length)};
    if (kind == LAYOUT_STRIPED)
        for (int32_t token = 0; token < mask->length; token++)
            partition.token_ranks[token] = token % rank_count;
    else if (kind == LAYOUT_BALANCED)
        partition_tokens_balanced(partition.token_ranks, mask, rank_count);
    else
        assign_chunks(partition.token_ranks, mask->length, rank_count,
                      kind == LAYOUT_ZIGZAG ? 2 * rank_count : rank_count);
    partition.load = compute_partition_load(&partition, mask, rank_count);
    return partition;
}

static double compute_partition_time(TokenPartition partition, CostModel model) {
    RingSchedule schedule = make_ring_schedule(model, partition.load);
    free(schedule.sources);
    return schedule.modeled_time.time;
}

/* make_ring_schedule is slow, so the layout with the lowest bound is scheduled first; its time
 * usually prunes the others. */
static TokenPartition select_fastest_partition(const SequenceMask *mask, int rank_count,
                                               CostModel model) {
    static const LayoutKind kinds[] = {LAYOUT_ZIGZAG, LAYOUT_CONTIGUOUS, LAYOUT_BALANCED,
                                       LAYOUT_STRIPED};
    TokenPartition candidates[COUNT_OF(kinds)];
    double lower_bounds[COUNT_OF(kinds)];
    int lowest_bound_index = 0;
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        candidates[i] = make_partition(kinds[i], mask, rank_count);
        lower_bounds[i] = compute_cost_lower_bound(model, candidates[i].load);
        if (lower_bounds[i] < lower_bounds[lowest_bound_index])
            lowest_bound_index = i;
    }
    int best_index = lowest_bound_index;
    double min_time = compute_partition_time(candidates[lowest_bound_index], model);
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        double time = i != lowest_bound_index && lower_bounds[i] < min_time
                          ? compute_partition_time(candidates[i], model)
                          : min_time;
        if (time < min_time) {
            best_index = i;
            min_time = time;
        }
    }
    for (int i = 0; i < COUNT_OF(kinds); i++)
        if (i != best_index)
            layout_free(&candidates[i]);
    return candidates[best_index];
}

TokenPartition partition_tokens(LayoutKind kind, const SequenceMask *mask, int rank_count,
                                CostModel model) {
    if (rank_count == 1)
        kind = LAYOUT_CONTIGUOUS;
    return kind == LAYOUT_AUTO ? select_fastest_partition(mask, rank_count, model)
                               : make_partition(kind, mask, rank_count);
}

void layout_free(TokenPartition *partition) {
    free(partition->token_ranks);
    load_matrix_free(&partition->load);
}

const char *get_layout_name(LayoutKind kind) {
    static const char *const names[] = {"auto", "contiguous", "zigzag", "striped", "balanced"};
    return names[kind];
}
