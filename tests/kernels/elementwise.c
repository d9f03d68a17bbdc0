/* The element-wise, reduction, gather and embedding kernels. */
#include "tests/kernels/cases.h"

#include <math.h>

static const DType float_types[] = {FP32, BF16};

static double round_to_type(DType type, double value) {
    return type == BF16 ? bf16_to_float(float_to_bf16((float)value)) : (float)value;
}

void check_fill(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, cols = fixture->shape.cols;
    Tensor outs[2];
    outs[0] = allocate_view(fixture, fixture->type, rows, cols);
    outs[1] = allocate_contiguous(fixture, FP64, rows, cols);
    const float values[] = {0, -INFINITY, 0.3F};
    double *expected = allocate_host_array(fixture, rows * cols);
    for (int out = 0; out < COUNT_OF(outs); out++)
        for (int value = 0; value < COUNT_OF(values); value++) {
            for (int64_t i = 0; i < rows * cols; i++)
                expected[i] = round_to_type(outs[out].type, values[value]);
            fill_tensor(fixture->device, outs[out], values[value]);
            expect_exactly(fixture, "out", outs[out], expected);
        }
}

void check_copy(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, cols = fixture->shape.cols;
    for (int from = 0; from < COUNT_OF(float_types); from++) {
        Tensor in = make_random_view(fixture, float_types[from], rows, cols);
        Tensor out = allocate_view(fixture, fixture->type, rows, cols);
        double *expected = read_values(fixture, in);
        for (int64_t i = 0; i < rows * cols; i++)
            expected[i] = round_to_type(out.type, expected[i]);
        copy_tensor(fixture->device, out, in);
        expect_exactly(fixture, "out", out, expected);
    }
}

void check_copy_rounds_to_even_and_keeps_nan(KernelFixture *fixture) {
    const double values[] = {1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1.01p-8, 3.4e38, -INFINITY, NAN};
    const double expected[] = {1, 1 + 0x1p-6, 1 + 0x1p-7, INFINITY, -INFINITY};
    Tensor in = set_values(fixture, allocate_view(fixture, FP32, 1, COUNT_OF(values)), values);
    Tensor out = allocate_view(fixture, BF16, 1, COUNT_OF(values));
    copy_tensor(fixture->device, set_all(fixture, out, 0), in);
    expect_exactly(fixture, "out", slice_columns(out, 0, COUNT_OF(expected)), expected);
    assert_true(isnan(read_result(fixture, out)[COUNT_OF(expected)]));
}

static void check_one_add(KernelFixture *fixture, Tensor out, Tensor a, Tensor b) {
    double *expected = read_values(fixture, a);
    const double *addends = read_values(fixture, b);
    for (int64_t i = 0; i < get_element_count(out); i++)
        expected[i] += addends[i];
    add_tensors(fixture->device, out, a, b);
    expect_close(fixture, "out", out, expected);
}

void check_add(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, cols = fixture->shape.cols;
    for (int b_type = 0; b_type < COUNT_OF(float_types); b_type++) {
        Tensor b = make_random_view(fixture, float_types[b_type], rows, cols);
        for (int a_type = 0; a_type < COUNT_OF(float_types); a_type++) {
            Tensor a = make_random_view(fixture, float_types[a_type], rows, cols);
            check_one_add(fixture, allocate_view(fixture, fixture->type, rows, cols), a, b);
            if (a.type == fixture->type)
                check_one_add(fixture, a, a, b);
        }
    }
}

void check_sums(KernelFixture *fixture) {
    Tensor x = set_random(
        fixture, allocate_contiguous(fixture, FP32, fixture->shape.rows, fixture->shape.cols), 1);
    const double *values = read_values(fixture, x);
    /* An initial value of a typical sum's magnitude, so that neither term dominates the total. */
    double start = 5 * sqrt((double)get_element_count(x) + 1), plain = start, squares = start;
    for (int64_t i = 0; i < get_element_count(x); i++) {
        plain += values[i];
        squares += values[i] * values[i];
    }
    Tensor total = allocate_contiguous(fixture, FP64, 1, 1);
    reduce_sum(fixture->device, set_all(fixture, total, start), x);
    expect_close(fixture, "the sum", total, &plain);
    sum_squares(fixture->device, set_all(fixture, total, start), x);
    expect_close(fixture, "the sum of squares", total, &squares);
}

