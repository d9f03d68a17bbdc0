/* Attention, forward and backward, against a softmax in fp64. */
#include "tests/kernels/cases.h"

#include "base/heap.h"
#include "tests/unit/parallel/key_ranges.h"

#include <math.h>

/* Where the document that holds a key starts. Lengths fall on both sides of tile edges. */
static int64_t find_document_start(int64_t key) {
    static const int64_t lengths[] = {5, 1, 58, 1, 70, 2, 129, 17};
    int64_t start = 0;
    for (int i = 0; start + lengths[i] <= key; i = (i + 1) % COUNT_OF(lengths))
        start += lengths[i];
    return start;
}

/* The keys that a query sees. The last query lines up with the last key. */
static Range get_reference_keys(CaseParams shape, int64_t query) {
    int64_t lo = 0, hi = max64(0, query + 1 + shape.keys - shape.rows);
    switch (shape.mask) {
    case CAUSAL:
        break;
    case DOCUMENTS:
        lo = find_document_start(hi - 1);
        break;
    case WINDOW:
        lo = max64(0, hi - shape.window);
        break;
    case STRIPED: /* as in another rank's block: the edge has any slope, and starts out empty */
        hi = query * shape.keys / shape.rows;
        lo = find_document_start(hi);
        break;
    case PADDED: /* three rows, of which the second has much padding and the third a little */
        lo = hi > shape.keys * 3 / 4 ? shape.keys * 3 / 4 : hi > 9 ? 9 : 0;
        if ((lo == 9 && hi > shape.keys / 6) || hi > shape.keys - 3)
            lo = hi = hi - 1;
        break;
    case UNMASKED:
        hi = shape.keys;
        break;
    case ALL_MASKED:
        lo = hi;
        break;
    case LONG_THEN_SHORT: /* one long segment under a window, and then short documents */
        lo = hi <= MAX_SHORT_SEGMENT_QUERIES + 9
                 ? max64(0, hi - shape.window)
                 : max64(MAX_SHORT_SEGMENT_QUERIES + 9, find_document_start(hi - 1));
        break;
    case LISTED:
        lo = shape.key_ranges[2 * query];
        hi = shape.key_ranges[2 * query + 1];
        break;
    }
    return (Range){lo, hi - lo};
}

typedef struct {
    Tensor q, k, v, dout;
} Inputs;

typedef struct {
    double *q, *k, *v, *dout;
    double *out, *lse, *softmax_delta, *dq, *dk, *dv;
} Reference;

static double compute_dot(const double *a, const double *b, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += a[i] * b[i];
    return total;
}

static void add_scaled(double *to, double scale, const double *from, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += scale * from[i];
}

static float get_scale(CaseParams shape) {
    return shape.scale > 0 ? shape.scale : (float)(1 / sqrt((double)shape.head_dim));
}

/* Forward and backward for one head of one query. `scores` has an element for each key. */
static void compute_reference_head(Reference reference, CaseParams shape, int64_t query,
                                   int64_t head, double *scores) {
    int64_t head_dim = shape.head_dim, slot = query * shape.heads + head, offset = slot * head_dim;
    int64_t kv_col = head / (shape.heads / shape.kv_heads) * head_dim,
            kv_cols = shape.kv_heads * head_dim;
    Range keys = get_reference_keys(shape, query);
    int64_t end = keys.first + keys.count;
    double scale = get_scale(shape), max_value = -INFINITY, total = 0;
    for (int64_t key = keys.first; key < end; key++) {
        scores[key] = scale * compute_dot(reference.q + offset,
                                          reference.k + key * kv_cols + kv_col, head_dim);
        max_value = fmax(max_value, scores[key]);
    }
    for (int64_t key = keys.first; key < end; key++)
        total += exp(scores[key] - max_value);
    reference.lse[slot] = max_value + log(total);
    for (int64_t key = keys.first; key < end; key++)
        add_scaled(reference.out + offset, exp(scores[key] - reference.lse[slot]),
                   reference.v + key * kv_cols + kv_col, head_dim);

    reference.softmax_delta[slot] =
        compute_dot(reference.dout + offset, reference.out + offset, head_dim);
    for (int64_t key = keys.first; key < end; key++) {
        int64_t kv_offset = key * kv_cols + kv_col;
        double weight = exp(scores[key] - reference.lse[slot]);
        double dscore =
            weight * (compute_dot(reference.dout + offset, reference.v + kv_offset, head_dim) -
                      reference.softmax_delta[slot]);
        add_scaled(reference.dq + offset, scale * dscore, reference.k + kv_offset, head_dim);
        add_scaled(reference.dk + kv_offset, scale * dscore, reference.q + offset, head_dim);
        add_scaled(reference.dv + kv_offset, weight, reference.dout + offset, head_dim);
    }
}

