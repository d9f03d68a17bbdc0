/* The tile plan of Hopper's attention kernels, on seeded random masks and on the worst ones. */
#include "base/heap.h"
#include "kernels/attention_tiles.h"
#include "tests/unit/parallel/key_ranges.h"
#include "tests/unit/testing.h"

typedef struct {
    RandomBlock block;
    TileCounts counts;
    ForwardTile *forward; /* owns the memory of both lists */
    const BackwardTile *backward;
} Plan;

static Plan make_plan(RandomBlock block) {
    int64_t capacity = get_tile_capacity(max64(block.queries, block.keys));
    Plan plan = {.block = block, .forward = NEW(ForwardTile, capacity)};
    plan.counts =
        plan_attention_tiles(make_tensor_view(plan.forward, INT32, capacity, TILE_WORD_COUNT),
                             block.key_ranges, block.queries);
    plan.backward = (const BackwardTile *)(plan.forward + plan.counts.forward_count);
    assert_in_range(plan.counts.forward_count + plan.counts.backward_count, 1, capacity);
    return plan;
}

static void free_plan(Plan plan) {
    free(plan.forward);
    free(plan.block.key_ranges);
}

static Range get_visible_keys(RandomBlock block, int64_t query) {
    return (Range){block.key_ranges[2 * query],
                   block.key_ranges[2 * query + 1] - block.key_ranges[2 * query]};
}

static void check_forward_tiles(Plan plan) {
    int *visit_counts = NEW(int, plan.block.queries);
    for (int index = 0; index < plan.counts.forward_count; index++) {
        ForwardTile tile = plan.forward[index];
        assert_in_range(index - tile.segment.first, 0, tile.segment.count - 1);
        assert_in_range(tile.query_end - tile.query_first, 1, FORWARD_QUERY_TILE_ROWS);
        Range loaded = {tile.key_first, (int64_t)tile.key_tile_count * KEY_TILE_ROWS};
        Range unmasked = {tile.key_first + tile.unmasked_first * KEY_TILE_ROWS,
                          max64(0, tile.unmasked_end - tile.unmasked_first) * KEY_TILE_ROWS};
        for (int64_t query = tile.query_first; query < tile.query_end; query++) {
            Range keys = get_visible_keys(plan.block, query);
            assert_int_equal(intersect_ranges(keys, loaded).count, keys.count);
            assert_int_equal(intersect_ranges(keys, unmasked).count, unmasked.count);
            assert_true(index < plan.counts.forward_with_keys_count || keys.count == 0);
            visit_counts[query]++;
        }
    }
    for (int64_t query = 0; query < plan.block.queries; query++)
        assert_int_equal(visit_counts[query], 1);
    free(visit_counts);
}

/* The kernel waits for as many earlier additions to a query tile as it derives from the tile's
 * first interval. Any other count would be a deadlock or a race. */
static void check_backward_tiles(Plan plan) {
    int64_t *key_counts = NEW(int64_t, plan.block.queries);
    int *addition_counts = NEW(int, plan.counts.backward_query_tile_count);
    for (int index = 0; index < plan.counts.backward_count; index++) {
        BackwardTile tile = plan.backward[index];
        assert_in_range(index - tile.segment.first, 0, tile.segment.count - 1);
        assert_in_range(tile.key_end - tile.key_first, 1, KEY_TILE_ROWS);
        assert_in_range(tile.query_tile_count, 1, tile.last_query_index + 1);
        assert_true(tile.last_query_index < plan.counts.backward_query_tile_count);
        for (int step = 0; step < tile.query_tile_count; step++) {
            int64_t first = tile.last_query_first - step * BACKWARD_QUERY_TILE_ROWS;
            int64_t earlier_keys = tile.key_first - get_visible_keys(plan.block, first).first;
            assert_int_equal(addition_counts[tile.last_query_index - step]++,
                             ceil_div(max64(0, earlier_keys), KEY_TILE_ROWS));
            for (int64_t query = first;
                 query < min64(first + BACKWARD_QUERY_TILE_ROWS, tile.query_end); query++)
                key_counts[query] +=
                    intersect_ranges(get_visible_keys(plan.block, query),
                                     (Range){tile.key_first, tile.key_end - tile.key_first})
                        .count;
        }
    }
    for (int64_t query = 0; query < plan.block.queries; query++)
        assert_int_equal(key_counts[query], get_visible_keys(plan.block, query).count);
    free(addition_counts);
    free(key_counts);
}

static void check_plan(RandomBlock block) {
    Plan plan = make_plan(block);
    check_forward_tiles(plan);
    check_backward_tiles(plan);
    for (int64_t kv_heads = 1; kv_heads <= 64; kv_heads *= 4)
        assert_true(make_backward_schedule(plan.counts, 64, kv_heads).counter_count <=
                    get_counter_capacity(max64(block.queries, block.keys), 64, kv_heads));
    free_plan(plan);
}

static void test_tiles_cover_each_visible_pair_once(void **) {
    for (int seed = 0; seed < 2000; seed++)
        check_plan(make_random_block(seed, 1 + seed * 7 % 9000, 2 << seed % 13));
}

/* Documents whose query and key counts alternate between two pairs. */
static RandomBlock make_alternating_documents(const int sizes[2][2], int document_count) {
    RandomBlock block = {.key_ranges = NEW(int32_t, (sizes[0][0] + sizes[1][0]) * document_count)};
    for (int document = 0; document < document_count; document++) {
        for (int i = 0; i < sizes[document % 2][0]; i++, block.queries++) {
            block.key_ranges[2 * block.queries] = cast_to_int(block.keys);
            block.key_ranges[2 * block.queries + 1] =
                cast_to_int(block.keys + sizes[document % 2][1]);
        }
        block.keys += sizes[document % 2][1];
    }
    return block;
}

static void test_capacity_holds_documents_that_cannot_share_tiles(void **) {
    static const int SIZES[][2][2] = {{{129, 1}, {1, 129}},
                                      {{129, 129}, {1, 1}},
                                      {{65, 65}, {64, 64}},
                                      {{4097, 4097}, {4097, 4097}}};
    for (int i = 0; i < COUNT_OF(SIZES); i++)
        check_plan(make_alternating_documents(SIZES[i], 200));
}

static void test_tiles_align_to_documents_and_short_ones_share(void **) {
    Plan aligned = make_plan(make_alternating_documents((int[2][2]){{100, 100}, {256, 256}}, 2));
    assert_int_equal(aligned.counts.forward_count, 3);
    assert_int_equal(aligned.forward[0].query_first, 228);
    assert_int_equal(aligned.backward[0].key_first, 100);
    free_plan(aligned);
    Plan shared = make_plan(make_alternating_documents((int[2][2]){{3, 3}, {5, 5}}, 64));
    assert_int_equal(shared.counts.forward_count, 2);
    assert_int_equal(shared.counts.backward_count, 2);
    free_plan(shared);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_tiles_cover_each_visible_pair_once),
        cmocka_unit_test(test_capacity_holds_documents_that_cannot_share_tiles),
        cmocka_unit_test(test_tiles_align_to_documents_and_short_ones_share),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
