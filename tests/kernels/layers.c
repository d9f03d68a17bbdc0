/* Linear layers, biases, RMSNorm, RoPE, SwiGLU and the loss. */
#include "tests/kernels/cases.h"

#include "kernels/heads.h"

#include <math.h>

void expect_gemm_result(KernelFixture *fixture, const char *name, Tensor result,
                        const double *expected) {
    bool mixed = result.type != fixture->type;
    expect_within(fixture, name, result, expected, mixed ? 1e-4 : get_error_bound(result.type));
}

void add_reference_linear(KernelFixture *fixture, LinearResults expected, Tensor x, Tensor weight,
                          Tensor dy) {
    int64_t out = weight.rows, in = weight.cols;
    const double *xs = read_values(fixture, x), *weights = read_values(fixture, weight);
    const double *dys = read_values(fixture, dy);
    for (int64_t row = 0; row < x.rows; row++)
        for (int64_t o = 0; o < out; o++)
            for (int64_t i = 0; i < in; i++) {
                expected.y[row * out + o] += xs[row * in + i] * weights[o * in + i];
                expected.dx[row * in + i] += dys[row * out + o] * weights[o * in + i];
                expected.dweight[o * in + i] += dys[row * out + o] * xs[row * in + i];
            }
}

void check_linear(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, out = fixture->shape.cols, in = fixture->shape.depth;
    Tensor x = make_random_view(fixture, fixture->type, rows, in);
    Tensor weight = make_random_view(fixture, fixture->type, out, in);
    Tensor dy = make_random_view(fixture, fixture->type, rows, out);
    Tensor dweight = make_random_view(fixture, FP32, out, in);
    LinearResults expected = {allocate_host_array(fixture, rows * out),
                              allocate_host_array(fixture, rows * in),
                              read_values(fixture, dweight)};
    add_reference_linear(fixture, expected, x, weight, dy);

    const DType result_types[] = {FP32, BF16};
    for (int i = 0; i < (fixture->type == BF16 ? 2 : 1); i++) {
        Tensor y = allocate_view(fixture, result_types[i], rows, out);
        Tensor dx = allocate_view(fixture, result_types[i], rows, in);
        gemm_forward(fixture->device, y, x, weight);
        expect_gemm_result(fixture, "y", y, expected.y);
        gemm_backward_input(fixture->device, dx, dy, weight);
        expect_gemm_result(fixture, "dx", dx, expected.dx);
    }
    gemm_backward_weight(fixture->device, dweight, dy, x);
    expect_gemm_result(fixture, "dweight", dweight, expected.dweight);
}

/* 1 + 512 x 2^-9, in one call and in 512. In bf16 the sum would stay at 1. */
void check_gradients_accumulate_in_fp32(KernelFixture *fixture) {
    constexpr int TERM_COUNT = 512;
    constexpr int SIZE = 8;
    Tensor dy = set_all(fixture, allocate_view(fixture, fixture->type, TERM_COUNT, SIZE), 0x1p-9);
    Tensor x = set_all(fixture, allocate_view(fixture, fixture->type, TERM_COUNT, SIZE), 1);
    Tensor dweight = allocate_view(fixture, FP32, SIZE, SIZE);
    const double *twos = read_values(fixture, set_all(fixture, dweight, 2));

    gemm_backward_weight(fixture->device, set_all(fixture, dweight, 1), dy, x);
    expect_exactly(fixture, "one GEMM", dweight, twos);
    set_all(fixture, dweight, 1);
    for (int term = 0; term < TERM_COUNT; term++)
        gemm_backward_weight(fixture->device, dweight, slice_rows(dy, term, 1),
                             slice_rows(x, term, 1));
    expect_exactly(fixture, "many GEMMs", dweight, twos);
    set_all(fixture, dweight, 1);
    for (int term = 0; term < TERM_COUNT; term++)
        add_tensors(fixture->device, dweight, dweight, slice_rows(dy, 0, SIZE));
    expect_exactly(fixture, "many additions", dweight, twos);
}