static Reference compute_reference(KernelFixture *fixture, Inputs inputs) {
    CaseParams shape = fixture->shape;
    Reference expected = {
        .q = read_values(fixture, inputs.q),
        .k = read_values(fixture, inputs.k),
        .v = read_values(fixture, inputs.v),
        .dout = read_values(fixture, inputs.dout),
        .out = allocate_host_array(fixture, get_element_count(inputs.q)),
        .lse = allocate_host_array(fixture, shape.rows * shape.heads),
        .softmax_delta = allocate_host_array(fixture, shape.rows * shape.heads),
        .dq = allocate_host_array(fixture, get_element_count(inputs.q)),
        .dk = allocate_host_array(fixture, get_element_count(inputs.k)),
        .dv = allocate_host_array(fixture, get_element_count(inputs.v)),
    };
    double *scores = allocate_host_array(fixture, shape.keys);
    for (int64_t query = 0; query < shape.rows; query++)
        for (int64_t head = 0; head < shape.heads; head++)
            compute_reference_head(expected, shape, query, head, scores);
    return expected;
}

static Inputs make_random_inputs(KernelFixture *fixture) {
    CaseParams shape = fixture->shape;
    int64_t q_cols = shape.heads * shape.head_dim, kv_cols = shape.kv_heads * shape.head_dim;
    Inputs inputs;
    inputs.q = set_random(fixture, allocate_view(fixture, fixture->type, shape.rows, q_cols),
                          shape.deviation);
    inputs.k = make_random_view(fixture, fixture->type, shape.keys, kv_cols);
    inputs.v = make_random_view(fixture, fixture->type, shape.keys, kv_cols);
    inputs.dout = make_random_view(fixture, fixture->type, shape.rows, q_cols);
    return inputs;
}

/* As in a ring, blocks do not come in the order of their keys. */
static Range get_key_block(KernelFixture *fixture, int64_t block_count, int64_t step) {
    return partition_range(fixture->shape.keys, block_count,
                           (block_count / 2 + step) % block_count);
}

static Tensor upload_integers(KernelFixture *fixture, Tensor host) {
    double *values = allocate_host_array(fixture, get_element_count(host));
    for (int64_t i = 0; i < get_element_count(host); i++)
        values[i] = ((const int32_t *)host.data)[i];
    return set_values(fixture, allocate_contiguous(fixture, INT32, host.rows, host.cols), values);
}

static AttentionParams make_attention_params(KernelFixture *fixture, Inputs inputs, Range block) {
    CaseParams shape = fixture->shape;
    int32_t *key_ranges = NEW(int32_t, 2 * shape.rows);
    for (int64_t query = 0; query < shape.rows; query++) {
        Range keys = get_reference_keys(shape, query);
        int64_t lo = keys.first - block.first, hi = lo + keys.count;
        key_ranges[2 * query] = cast_to_int(min64(max64(lo, 0), block.count));
        key_ranges[2 * query + 1] = cast_to_int(min64(max64(hi, 0), block.count));
    }
    int64_t capacity = get_tile_capacity(max64(shape.rows, block.count));
    Tensor tiles = make_tensor_view(NEW(int32_t, capacity * TILE_WORD_COUNT), INT32, capacity,
                                    TILE_WORD_COUNT);
    AttentionParams attention = {
        .q = inputs.q,
        .k = slice_rows(inputs.k, block.first, block.count),
        .v = slice_rows(inputs.v, block.first, block.count),
        .key_ranges = upload_integers(fixture, make_tensor_view(key_ranges, INT32, shape.rows, 2)),
        .head_dim = shape.head_dim,
        .scale = get_scale(shape),
        .tile_counts = plan_attention_tiles(tiles, key_ranges, shape.rows),
    };
    attention.tiles = upload_integers(fixture, tiles);
    free(tiles.data);
    free(key_ranges);
    return attention;
}

