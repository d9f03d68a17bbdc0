/* A token is heavy if it attends to more keys than the sequence's mean, and light otherwise. All
 * tokens are ordered so that each heavy token is followed by enough light tokens to cancel its
 * excess pairs. Any range of that order then has about the mean pair count per token, and the ranks
 * take equal consecutive ranges.
 *
 * Within a document, the order starts at the first heavy token and extends in both directions. A
 * rank thus gets two runs, and the keys of the earlier run are a subset of the later run's. For a
 * single document this is zigzag. When a long document has no light tokens left, it uses the spare
 * light tokens of short documents, which need few keys. */
#include "parallel/context/layout_balanced.h"

#include "base/heap.h"

/* Fractions of the mean pair count per rank. */
static const double SMALL_FRACTION = 0.01;      /* a smaller document is not reordered */
static const double IMBALANCE_TOLERANCE = 0.02; /* allowed excess over the mean */

constexpr int MAX_SWAPS_PER_RANK = 16;

typedef struct {
    const SequenceMask *mask;
    int32_t *token_ranks;
    int rank_count;
    double pairs_per_token, pairs_per_rank; /* mean pair counts */
    int64_t *pair_counts;                   /* per rank */
    int rank;                               /* receives the next token */
    int64_t remaining_count;                /* tokens that `rank` still receives */
    double excess_pairs;                    /* pairs of the assigned tokens, minus their mean */
    int32_t *spare_tokens;                  /* queue of unassigned light tokens */
    int64_t spare_tail, spare_head;
} Partitioner;

static void assign_token(Partitioner *partitioner, int64_t token) {
    while (partitioner->remaining_count == 0)
        partitioner->remaining_count =
            partition_range(partitioner->mask->length, partitioner->rank_count, ++partitioner->rank)
                .count;
    partitioner->remaining_count--;
    partitioner->token_ranks[token] = partitioner->rank;
    partitioner->pair_counts[partitioner->rank] += count_visible_keys(partitioner->mask, token);
    partitioner->excess_pairs +=
        (double)count_visible_keys(partitioner->mask, token) - partitioner->pairs_per_token;
}

/* Assigns the heavy tokens of document [first, end), and the light tokens that offset them. */
static void assign_document(Partitioner *partitioner, int64_t first, int64_t end, bool is_light) {
    int64_t pivot = first;
    if ((double)mask_count_pairs(partitioner->mask, first, end) <=
        SMALL_FRACTION * partitioner->pairs_per_rank)
        pivot = is_light ? end : first;
    else
        while (pivot < end &&
               (double)count_visible_keys(partitioner->mask, pivot) <= partitioner->pairs_per_token)
            pivot++;
    for (int64_t heavy = pivot; heavy < end; heavy++) {
        assign_token(partitioner, heavy);
        while (partitioner->excess_pairs > 0 && pivot > first)
            assign_token(partitioner, --pivot);
        while (partitioner->excess_pairs > 0 && partitioner->spare_head < partitioner->spare_tail)
            assign_token(partitioner, partitioner->spare_tokens[partitioner->spare_head++]);
    }
    for (int64_t token = first; token < pivot; token++)
        partitioner->spare_tokens[partitioner->spare_tail++] = (int32_t)token;
}

/* Assigns the documents whose mean token is light if `is_light`, and the others if not. */
static void assign_documents(Partitioner *partitioner, bool is_light) {
    const SequenceMask *mask = partitioner->mask;
    for (int64_t first = 0, end = 0; first < mask->length; first = end) {
        for (end++; end < mask->length && mask->starts[end] < end;)
            end++;
        if (is_light == ((double)mask_count_pairs(mask, first, end) <=
                         partitioner->pairs_per_token * (double)(end - first)))
            assign_document(partitioner, first, end, is_light);
    }
}

/* Swaps the heaviest token of the most loaded rank with the token that minimizes the larger of the
 * two ranks' pair counts. Returns false if the load is within tolerance or no swap reduces it. */
