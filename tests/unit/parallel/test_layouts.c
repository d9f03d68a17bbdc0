#include "base/heap.h"
#include "base/random.h"
#include "parallel/context/layout.h"
#include "parallel/context/ring_schedule.h"
#include "parallel/micro_batches.h"
#include "tests/unit/parallel/sequences.h"
#include "tests/unit/testing.h"

#include <math.h>

static const int RANK_COUNTS[] = {2, 3, 8, 16, 64};

static CostModel make_llama_cost_model(void) { return make_cost_model(32, 8, BF16, false); }

static SequenceMask make_random_mask(Distribution distribution, int64_t length, int64_t window,
                                     uint64_t seed) {
    PackedSequence sequence = make_random_sequence(distribution, length, seed);
    SequenceMask mask = mask_create(&sequence, (MaskRule){true, window});
    packed_sequence_free(&sequence);
    return mask;
}

static AttentionLoad compute_reference_load(const SequenceMask *mask, const int32_t *token_ranks,
                                            int query_rank, int kv_rank) {
    AttentionLoad load = {};
    bool *is_attended = NEW(bool, mask->length);
    for (int64_t query = 0; query < mask->length; query++) {
        int64_t pairs = 0;
        for (int64_t key = mask->starts[query]; token_ranks[query] == query_rank && key <= query;
             key++)
            if (token_ranks[key] == kv_rank) {
                pairs++;
                load.key_count += !is_attended[key];
                is_attended[key] = true;
            }
        load.pair_count += pairs;
        load.query_count += pairs > 0;
    }
    free(is_attended);
    return load;
}

static void check_counts(TokenPartition partition, int64_t length, int rank_count) {
    int64_t *token_counts = NEW(int64_t, rank_count), min_count = length, max_count = 0;
    for (int64_t token = 0; token < length; token++) {
        REQUIRE(partition.token_ranks[token] >= 0 && partition.token_ranks[token] < rank_count);
        token_counts[partition.token_ranks[token]]++;
    }
    for (int rank = 0; rank < rank_count; rank++) {
        min_count = min64(min_count, token_counts[rank]);
        max_count = max64(max_count, token_counts[rank]);
    }
    assert_true(max_count - min_count <= 1);
    free(token_counts);
}

TEST(every_layout_has_equal_token_counts_and_exact_loads) {
    for (uint64_t seed = 0; seed < 600; seed++) {
        int rank_count = 1 + (int)(seed % 7);
        SequenceMask mask =
            make_random_mask((Distribution)(seed % DISTRIBUTION_COUNT), (int64_t)(seed % 151),
                             seed % 3 ? 0 : (int64_t)(seed % 23), seed);
        for (int kind = LAYOUT_AUTO; kind <= LAYOUT_BALANCED; kind++) {
            TokenPartition partition =
                partition_tokens((LayoutKind)kind, &mask, rank_count, make_llama_cost_model());
            check_counts(partition, mask.length, rank_count);
            for (int i = 0; i < rank_count * rank_count; i++) {
                AttentionLoad expected = compute_reference_load(&mask, partition.token_ranks,
                                                                i / rank_count, i % rank_count);
                assert_memory_equal(load_matrix_get(partition.load, i / rank_count, i % rank_count),
                                    &expected, sizeof expected);
            }
            layout_free(&partition);
        }
        mask_free(&mask);
    }
}

static void for_every_distribution(int seed_count, int64_t tokens_per_rank,
                                   void (*check)(const SequenceMask *, int rank_count)) {
    for (int i = 0; i < COUNT_OF(RANK_COUNTS); i++)
        for (int seed = 0; seed < seed_count * DISTRIBUTION_COUNT; seed++) {
            SequenceMask mask = make_random_mask((Distribution)(seed % DISTRIBUTION_COUNT),
                                                 RANK_COUNTS[i] * tokens_per_rank + seed,
                                                 seed % 4 == 3 ? 300 : 0, (uint64_t)seed);
            check(&mask, RANK_COUNTS[i]);
            mask_free(&mask);
        }
}