void check_bias(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, cols = fixture->shape.cols;
    Tensor x = make_random_view(fixture, fixture->type, rows, cols);
    Tensor bias = set_random(fixture, allocate_contiguous(fixture, FP32, cols, 1), 1);
    Tensor total = set_random(fixture, allocate_contiguous(fixture, FP32, cols, 1), 1);
    const double *biases = read_values(fixture, bias);
    double *expected_x = read_values(fixture, x), *expected_total = read_values(fixture, total);
    for (int64_t i = 0; i < rows * cols; i++) {
        expected_total[i % cols] += expected_x[i];
        expected_x[i] += biases[i % cols];
    }
    sum_rows(fixture->device, total, x);
    expect_close(fixture, "total", total, expected_total);
    bias_forward(fixture->device, x, bias);
    expect_close(fixture, "x", x, expected_x);
}

/* Of runs of `dim` columns. Epsilon is large enough to matter. */
static RmsNormParams make_random_norm(KernelFixture *fixture, int64_t cols, int64_t dim) {
    RmsNormParams norm = {.epsilon = 0.1F};
    norm.x = make_random_view(fixture, fixture->type, fixture->shape.rows, cols);
    norm.weight = set_random(fixture, allocate_contiguous(fixture, FP32, dim, 1), 1);
    return norm;
}

static double compute_inverse_rms(const double *x, RmsNormParams norm) {
    double squares = 0;
    for (int64_t i = 0; i < norm.weight.rows; i++)
        squares += x[i] * x[i];
    return 1 / sqrt(squares / (double)norm.weight.rows + norm.epsilon);
}

static double *compute_reference_norm(KernelFixture *fixture, RmsNormParams norm) {
    const double *weight = read_values(fixture, norm.weight);
    double *x = read_values(fixture, norm.x);
    for (int64_t first = 0; first < get_element_count(norm.x); first += norm.weight.rows) {
        double scale = compute_inverse_rms(x + first, norm);
        for (int64_t i = 0; i < norm.weight.rows; i++)
            x[first + i] *= scale * weight[i];
    }
    return x;
}

static void add_reference_norm_gradients(KernelFixture *fixture, double *dx, double *dweight,
                                         Tensor dnormed, RmsNormParams norm) {
    int64_t dim = norm.weight.rows;
    const double *xs = read_values(fixture, norm.x), *dys = read_values(fixture, dnormed);
    const double *weight = read_values(fixture, norm.weight);
    for (int64_t first = 0; first < get_element_count(norm.x); first += dim) {
        const double *x = xs + first, *dy = dys + first;
        double scale = compute_inverse_rms(x, norm), dscale = 0;
        for (int64_t i = 0; i < dim; i++)
            dscale += dy[i] * weight[i] * x[i];
        double scale_gradient = dscale * scale * scale * scale / (double)dim;
        for (int64_t i = 0; i < dim; i++) {
            dx[first + i] += dy[i] * weight[i] * scale - scale_gradient * x[i];
            dweight[i] += dy[i] * x[i] * scale;
        }
    }
}

static void check_one_rmsnorm(KernelFixture *fixture, RmsNormParams norm, Tensor residual,
                              Tensor delta) {
    int64_t rows = norm.x.rows, dim = norm.x.cols;
    double *expected_x = read_values(fixture, delta.data ? delta : norm.x);
    if (residual.data) {
        const double *residuals = read_values(fixture, residual);
        for (int64_t i = 0; i < rows * dim; i++)
            expected_x[i] += residuals[i];
    }
    Tensor normed = allocate_view(fixture, fixture->type, rows, dim);
    rmsnorm_forward(fixture->device, normed, norm, residual, delta);
    if (delta.data)
        expect_close(fixture, "x", norm.x, expected_x);
    expect_close(fixture, "normed", normed, compute_reference_norm(fixture, norm));
}