/* `lse` and `partial` are filled with NaN, and `out` is absent. */
static AttentionOutput make_output(KernelFixture *fixture, Inputs inputs) {
    AttentionOutput output = {.is_first = true};
    output.partial = allocate_view(fixture, FP32, inputs.q.rows, inputs.q.cols);
    output.lse = allocate_contiguous(fixture, FP32, inputs.q.rows, fixture->shape.heads);
    return output;
}

/* output.is_first applies to the first block only, and output.out to the last. */
static AttentionOutput get_block_output(AttentionOutput output, int64_t index,
                                        int64_t block_count) {
    output.is_first &= index == 0;
    output.out = index == block_count - 1 ? output.out : (Tensor){};
    return output;
}

static AttentionOutput forward_blocks(KernelFixture *fixture, AttentionOutput output, Inputs inputs,
                                      int64_t block_count) {
    for (int64_t index = 0; index < block_count; index++)
        attention_forward(
            fixture->device, get_block_output(output, index, block_count),
            make_attention_params(fixture, inputs, get_key_block(fixture, block_count, index)));
    return output;
}

/* A gradient with random initial values, which are added to `expected` too. */
static Tensor make_initial_gradient(KernelFixture *fixture, Tensor input, double *expected,
                                    double deviation) {
    Tensor gradient =
        set_random(fixture, allocate_view(fixture, FP32, input.rows, input.cols), deviation);
    add_scaled(expected, 1, read_values(fixture, gradient), get_element_count(gradient));
    return gradient;
}

/* Uses the reference lse and softmax_delta, so that it is tested apart from the forward pass. */
static AttentionGradients backward_blocks(KernelFixture *fixture, Inputs inputs, Reference expected,
                                          int64_t block_count, double starting_deviation) {
    CaseParams shape = fixture->shape;
    AttentionGradients all = {.dout = inputs.dout};
    all.dq = make_initial_gradient(fixture, inputs.q, expected.dq, starting_deviation);
    all.dk = make_initial_gradient(fixture, inputs.k, expected.dk, starting_deviation);
    all.dv = make_initial_gradient(fixture, inputs.v, expected.dv, starting_deviation);
    all.lse = set_values(fixture, allocate_contiguous(fixture, FP32, shape.rows, shape.heads),
                         expected.lse);
    all.softmax_delta =
        set_values(fixture, allocate_contiguous(fixture, FP32, shape.rows, shape.heads),
                   expected.softmax_delta);
    for (int64_t step = 0; step < block_count; step++) {
        Range block = get_key_block(fixture, block_count, step);
        AttentionGradients part = all;
        part.dk = slice_rows(all.dk, block.first, block.count);
        part.dv = slice_rows(all.dv, block.first, block.count);
        attention_backward(fixture->device, part, make_attention_params(fixture, inputs, block));
    }
    return all;
}

static double get_attention_error_bound(const KernelFixture *fixture) {
    return fixture->shape.mask == ALL_MASKED ? 0 : get_error_bound(fixture->type);
}

static void expect_gradients(KernelFixture *fixture, Inputs inputs, Reference expected) {
    double bound = get_attention_error_bound(fixture);
    AttentionGradients gradients =
        backward_blocks(fixture, inputs, expected, fixture->shape.part_count, 0.2);
    expect_within(fixture, "dv", gradients.dv, expected.dv, bound);
    expect_within(fixture, "dk", gradients.dk, expected.dk, bound);
    expect_within(fixture, "dq", gradients.dq, expected.dq, bound);
}

void check_attention(KernelFixture *fixture) {
    Inputs inputs = make_random_inputs(fixture);
    Reference expected = compute_reference(fixture, inputs);
    double bound = get_attention_error_bound(fixture);

    AttentionOutput softmax =
        forward_blocks(fixture, make_output(fixture, inputs), inputs, fixture->shape.part_count);
    expect_within(fixture, "lse", softmax.lse, expected.lse, bound);
    expect_within(fixture, "out", softmax.partial, expected.out, bound);
    expect_gradients(fixture, inputs, expected);
}