static void check_balance(const SequenceMask *mask, int rank_count) {
    TokenPartition partition =
        partition_tokens(LAYOUT_BALANCED, mask, rank_count, make_llama_cost_model());
    check_counts(partition, mask->length, rank_count);
    AttentionLoadTotals totals = load_matrix_sum(partition.load);
    double imbalance = (double)totals.max_rank_pairs * rank_count / (double)totals.pairs;
    if (imbalance > 1.05)
        fail_msg("imbalance %.3f: %lld tokens on %d ranks", imbalance, (long long)mask->length,
                 rank_count);
    layout_free(&partition);
}

TEST(balanced_is_within_five_percent_on_every_distribution) {
    for_every_distribution(20, 1024, check_balance);
    for_every_distribution(2, 8192, check_balance);
}

TEST(balanced_handles_one_long_document_among_single_tokens) {
    constexpr int RANK_COUNT = 64;
    constexpr int LENGTH = 1024 * RANK_COUNT;
    int32_t *segment_lengths = NEW(int32_t, LENGTH);
    for (int32_t outlier_length = 50; outlier_length < 2500;
         outlier_length += 1 + outlier_length / 16) {
        for (int i = 0; i < LENGTH; i++)
            segment_lengths[i] = i == 777 ? outlier_length : 1;
        PackedSequence sequence =
            make_sequence_from_segments(segment_lengths, LENGTH - outlier_length + 1);
        SequenceMask mask = mask_create(&sequence, (MaskRule){.documents = true});
        check_balance(&mask, RANK_COUNT);
        mask_free(&mask);
        packed_sequence_free(&sequence);
    }
    free(segment_lengths);
}

static void check_latin_square(const int *sources, int rank_count) {
    bool *is_edge_used = NEW(bool, (int64_t)rank_count * rank_count),
         *is_source_used = NEW(bool, (int64_t)rank_count * rank_count);
    for (int step = 0; step < rank_count; step++)
        for (int query_rank = 0; query_rank < rank_count; query_rank++) {
            int kv_rank = sources[step * rank_count + query_rank];
            assert_true((step == 0) == (kv_rank == query_rank));
            assert_false(is_edge_used[query_rank * rank_count + kv_rank] ||
                         is_source_used[step * rank_count + kv_rank]);
            is_edge_used[query_rank * rank_count + kv_rank] =
                is_source_used[step * rank_count + kv_rank] = true;
        }
    free(is_edge_used);
    free(is_source_used);
}

static ModeledTime compute_layout_time(LayoutKind kind, const SequenceMask *mask, int rank_count) {
    TokenPartition partition = partition_tokens(kind, mask, rank_count, make_llama_cost_model());
    RingSchedule schedule = make_ring_schedule(make_llama_cost_model(), partition.load);
    check_latin_square(schedule.sources, rank_count);
    free(schedule.sources);
    layout_free(&partition);
    return schedule.modeled_time;
}

static void check_auto_is_fastest(const SequenceMask *mask, int rank_count) {
    ModeledTime selected = compute_layout_time(LAYOUT_AUTO, mask, rank_count);
    for (int kind = LAYOUT_CONTIGUOUS; kind <= LAYOUT_BALANCED; kind++)
        assert_true(selected.time <= compute_layout_time((LayoutKind)kind, mask, rank_count).time);
}

TEST(auto_is_never_slower_than_another_layout) {
    for_every_distribution(4, 1024, check_auto_is_fastest);
    for_every_distribution(1, 8192, check_auto_is_fastest);
}

static void check_waits(Distribution distribution, int rank_count, int64_t tokens_per_rank) {
    constexpr int SEQUENCE_COUNT = 12;
    double slowdown = 0;
    for (uint64_t seed = 0; seed < SEQUENCE_COUNT; seed++) {
        SequenceMask mask = make_random_mask(distribution, rank_count * tokens_per_rank, 0, seed);
        ModeledTime modeled = compute_layout_time(LAYOUT_AUTO, &mask, rank_count);
        slowdown += modeled.time / modeled.time_without_waits / SEQUENCE_COUNT;
        mask_free(&mask);
    }
    if (slowdown > 1.2)
        fail_msg("waits cause a slowdown of %.3f on %d ranks", slowdown, rank_count);
}