void check_rmsnorm_forward(KernelFixture *fixture) {
    RmsNormParams norm = make_random_norm(fixture, fixture->shape.cols, fixture->shape.cols);
    Tensor absent = {}, delta = make_random_view(fixture, FP32, norm.x.rows, norm.x.cols);
    Tensor residual = make_random_view(fixture, fixture->type, norm.x.rows, norm.x.cols);
    check_one_rmsnorm(fixture, norm, absent, absent);
    check_one_rmsnorm(fixture, norm, norm.x, delta);
    set_all(fixture, norm.x, NAN);
    check_one_rmsnorm(fixture, norm, absent, delta);
    set_all(fixture, norm.x, NAN);
    check_one_rmsnorm(fixture, norm, residual, delta);
}

void check_rmsnorm_backward(KernelFixture *fixture) {
    RmsNormParams norm = make_random_norm(fixture, fixture->shape.cols, fixture->shape.cols);
    int64_t rows = norm.x.rows, dim = norm.x.cols;
    Tensor dnormed = make_random_view(fixture, FP32, rows, dim),
           dx = make_random_view(fixture, FP32, rows, dim);
    Tensor dweight = set_random(fixture, allocate_contiguous(fixture, FP32, dim, 1), 1);
    double *expected_dx = read_values(fixture, dx),
           *expected_dweight = read_values(fixture, dweight);
    add_reference_norm_gradients(fixture, expected_dx, expected_dweight, dnormed, norm);
    rmsnorm_backward(fixture->device, dx, dweight, dnormed, norm);
    add_reference_norm_gradients(fixture, expected_dx, expected_dweight, dnormed, norm);
    norm.rounded_dx = allocate_view(fixture, fixture->type, rows, dim);
    rmsnorm_backward(fixture->device, dx, dweight, dnormed, norm);
    expect_close(fixture, "rounded dx", norm.rounded_dx, expected_dx);
    expect_close(fixture, "dx", dx, expected_dx);
    expect_close(fixture, "dweight", dweight, expected_dweight);
}

void check_head_norm(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, dim = fixture->shape.depth,
            cols = fixture->shape.cols * dim;
    RmsNormParams norm = make_random_norm(fixture, cols, dim);
    Tensor normed = allocate_view(fixture, fixture->type, rows, cols);
    Tensor dx = make_random_view(fixture, FP32, rows, cols);
    Tensor dweight = set_random(fixture, allocate_contiguous(fixture, FP32, dim, 1), 1);
    head_norm_forward(fixture->device, normed, norm);
    expect_close(fixture, "normed", normed, compute_reference_norm(fixture, norm));
    double *expected_dx = allocate_host_array(fixture, rows * cols),
           *expected_dweight = read_values(fixture, dweight);
    add_reference_norm_gradients(fixture, expected_dx, expected_dweight, dx, norm);
    head_norm_backward(fixture->device, dx, dweight, norm);
    expect_close(fixture, "dx", dx, expected_dx);
    expect_close(fixture, "dweight", dweight, expected_dweight);
}

/* Each element has its own bound. The first positions are where bf16 and fp32 lose precision. */
void check_rope_cos_sin(KernelFixture *fixture) {
    const float scale = 1.25F;
    const double first_positions[] = {256, 257, 1048575, 1 << 24, 0, 1};
    int64_t rows = fixture->shape.rows, pairs = fixture->shape.cols / 2;
    double *positions = allocate_host_array(fixture, rows),
           *frequencies = allocate_host_array(fixture, pairs);
    for (int64_t row = 0; row < rows; row++)
        positions[row] = row < COUNT_OF(first_positions) ? first_positions[row]
                                                         : (double)draw_integer(fixture, 1 << 24);
    for (int64_t i = 0; i < pairs; i++)
        frequencies[i] = pow(500000, -(double)i / (double)pairs);
    Tensor rope_cos_sin = allocate_view(fixture, FP32, rows, 2 * pairs);
    compute_rope_cos_sin(
        fixture->device, rope_cos_sin,
        set_values(fixture, allocate_contiguous(fixture, INT32, rows, 1), positions),
        set_values(fixture, allocate_contiguous(fixture, FP64, 1, pairs), frequencies), scale);

    const double *actual = read_result(fixture, rope_cos_sin);
    for (int64_t row = 0; row < rows; row++)
        for (int64_t col = 0; col < 2 * pairs; col++) {
            double angle = positions[row] * frequencies[col % pairs];
            double difference =
                actual[row * 2 * pairs + col] - scale * (col < pairs ? cos(angle) : sin(angle));
            if (!(fabs(difference) <= 1e-6))
                fail_msg("column %d has error %g at position %.0f", (int)col, difference,
                         positions[row]);
        }
}