/* Two updates from zero moments. The rate is large, so that a wrong step shows in the weights. */
void check_adamw(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, cols = fixture->shape.cols;
    WeightUpdate update = {.rule = UPDATE_RULE_ADAMW, .gradient_scale = 0.25F};
    UpdateCoefficients c = {
        .lr = 0.5F, .beta1 = 0.9F, .beta2 = 0.95F, .epsilon = 0.01F, .weight_decay = 0.1F};
    update.weight = set_random(fixture, allocate_contiguous(fixture, FP32, rows, cols), 1);
    update.states[0] = set_all(fixture, allocate_contiguous(fixture, FP32, rows, cols), 0);
    update.states[1] = set_all(fixture, allocate_contiguous(fixture, FP32, rows, cols), 0);
    update.gradient = allocate_contiguous(fixture, FP32, rows, cols);
    if (fixture->type == BF16)
        update.bf16_weight = allocate_contiguous(fixture, BF16, rows, cols);
    double *weight = read_values(fixture, update.weight);
    double *m = allocate_host_array(fixture, rows * cols),
           *v = allocate_host_array(fixture, rows * cols);

    for (int updates = 1; updates <= 2; updates++) {
        const double *gradient = read_values(fixture, set_random(fixture, update.gradient, 1));
        c.bias_correction1 = 1 - powf(c.beta1, (float)updates);
        c.bias_correction2 = 1 - powf(c.beta2, (float)updates);
        for (int64_t i = 0; i < rows * cols; i++) {
            double g = gradient[i] * update.gradient_scale;
            m[i] = c.beta1 * m[i] + (1.0 - c.beta1) * g;
            v[i] = c.beta2 * v[i] + (1.0 - c.beta2) * g * g;
            weight[i] -=
                c.lr * (c.weight_decay * weight[i] +
                        m[i] / c.bias_correction1 / (sqrt(v[i] / c.bias_correction2) + c.epsilon));
        }
        update.coefficients = c;
        apply_weight_update(fixture->device, update);
    }
    expect_close(fixture, "m", update.states[0], m);
    expect_close(fixture, "v", update.states[1], v);
    expect_close(fixture, "weight", update.weight, weight);
    if (fixture->type == BF16) {
        double *rounded = read_values(fixture, update.weight);
        for (int64_t i = 0; i < rows * cols; i++)
            rounded[i] = round_to_type(BF16, rounded[i]);
        expect_exactly(fixture, "rounded", update.bf16_weight, rounded);
    }
}

static Tensor make_index_column(KernelFixture *fixture, const double *values) {
    return set_values(fixture, allocate_contiguous(fixture, INT32, fixture->shape.rows, 1), values);
}

static void add_row(double *to, int64_t to_row, const double *from, int64_t from_row,
                    int64_t cols) {
    for (int64_t col = 0; col < cols; col++)
        to[to_row * cols + col] += from[from_row * cols + col];
}

void check_gather_rows(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, cols = fixture->shape.cols;
    Tensor in = make_random_view(fixture, fixture->type, fixture->shape.depth, cols);
    Tensor out = allocate_view(fixture, fixture->type, rows, cols);
    const double *values = read_values(fixture, in);
    double *indices = allocate_host_array(fixture, rows),
           *expected = allocate_host_array(fixture, rows * cols);
    for (int64_t row = 0; row < rows; row++) {
        indices[row] = (double)draw_integer(fixture, in.rows);
        add_row(expected, row, values, (int64_t)indices[row], cols);
    }
    gather_rows(fixture->device, out, in, make_index_column(fixture, indices));
    expect_exactly(fixture, "out", out, expected);
}

void check_scatter_add_rows(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, cols = fixture->shape.cols;
    Tensor in = make_random_view(fixture, FP32, rows, cols);
    Tensor out = make_random_view(fixture, FP32, fixture->shape.depth, cols);
    double *indices = allocate_host_array(fixture, out.rows);
    for (int64_t row = 0; row < out.rows; row++) {
        int64_t other = draw_integer(fixture, row + 1);
        indices[row] = indices[other];
        indices[other] = (double)row;
    }
    const double *values = read_values(fixture, in);
    double *expected = read_values(fixture, out);
    for (int64_t row = 0; row < rows; row++)
        add_row(expected, (int64_t)indices[row], values, row, cols);
    scatter_add_rows(fixture->device, out, in, make_index_column(fixture, indices));
    expect_close(fixture, "out", out, expected);
}

/* The stable sort of the tokens by id, for ids in [-1, limit). */
static double *sort_by_id(KernelFixture *fixture, const double *ids, int64_t limit) {
    double *starts = allocate_host_array(fixture, limit + 2),
           *order = allocate_host_array(fixture, fixture->shape.rows);
    for (int64_t token = 0; token < fixture->shape.rows; token++)
        starts[(int64_t)ids[token] + 2]++;
    for (int64_t i = 1; i < limit + 2; i++)
        starts[i] += starts[i - 1];
    for (int64_t token = 0; token < fixture->shape.rows; token++)
        order[(int64_t)starts[(int64_t)ids[token] + 1]++] = (double)token;
    return order;
}

/* Ids fall on both sides of the table, and include padding. */
void check_embedding(KernelFixture *fixture) {
    const int64_t first_id = 3;
    int64_t rows = fixture->shape.rows, dim = fixture->shape.cols,
            table_rows = fixture->shape.depth;
    int64_t limit = first_id + table_rows + 2;
    Tensor table = make_random_view(fixture, fixture->type, table_rows, dim);
    Tensor dtable = make_random_view(fixture, FP32, table_rows, dim);
    Tensor out = allocate_view(fixture, FP32, rows, dim),
           dout = make_random_view(fixture, FP32, rows, dim);
    const double *table_values = read_values(fixture, table),
                 *dout_values = read_values(fixture, dout);
    double *ids = allocate_host_array(fixture, rows),
           *expected_out = allocate_host_array(fixture, rows * dim);
    double *expected_dtable = read_values(fixture, dtable);
    for (int64_t token = 0; token < rows; token++) {
        int64_t id = draw_integer(fixture, limit + 1) - 1;
        ids[token] = (double)id;
        if (id < first_id || id >= first_id + table_rows)
            continue;
        add_row(expected_out, token, table_values, id - first_id, dim);
        add_row(expected_dtable, id - first_id, dout_values, token, dim);
    }
    Tensor id_column = make_index_column(fixture, ids);
    Tensor order = make_index_column(fixture, sort_by_id(fixture, ids, limit));
    embedding_forward(fixture->device, out, table, id_column, first_id);
    expect_exactly(fixture, "out", out, expected_out);
    embedding_backward(fixture->device, dtable, dout, id_column, order, first_id);
    expect_close(fixture, "dtable", dtable, expected_dtable);
}