TEST(auto_loses_at_most_a_fifth_to_waits_on_every_distribution) {
    for (int i = 0; i < COUNT_OF(RANK_COUNTS); i++)
        for (int distribution = 0; distribution < DISTRIBUTION_COUNT; distribution++)
            for (int64_t tokens = 1024; tokens <= 8192; tokens *= 8)
                check_waits((Distribution)distribution, RANK_COUNTS[i], tokens);
}

TEST(cost_model_counts_waits_and_exposed_transfers) {
    /* Rank 0 sends 10 keys to rank 1, then 10 to rank 2, which is otherwise idle. */
    static const int sources[] = {0, 1, 2, 2, 0, 1, 1, 2, 0};
    AttentionLoadMatrix loads = load_matrix_create(3);
    *load_matrix_get(loads, 0, 0) = (AttentionLoad){.pair_count = 100};
    *load_matrix_get(loads, 1, 0) = (AttentionLoad){.pair_count = 5, .key_count = 10};
    *load_matrix_get(loads, 2, 0) = (AttentionLoad){.pair_count = 50, .key_count = 10};
    ModeledTime ring = compute_exchange_time((CostModel){.key_cost = 2}, loads, sources);
    assert_int_equal(lround(ring.time), 100 + 20 + 50);
    assert_int_equal(lround(ring.time_without_waits), 100 + 20);
    ModeledTime gather =
        compute_exchange_time((CostModel){.key_cost = 6, .is_all_gather = true}, loads, sources);
    assert_int_equal(lround(gather.time), 2 * 60);
    load_matrix_free(&loads);
}

TEST(concurrent_micro_batches_have_similar_costs) {
    int64_t *order = assign_micro_batches((const int64_t[]){9, 1, 2, 8}, 4, 1);
    assert_memory_equal(order, ((const int64_t[]){0, 3, 2, 1}), 4 * sizeof *order);
    free(order);

    constexpr int MICRO_BATCH_COUNT = 6;
    constexpr int SEQUENCES_PER_BATCH = 8;
    constexpr int TOTAL_COUNT = MICRO_BATCH_COUNT * SEQUENCES_PER_BATCH;
    constexpr int MAX_COST = 1000;
    for (uint64_t seed = 0; seed < 50; seed++) {
        int64_t costs[TOTAL_COUNT], sums[MICRO_BATCH_COUNT] = {};
        bool is_assigned[TOTAL_COUNT] = {};
        for (int i = 0; i < TOTAL_COUNT; i++)
            costs[i] = (int64_t)(random_bits(random_key(seed, "work"), (uint64_t)i) % MAX_COST);
        int64_t *assignment = assign_micro_batches(costs, MICRO_BATCH_COUNT, SEQUENCES_PER_BATCH);
        for (int i = 0; i < TOTAL_COUNT; i++) {
            assert_false(is_assigned[assignment[i]]);
            is_assigned[assignment[i]] = true;
            sums[i / SEQUENCES_PER_BATCH] += costs[assignment[i]];
        }
        for (int i = 1; i < MICRO_BATCH_COUNT; i++)
            assert_in_range(sums[0] - sums[i], sums[0] - sums[i - 1], MAX_COST / 4);
        free(assignment);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_layout_has_equal_token_counts_and_exact_loads),
        cmocka_unit_test(balanced_is_within_five_percent_on_every_distribution),
        cmocka_unit_test(balanced_handles_one_long_document_among_single_tokens),
        cmocka_unit_test(auto_is_never_slower_than_another_layout),
        cmocka_unit_test(auto_loses_at_most_a_fifth_to_waits_on_every_distribution),
        cmocka_unit_test(cost_model_counts_waits_and_exposed_transfers),
        cmocka_unit_test(concurrent_micro_batches_have_similar_costs),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