void check_rope(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, heads = fixture->shape.cols,
            pairs = fixture->shape.depth / 2;
    Tensor rope_cos_sin = make_random_view(fixture, FP32, rows, 2 * pairs);
    const double *table = read_values(fixture, rope_cos_sin);
    enum { FORWARD, IN_PLACE, FROM_FP32, MODE_COUNT };
    for (int mode = 0; mode < MODE_COUNT; mode++) {
        int sign = mode == FORWARD ? 1 : -1;
        Tensor x = make_random_view(fixture, mode == FROM_FP32 ? FP32 : fixture->type, rows,
                                    heads * 2 * pairs);
        Tensor out = mode == FROM_FP32 ? allocate_view(fixture, fixture->type, rows, x.cols) : x;
        double *expected = read_values(fixture, x);
        for (int64_t head = 0; head < rows * heads; head++) {
            const double *cosines = table + head / heads * 2 * pairs, *sines = cosines + pairs;
            double *low = expected + head * 2 * pairs, *high = low + pairs;
            for (int64_t i = 0; i < pairs; i++) {
                double rotated_low = low[i] * cosines[i] - sign * high[i] * sines[i];
                high[i] = high[i] * cosines[i] + sign * low[i] * sines[i];
                low[i] = rotated_low;
            }
        }
        if (mode == FORWARD)
            rope_forward(fixture->device, x, rope_cos_sin);
        else
            rope_backward(fixture->device, out, x, rope_cos_sin);
        expect_close(fixture, mode == FORWARD ? "x" : "dx", out, expected);
    }
}

void check_swiglu(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, width = fixture->shape.cols;
    Tensor gate_up = allocate_view(fixture, fixture->type, rows, 2 * width);
    Tensor hidden = allocate_view(fixture, fixture->type, rows, width);
    Tensor dhidden = make_random_view(fixture, fixture->type, rows, width);
    const double *inputs =
        read_values(fixture, set_random(fixture, gate_up, fixture->shape.deviation));
    const double *dhiddens = read_values(fixture, dhidden);
    double *expected = allocate_host_array(fixture, rows * width),
           *gradient = allocate_host_array(fixture, rows * 2 * width);
    for (int64_t i = 0; i < rows * width; i++) {
        int64_t at = i / width * 2 * width + i % width;
        double gate = inputs[at], up = inputs[at + width], sigmoid = 1 / (1 + exp(-gate));
        expected[i] = gate * sigmoid * up;
        gradient[at] = dhiddens[i] * up * sigmoid * (1 + gate * (1 - sigmoid));
        gradient[at + width] = dhiddens[i] * gate * sigmoid;
    }
    swiglu_forward(fixture->device, hidden, gate_up);
    expect_close(fixture, "hidden", hidden, expected);
    fixture_expect_unmodified(fixture);
    swiglu_backward(fixture->device, dhidden, gate_up);
    expect_close(fixture, "recomputed hidden", dhidden, expected);
    expect_close(fixture, "dgate_up", gate_up, gradient);
}

static double compute_log_sum_exp(const double *values, int64_t count) {
    double max_value = -INFINITY, total = 0;
    for (int64_t i = 0; i < count; i++)
        max_value = fmax(max_value, values[i]);
    for (int64_t i = 0; i < count; i++)
        total += exp(values[i] - max_value);
    return max_value + log(total);
}

static CrossEntropyParams get_vocabulary_shard(KernelFixture *fixture, CrossEntropyParams all,
                                               int64_t part) {
    Range ids = partition_range(all.logits.cols, fixture->shape.part_count, part);
    return (CrossEntropyParams){slice_columns(all.logits, ids.first, ids.count), all.targets,
                                ids.first};
}