/* As make_output, with an `out` that is filled with NaN. */
static AttentionOutput make_final_output(KernelFixture *fixture, Inputs inputs) {
    AttentionOutput output = make_output(fixture, inputs);
    output.out = allocate_view(fixture, fixture->type, inputs.q.rows, inputs.q.cols);
    return output;
}

/* fixture_expect_unmodified fails if `partial` was written and `may_write_partial` is false. */
static void expect_final_output(KernelFixture *fixture, AttentionOutput output, Reference expected,
                                bool may_write_partial) {
    expect_within(fixture, "lse", output.lse, expected.lse, get_attention_error_bound(fixture));
    expect_within(fixture, "out", output.out, expected.out, get_attention_error_bound(fixture));
    if (may_write_partial)
        read_result(fixture, output.partial);
}

/* One block without `partial` and with it; then shape.part_count blocks, also with out == partial.
 */
void check_attention_output_modes(KernelFixture *fixture) {
    Inputs inputs = make_random_inputs(fixture);
    Reference expected = compute_reference(fixture, inputs);
    AttentionOutput output = make_final_output(fixture, inputs);
    output.partial = (Tensor){};
    expect_final_output(fixture, forward_blocks(fixture, output, inputs, 1), expected, false);

    output = make_final_output(fixture, inputs);
    expect_final_output(fixture, forward_blocks(fixture, output, inputs, 1), expected, false);

    int64_t block_count = fixture->shape.part_count;
    output = make_final_output(fixture, inputs);
    expect_final_output(fixture, forward_blocks(fixture, output, inputs, block_count), expected,
                        true);
    if (fixture->type != FP32)
        return;
    output = make_output(fixture, inputs);
    output.out = output.partial;
    expect_final_output(fixture, forward_blocks(fixture, output, inputs, block_count), expected,
                        true);
}

/* Each seed draws a mask, the heads, their size and the number of key blocks. */
void check_attention_on_random_masks(KernelFixture *fixture) {
    const CaseParams original = fixture->shape;
    for (int64_t seed = original.seeds.first; seed < get_range_end(original.seeds); seed++) {
        RandomBlock block = make_random_block((uint64_t)seed, 1 + seed * 37 % 300, 20 << seed % 5);
        CaseParams *shape = &fixture->shape;
        shape->mask = LISTED;
        shape->key_ranges = block.key_ranges;
        shape->rows = block.queries;
        shape->keys = block.keys;
        shape->kv_heads = 1 + (draw_integer(fixture, 4) == 0);
        shape->heads = shape->kv_heads * (1 + draw_integer(fixture, 3));
        shape->head_dim = 64 << draw_integer(fixture, 2);
        shape->part_count = 1 + draw_integer(fixture, 3);

        Inputs inputs = make_random_inputs(fixture);
        Reference expected = compute_reference(fixture, inputs);
        AttentionOutput output = make_final_output(fixture, inputs);
        expect_final_output(fixture, forward_blocks(fixture, output, inputs, shape->part_count),
                            expected, shape->part_count > 1);
        expect_gradients(fixture, inputs, expected);
        fixture_expect_unmodified(fixture);
        fixture_release(fixture);
        free(block.key_ranges);
    }
    fixture->shape = original;
}

/* Of three blocks, one has all the keys and two have none. */
void check_attention_empty_blocks(KernelFixture *fixture) {
    constexpr int BLOCK_COUNT = 3;
    Inputs inputs = make_random_inputs(fixture);
    Reference expected = compute_reference(fixture, inputs);
    for (int full_index = 0; full_index < BLOCK_COUNT; full_index++) {
        AttentionOutput output = make_final_output(fixture, inputs);
        for (int index = 0; index < BLOCK_COUNT; index++) {
            Range keys = {0, index == full_index ? fixture->shape.keys : 0};
            attention_forward(fixture->device, get_block_output(output, index, BLOCK_COUNT),
                              make_attention_params(fixture, inputs, keys));
        }
        expect_final_output(fixture, output, expected, true);
    }
}

