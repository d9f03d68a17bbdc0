#include "kernels/cuda/attention_comparison.cuh"

extern "C" {
#include "base/heartbeat.h"
}

namespace {

/* Not 1 / sqrt(head_dim) for any head size that a candidate takes, so ignoring it is an error. */
constexpr float SCORE_SCALE = 0.1F;

AttentionParams get_arguments(AttentionParams attention, AttentionComparison::Side side) {
    if (side == AttentionComparison::PORTABLE) {
        attention.host_key_ranges = nullptr;
        attention.tiles = {};
    }
    return attention;
}

} // namespace

void add_document(Intervals *key_ranges, int64_t query_count, int64_t key_count, bool is_causal) {
    int64_t lo = key_ranges->empty() ? 0 : key_ranges->back();
    for (int64_t later = query_count - 1; later >= 0; later--)
        key_ranges->insert(
            key_ranges->end(),
            {cast_to_int(lo), cast_to_int(lo + key_count - (is_causal ? later : 0))});
}

void AttentionComparison::allocate_buffers(Arena *arena, AttentionShape shape) {
    auto allocate = [&](DType type, int64_t cols) {
        return arena_allocate_tensor(arena, MEMORY_SCRATCH, type, shape.tokens, cols);
    };
    int64_t q_cols = shape.heads * shape.head_dim, kv_cols = shape.kv_heads * shape.head_dim;
    attention = {};
    attention.q = allocate(BF16, q_cols);
    attention.k = allocate(BF16, kv_cols);
    attention.v = allocate(BF16, kv_cols);
    attention.key_ranges = allocate(INT32, 2);
    attention.head_dim = shape.head_dim;
    attention.scale = SCORE_SCALE;
    dout = allocate(BF16, q_cols);
    rounded_out = allocate(BF16, q_cols);
    softmax_delta = allocate(FP32, shape.heads);
    scratch = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP64, 2, 1);
    const int64_t cols[RESULT_COUNT] = {q_cols, shape.heads, q_cols, kv_cols, kv_cols};
    for (auto &side : results)
        for (int i = 0; i < RESULT_COUNT; i++)
            side[i] = allocate(FP32, cols[i]);
}

/* Large queries make attention far from uniform. */
void AttentionComparison::randomize_inputs() const {
    fill_random(device, attention.q, 1, 3);
    fill_random(device, attention.k, 2, 1);
    fill_random(device, attention.v, 3, 1);
    fill_random(device, dout, 4, 1);
}

void AttentionComparison::set_intervals(Intervals *key_ranges) {
    key_ranges->resize(get_element_count(attention.key_ranges), key_ranges->back());
    device_write(device, attention.key_ranges, key_ranges->data());
    attention.host_key_ranges = key_ranges->data();
}

void AttentionComparison::run(Side side) const {
    const Tensor *result = results[side];
    for (Tensor tensor : results[side])
        fill_tensor(device, tensor, 0);
    attention_forward(device, {result[LSE], result[OUT], {}, false},
                      get_arguments(attention, side));
    copy_tensor(device, rounded_out, results[PORTABLE][OUT]);
    compute_rowwise_dot(device, softmax_delta, dout, rounded_out);
    attention_backward(
        device, {result[DQ], result[DK], result[DV], dout, results[PORTABLE][LSE], softmax_delta},
        get_arguments(attention, side));
    record_heartbeat();
}

void AttentionComparison::run_single_block_forward(Side side) const {
    fill_tensor(device, rounded_out, NAN);
    attention_forward(device, {softmax_delta, {}, rounded_out, true},
                      get_arguments(attention, side));
    copy_tensor(device, results[side][OUT], rounded_out);
}

const char *AttentionComparison::find_mismatch() const {
    const char *const NAMES[RESULT_COUNT] = {"output", "log-sum-exp", "dQ", "dK", "dV"};
    constexpr float TOLERANCES[RESULT_COUNT] = {3e-2F, 1e-3F, 3e-2F, 3e-2F, 3e-2F};
    for (int i = 0; i < RESULT_COUNT; i++)
        if (!are_rows_close(device, results[CANDIDATE][i], results[PORTABLE][i], TOLERANCES[i],
                            scratch))
            return NAMES[i];
    return nullptr;
}