static void check_statistics(KernelFixture *fixture, Tensor statistics, CrossEntropyParams part) {
    int64_t ids = part.logits.cols;
    const double *logits = read_values(fixture, part.logits),
                 *targets = read_values(fixture, part.targets);
    double *expected = allocate_host_array(fixture, get_element_count(statistics));
    for (int64_t row = 0; row < statistics.rows; row++) {
        int64_t col = (int64_t)targets[row] - part.first_id;
        expected[2 * row] = compute_log_sum_exp(logits + row * ids, ids);
        expected[2 * row + 1] = col >= 0 && col < ids ? logits[row * ids + col] : 0;
    }
    compute_logit_statistics(fixture->device, statistics, part);
    expect_close(fixture, "statistics", statistics, expected);
}

/* The vocabulary is in parts, as under tensor parallelism, and every fifth token has no target. */
void check_cross_entropy(KernelFixture *fixture) {
    const float scale = 0.125F;
    int64_t rows = fixture->shape.rows, ids = fixture->shape.cols,
            parts = fixture->shape.part_count;
    CrossEntropyParams all = {.logits = allocate_view(fixture, fixture->type, rows, ids)};
    const double *logits =
        read_values(fixture, set_random(fixture, all.logits, fixture->shape.deviation));
    double *targets = allocate_host_array(fixture, rows),
           *expected = allocate_host_array(fixture, rows);
    double *gradient = allocate_host_array(fixture, rows * ids);
    for (int64_t row = 0; row < rows; row++) {
        int64_t target = row == 0 ? ids - 1 : row == 1 ? 0 : draw_integer(fixture, ids);
        targets[row] = row % 5 == 4 ? -1 : (double)target;
        if (targets[row] < 0)
            continue;
        double shift = compute_log_sum_exp(logits + row * ids, ids);
        expected[row] = shift - logits[row * ids + target];
        for (int64_t id = 0; id < ids; id++)
            gradient[row * ids + id] =
                scale * (exp(logits[row * ids + id] - shift) - (id == target));
    }
    all.targets = set_values(fixture, allocate_contiguous(fixture, INT32, rows, 1), targets);
    Tensor statistics = allocate_contiguous(fixture, FP32, parts * rows, 2);
    for (int64_t part = 0; part < parts; part++)
        check_statistics(fixture, slice_tensor(statistics, parts, part),
                         get_vocabulary_shard(fixture, all, part));

    Tensor losses = allocate_contiguous(fixture, FP32, rows, 1);
    compute_cross_entropy(fixture->device, losses, get_vocabulary_shard(fixture, all, 0),
                          statistics, 0);
    expect_close(fixture, "losses, with no gradient", losses, expected);
    fixture_expect_unmodified(fixture);
    for (int64_t part = 0; part < parts; part++) {
        set_all(fixture, losses, NAN);
        compute_cross_entropy(fixture->device, losses, get_vocabulary_shard(fixture, all, part),
                              statistics, scale);
        expect_close(fixture, "losses", losses, expected);
    }
    expect_close(fixture, "dlogits", all.logits, gradient);
}

/* The training step detects divergence from a NaN loss. */
void check_nan_propagates_to_loss(KernelFixture *fixture) {
    CrossEntropyParams logits = {
        .logits = make_random_view(fixture, fixture->type, 1, fixture->shape.cols)};
    logits.targets = set_all(fixture, allocate_contiguous(fixture, INT32, 1, 1), 0);
    set_all(fixture, slice_columns(logits.logits, 7, 1), NAN);
    Tensor statistics = set_all(fixture, allocate_contiguous(fixture, FP32, 1, 2), 0);
    Tensor losses = set_all(fixture, allocate_contiguous(fixture, FP32, 1, 1), 0);
    compute_logit_statistics(fixture->device, statistics, logits);
    compute_cross_entropy(fixture->device, losses, logits, statistics, 0);
    assert_true(isnan(read_result(fixture, statistics)[0]));
    assert_true(isnan(read_result(fixture, losses)[0]));
}