/* Inputs whose scores are exactly `score`: q and k are zero but for each head's first element. */
static Inputs make_inputs_with_score(KernelFixture *fixture, double score) {
    const double key = 125;
    REQUIRE(fixture->shape.head_dim == 64 && fixture->shape.heads == 1);
    Inputs inputs = make_random_inputs(fixture);
    set_all(fixture, slice_columns(set_all(fixture, inputs.q, 0), 0, 1), 8 * score / key);
    set_all(fixture, slice_columns(set_all(fixture, inputs.k, 0), 0, 1), key);
    return inputs;
}

static void check_merge(KernelFixture *fixture, double earlier_lse, double score) {
    Inputs inputs = make_inputs_with_score(fixture, score);
    Reference expected = compute_reference(fixture, inputs);
    AttentionOutput softmax = make_output(fixture, inputs);
    softmax.is_first = false;
    set_random(fixture, softmax.partial, isinf(earlier_lse) ? 0 : 1);
    set_all(fixture, softmax.lse, earlier_lse);
    bool is_earlier_dominant = earlier_lse > score;
    double *out = is_earlier_dominant ? read_values(fixture, softmax.partial) : expected.out;
    double *lse = is_earlier_dominant ? read_values(fixture, softmax.lse) : expected.lse;

    forward_blocks(fixture, softmax, inputs, 1);
    expect_close(fixture, "lse", softmax.lse, lse);
    expect_within(fixture, "out", softmax.partial, out, get_error_bound(fixture->type));
}

void check_attention_merges_distant_lse(KernelFixture *fixture) {
    check_merge(fixture, 0, 200);
    check_merge(fixture, 200, 0);
    check_merge(fixture, -INFINITY, 3);
}

void check_attention_averages_equal_low_scores(KernelFixture *fixture) {
    check_merge(fixture, -INFINITY, -1e5);
}

/* The model rounds these results to bf16 before it uses them. */
static double compute_bf16_error(KernelFixture *fixture, Tensor result, const double *expected) {
    double *values = read_result(fixture, result);
    for (int64_t i = 0; i < get_element_count(result); i++)
        values[i] = bf16_to_float(float_to_bf16((float)values[i]));
    return compute_relative_error(values, expected, get_element_count(result));
}

void check_attention_error_does_not_grow_with_blocks(KernelFixture *fixture) {
    static const char *const names[] = {"out", "dq", "dk", "dv"};
    Inputs inputs = make_random_inputs(fixture);
    Reference expected = compute_reference(fixture, inputs);
    double errors[2][COUNT_OF(names)];
    for (int split = 0; split < 2; split++) {
        int64_t block_count = split ? fixture->shape.part_count : 1;
        AttentionOutput softmax =
            forward_blocks(fixture, make_output(fixture, inputs), inputs, block_count);
        expect_within(fixture, "lse", softmax.lse, expected.lse, get_error_bound(fixture->type));
        AttentionGradients gradients = backward_blocks(fixture, inputs, expected, block_count, 0);
        errors[split][0] = compute_bf16_error(fixture, softmax.partial, expected.out);
        errors[split][1] = compute_bf16_error(fixture, gradients.dq, expected.dq);
        errors[split][2] = compute_bf16_error(fixture, gradients.dk, expected.dk);
        errors[split][3] = compute_bf16_error(fixture, gradients.dv, expected.dv);
    }
    for (int i = 0; i < COUNT_OF(names); i++)
        if (!(errors[1][i] <= 1.5 * errors[0][i]))
            fail_msg("%s has relative error %.3g in many blocks, and %.3g in one", names[i],
                     errors[1][i], errors[0][i]);
}

void check_rowwise_dot(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, heads = fixture->shape.cols,
            head_dim = fixture->shape.depth;
    Tensor dout = make_random_view(fixture, fixture->type, rows, heads * head_dim);
    Tensor out = make_random_view(fixture, fixture->type, rows, heads * head_dim);
    Tensor softmax_delta = allocate_contiguous(fixture, FP32, rows, heads);
    const double *a = read_values(fixture, dout), *b = read_values(fixture, out);
    double *expected = allocate_host_array(fixture, rows * heads);
    for (int64_t i = 0; i < rows * heads; i++)
        expected[i] = compute_dot(a + i * head_dim, b + i * head_dim, head_dim);
    compute_rowwise_dot(fixture->device, softmax_delta, dout, out);
    expect_close(fixture, "softmax_delta", softmax_delta, expected);
}
