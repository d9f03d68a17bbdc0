/* The partition of key ranges into cuDNN calls, and cuDNN's workspace. */
#include "base/heap.h"
#include "kernels/mask_blocks.h"
#include "kernels/staging.h"
#include "tests/unit/parallel/key_ranges.h"
#include "tests/unit/testing.h"

static void check_varlen_batch(const VarlenBatch *batch, int64_t rows) {
    VarlenShape shape = get_varlen_shape(rows, batch->shape);
    assert_in_range(batch->count, 1, shape.max_block_count);
    MaskBlock previous = {};
    int64_t query_count = 0, key_count = 0;
    for (int i = 0; i < batch->count; previous = batch->blocks[i++]) {
        MaskBlock mask_block = batch->blocks[i];
        assert_in_range(mask_block.keys.count, 1, shape.max_length);
        assert_in_range(mask_block.queries.count, 1,
                        shape.causal ? mask_block.keys.count : shape.max_length);
        assert_true(mask_block.queries.first >= get_range_end(previous.queries));
        assert_true(mask_block.keys.first >= get_range_end(previous.keys));
        query_count += mask_block.queries.count;
        key_count += mask_block.keys.count;
    }
    assert_in_range(max64(query_count, key_count), 1, rows);
}

static void count_pairs(int8_t *visit_counts, RandomBlock block, int64_t query, Range keys) {
    assert_in_range(query, 0, block.queries - 1);
    assert_in_range(get_range_end(keys), 0, block.keys);
    for (int64_t key = keys.first; key < get_range_end(keys); key++)
        visit_counts[query * block.keys + key]++;
}

static Range get_visible_keys(RandomBlock block, int64_t query) {
    int32_t lo = block.key_ranges[2 * query], hi = block.key_ranges[2 * query + 1];
    return (Range){lo, hi - lo};
}

static void check_coverage(RandomBlock block, MaskPartition partition, int64_t rows) {
    int8_t *visit_counts = NEW(int8_t, block.queries * block.keys);
    for (const VarlenBatch *batch = partition.batches;
         batch < partition.batches + partition.batch_count; batch++)
        for (const MaskBlock *mask_block = batch->blocks; mask_block < batch->blocks + batch->count;
             mask_block++)
            for (int64_t query = mask_block->queries.first;
                 query < get_range_end(mask_block->queries); query++) {
                Range keys = mask_block->keys;
                if (get_varlen_shape(rows, batch->shape).causal)
                    keys.count -= get_range_end(mask_block->queries) - 1 - query;
                count_pairs(visit_counts, block, query, keys);
            }
    for (int64_t i = 0; i < partition.fallback_count; i++)
        for (int64_t query = partition.fallback_queries[i].first;
             query < get_range_end(partition.fallback_queries[i]); query++)
            count_pairs(visit_counts, block, query, get_visible_keys(block, query));
    int64_t mismatch_count = 0;
    for (int64_t query = 0; query < block.queries; query++) {
        Range visible = get_visible_keys(block, query);
        for (int64_t key = 0; key < block.keys; key++)
            mismatch_count += visit_counts[query * block.keys + key] !=
                              (key >= visible.first && key < get_range_end(visible));
    }
    assert_int_equal(mismatch_count, 0);
    free(visit_counts);
}

TEST(partition_covers_each_pair_once_within_call_limits) {
    int64_t call_counts[VARLEN_SHAPE_COUNT] = {}, multi_block_count = 0, fallback_count = 0;
    for (int seed = 0; seed < 600; seed++) {
        int64_t rows = 64 * (1 + (int64_t)seed % 3);
        RandomBlock block = make_random_block(seed, 1 + seed, 20 + seed % 7 * 60);
        MaskPartition partition = partition_mask(block.key_ranges, block.queries, rows);
        for (int64_t i = 0; i < partition.batch_count; i++) {
            check_varlen_batch(&partition.batches[i], rows);
            call_counts[partition.batches[i].shape]++;
            multi_block_count += partition.batches[i].count > 1;
        }
        check_coverage(block, partition, rows);
        fallback_count += partition.fallback_count;
        mask_partition_free(&partition);
        free(block.key_ranges);
    }
    for (int shape = 0; shape < VARLEN_SHAPE_COUNT; shape++)
        assert_true(call_counts[shape] > 100);
    assert_true(multi_block_count > 100 && fallback_count > 100);
}