static bool swap_tokens(Partitioner *partitioner, const int32_t *tokens, int64_t count) {
    int max_rank = 0;
    for (int rank = 1; rank < partitioner->rank_count; rank++)
        if (partitioner->pair_counts[rank] > partitioner->pair_counts[max_rank])
            max_rank = rank;
    int64_t best_max_pairs = partitioner->pair_counts[max_rank], max_token_pairs = 0,
            heavy_token = 0, light_token = -1;
    if ((double)best_max_pairs <= (1 + IMBALANCE_TOLERANCE) * partitioner->pairs_per_rank)
        return false;
    for (const int32_t *token = tokens; token < tokens + count; token++)
        if (partitioner->token_ranks[*token] == max_rank &&
            count_visible_keys(partitioner->mask, *token) > max_token_pairs) {
            heavy_token = *token;
            max_token_pairs = count_visible_keys(partitioner->mask, heavy_token);
        }
    for (const int32_t *token = tokens; token < tokens + count; token++) {
        int64_t moved_pairs = max_token_pairs - count_visible_keys(partitioner->mask, *token);
        int64_t max_pairs =
            max64(partitioner->pair_counts[max_rank] - moved_pairs,
                  partitioner->pair_counts[partitioner->token_ranks[*token]] + moved_pairs);
        if (max_pairs < best_max_pairs) {
            best_max_pairs = max_pairs;
            light_token = *token;
        }
    }
    if (light_token < 0)
        return false;
    int other_rank = partitioner->token_ranks[light_token];
    partitioner->pair_counts[max_rank] -=
        max_token_pairs - count_visible_keys(partitioner->mask, light_token);
    partitioner->pair_counts[other_rank] +=
        max_token_pairs - count_visible_keys(partitioner->mask, light_token);
    partitioner->token_ranks[heavy_token] = other_rank;
    partitioner->token_ranks[light_token] = max_rank;
    return true;
}

/* A rank's pair count can be off by one token's. That matters only for tokens above SMALL_FRACTION
 * of a rank's pairs, as in one long document among tiny ones, and there are few of them. */
static void swap_heavy_tokens(Partitioner *partitioner) {
    int32_t *heavy_tokens = NEW(int32_t, (int64_t)(partitioner->rank_count / SMALL_FRACTION) + 1);
    int64_t count = 0;
    for (int32_t token = 0; token < partitioner->mask->length; token++)
        if ((double)count_visible_keys(partitioner->mask, token) >
            SMALL_FRACTION * partitioner->pairs_per_rank)
            heavy_tokens[count++] = token;
    int remaining_swaps = MAX_SWAPS_PER_RANK * partitioner->rank_count;
    while (remaining_swaps > 0 && swap_tokens(partitioner, heavy_tokens, count))
        remaining_swaps--;
    free(heavy_tokens);
}

void partition_tokens_balanced(int32_t *token_ranks, const SequenceMask *mask, int rank_count) {
    if (mask->length == 0)
        return;
    double pairs = (double)mask_count_pairs(mask, 0, mask->length);
    Partitioner partitioner = {.mask = mask,
                               .token_ranks = token_ranks,
                               .rank_count = rank_count,
                               .pairs_per_token = pairs / (double)mask->length,
                               .pairs_per_rank = pairs / rank_count,
                               .pair_counts = NEW(int64_t, rank_count),
                               .rank = -1,
                               .spare_tokens = NEW(int32_t, mask->length)};
    assign_documents(&partitioner, true);
    assign_documents(&partitioner, false);
    while (partitioner.spare_head < partitioner.spare_tail)
        assign_token(&partitioner, partitioner.spare_tokens[partitioner.spare_head++]);
    swap_heavy_tokens(&partitioner);
    free(partitioner.pair_counts);
    free(partitioner.spare_tokens);
}