/* Checks the cuDNN call count and the fallback queries, for 131,072 tokens of equal documents. */
static void expect_partition(int64_t document_length, int64_t window, int64_t expected_call_count,
                             Range expected_fallback) {
    constexpr int TOKEN_COUNT = 131072;
    int32_t *key_ranges = NEW(int32_t, 2 * (int64_t)TOKEN_COUNT);
    for (int64_t i = 0; i < TOKEN_COUNT; i++) {
        key_ranges[2 * i] = cast_to_int(max64(i - i % document_length, i + 1 - window));
        key_ranges[2 * i + 1] = cast_to_int(i + 1);
    }
    MaskPartition partition = partition_mask(key_ranges, TOKEN_COUNT, 32768);
    assert_int_equal(partition.batch_count, expected_call_count);
    assert_int_equal(partition.fallback_count, expected_fallback.count > 0);
    if (expected_fallback.count > 0)
        assert_memory_equal(partition.fallback_queries, &expected_fallback,
                            sizeof expected_fallback);
    mask_partition_free(&partition);
    free(key_ranges);
}

TEST(only_long_unwindowed_documents_use_cudnn) {
    expect_partition(131072, 131072, 4 + 3 + 2 + 1, (Range){});
    expect_partition(2048, 131072, 4, (Range){});
    expect_partition(512, 131072, 0, (Range){0, 131072});
    expect_partition(131072, 4096, 1, (Range){4096, 131072 - 4096});
}

TEST(staging_holds_complete_head_groups_within_its_limit) {
    for (int64_t kv_heads = 1; kv_heads <= 12; kv_heads++)
        for (int64_t group = 1; group <= 128; group *= 2)
            for (int64_t tokens = 1; tokens < 1 << 24; tokens *= 7) {
                AttentionShape shape = {tokens, kv_heads * group, kv_heads, 128, BF16};
                Staging staging = staging_allocate_buffers(shape, nullptr);
                assert_in_range(staging.bytes, 1, MAX_STAGING_BYTES);
                assert_int_equal(kv_heads % staging.kv_heads, 0);
                assert_int_equal(staging.heads, staging.kv_heads * group);
                assert_true(staging.rows >= max64(64, min64(tokens, 1024)));
            }
}

TEST(workspace_is_reserved_only_if_cudnn_is_usable) {
    AttentionShape shape = {131072, 32, 8, 128, BF16};
    Device cpu = {.kind = DEVICE_CPU}, deterministic = make_planning_gpu(true);
    Device fast = make_planning_gpu(false);
    int64_t base_bytes = deterministic.workspace_bytes;
    gpu_reserve_attention(&cpu, shape);
    gpu_reserve_attention(&deterministic, shape);
    gpu_reserve_attention(&fast, shape);
    assert_int_equal(cpu.workspace_bytes, 0);
    assert_int_equal(deterministic.workspace_bytes, base_bytes);
    assert_int_equal(fast.workspace_bytes >> 20, 712);
    shape.type = FP32;
    gpu_reserve_attention(&fast, shape);
    assert_int_equal(fast.workspace_bytes, base_bytes);
}

static void expect_teraflops(GpuPeak peak, double fp32, double bf16) {
    assert_float_equal(peak.fp32 / 1e12, fp32, 0.01 * fp32);
    assert_float_equal(peak.bf16 / 1e12, bf16, 0.01 * bf16);
}

TEST(peak_rates_match_the_data_sheets) {
    expect_teraflops(get_gpu_peak(80, 108, 1.410e9), 19.5, 312); /* A100 */
    expect_teraflops(get_gpu_peak(90, 132, 1.980e9), 67, 989);   /* H100 SXM and H200 */
    expect_teraflops(get_gpu_peak(90, 114, 1.755e9), 51, 756);   /* H100 PCIe */
    expect_teraflops(get_gpu_peak(100, 148, 1.965e9), 75, 2250); /* B200 */
    expect_teraflops(get_gpu_peak(89, 142, 2.520e9), 91.6, 0);   /* L40S */
    expect_teraflops(get_gpu_peak(170, 200, 2e9), 0, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(partition_covers_each_pair_once_within_call_limits),
        cmocka_unit_test(only_long_unwindowed_documents_use_cudnn),
        cmocka_unit_test(staging_holds_complete_head_groups_within_its_limit),
        cmocka_unit_test(workspace_is_reserved_only_if_cudnn_is_usable),
        cmocka_unit_test(peak_rates_match_the_data_sheets)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
