/* The permutation of tokens by expert, the grouped GEMMs, and the inverse permutation. */
#include "tests/kernels/cases.h"

#include "kernels/experts.h"

/* A random permutation of the assignments, with -1 for padding tokens. */
static Tensor make_random_permutation(KernelFixture *fixture) {
    int64_t tokens = fixture->shape.rows, k = fixture->shape.top_k;
    double *permuted_indices = allocate_host_array(fixture, tokens * k);
    for (int64_t assignment = 0; assignment < tokens * k; assignment++) {
        bool is_token = assignment / k < tokens - fixture->shape.padding;
        int64_t other = is_token ? draw_integer(fixture, assignment + 1) : assignment;
        permuted_indices[assignment] = permuted_indices[other];
        permuted_indices[other] = is_token ? (double)assignment : -1;
    }
    return set_values(fixture, allocate_contiguous(fixture, INT32, tokens, k), permuted_indices);
}

/* Unassigned rows of `sorted` must stay NaN, and be excluded from the sums. */
static void check_round_trip(KernelFixture *fixture, Tensor permuted_indices, Tensor weights,
                             const double *factors) {
    int64_t tokens = permuted_indices.rows, k = permuted_indices.cols, width = fixture->shape.cols;
    int64_t assignment_count = (tokens - fixture->shape.padding) * k;
    Tensor x = make_random_view(fixture, fixture->type, tokens, width);
    Tensor out = make_random_view(fixture, FP32, tokens, width);
    Tensor sorted = allocate_view(fixture, fixture->type, tokens * k, width);
    const double *xs = read_values(fixture, x), *indices = read_values(fixture, permuted_indices);
    double *expected = allocate_host_array(fixture, assignment_count * width);
    for (int64_t assignment = 0; assignment < assignment_count; assignment++)
        for (int64_t i = 0; i < width; i++)
            expected[(int64_t)indices[assignment] * width + i] =
                factors[assignment] * xs[assignment / k * width + i];
    permute_tokens(fixture->device, sorted, x, permuted_indices, weights);
    expect_within(fixture, "sorted", slice_rows(sorted, 0, assignment_count), expected,
                  weights.data ? get_error_bound(fixture->type) : 0);

    const double *rows =
        read_values(fixture, set_random(fixture, slice_rows(sorted, 0, assignment_count), 1));
    expected = read_values(fixture, out);
    for (int64_t assignment = 0; assignment < assignment_count; assignment++)
        for (int64_t i = 0; i < width; i++)
            expected[assignment / k * width + i] +=
                factors[assignment] * rows[(int64_t)indices[assignment] * width + i];
    unpermute_tokens(fixture->device, out, sorted, permuted_indices, weights);
    expect_close(fixture, "out", out, expected);
}

void check_permute_and_unpermute(KernelFixture *fixture) {
    Tensor permuted_indices = make_random_permutation(fixture);
    Tensor weights =
        allocate_contiguous(fixture, FP32, permuted_indices.rows, permuted_indices.cols);
    check_round_trip(fixture, permuted_indices, (Tensor){},
                     read_values(fixture, set_all(fixture, weights, 1)));
    check_round_trip(fixture, permuted_indices, weights,
                     read_values(fixture, set_random(fixture, weights, 1)));
}

/* RANDOM gives random group sizes, with every third group empty. TIED gives equal sizes, and SKEWED
 * assigns all rows to the middle group. */
static double *make_group_offsets(KernelFixture *fixture, int64_t rows) {
    int64_t groups = fixture->shape.experts;
    double *starts = allocate_host_array(fixture, groups + 1);
    for (int64_t group = 0; group < groups; group++) {
        int64_t random = group % 3 == 1 ? 0 : 1 + draw_integer(fixture, 100);
        int64_t relative_size = fixture->shape.router == TIED     ? 1
                                : fixture->shape.router == SKEWED ? group == groups / 2
                                                                  : random;
        starts[group + 1] = starts[group] + (double)relative_size;
    }
    for (int64_t group = 1, total = (int64_t)starts[groups]; group <= groups; group++) {
        int64_t start = (int64_t)starts[group] * rows / total;
        starts[group] = (double)start;
    }
    return starts;
}

/* Rows past the last group are NaN in the operands, and must stay so in the results. */
void check_grouped_linear(KernelFixture *fixture) {
    int64_t rows = fixture->shape.rows, used_rows = rows - fixture->shape.padding;
    int64_t groups = fixture->shape.experts, out = fixture->shape.cols, in = fixture->shape.depth;
    const double *starts = make_group_offsets(fixture, used_rows);
    Tensor offsets =
        set_values(fixture, allocate_contiguous(fixture, INT32, groups + 1, 1), starts);
    Tensor x = allocate_view(fixture, fixture->type, rows, in),
           dy = allocate_view(fixture, fixture->type, rows, out);
    Tensor weight = make_random_view(fixture, fixture->type, groups * out, in);
    Tensor dweight = make_random_view(fixture, FP32, groups * out, in);
    set_random(fixture, slice_rows(x, 0, used_rows), 1);
    set_random(fixture, slice_rows(dy, 0, used_rows), 1);
    LinearResults expected = {allocate_host_array(fixture, used_rows * out),
                              allocate_host_array(fixture, used_rows * in),
                              read_values(fixture, dweight)};
    for (int64_t group = 0; group < groups; group++) {
        int64_t first = (int64_t)starts[group], count = (int64_t)starts[group + 1] - first;
        LinearResults part = {expected.y + first * out, expected.dx + first * in,
                              expected.dweight + group * out * in};
        add_reference_linear(fixture, part, slice_rows(x, first, count),
                             slice_tensor(weight, groups, group), slice_rows(dy, first, count));
    }

    for (DType type = FP32; type <= fixture->type; type++) {
        Tensor y = allocate_view(fixture, type, rows, out),
               dx = allocate_view(fixture, type, rows, in);
        grouped_gemm_forward(fixture->device, y, x, weight, offsets);
        expect_gemm_result(fixture, "y", slice_rows(y, 0, used_rows), expected.y);
        grouped_gemm_backward_input(fixture->device, dx, dy, weight, offsets);
        expect_gemm_result(fixture, "dx", slice_rows(dx, 0, used_rows), expected.dx);
    }
    grouped_gemm_backward_weight(fixture->device, dweight, dy, x, offsets);
    /* An empty group's slice is not a result, so it must be unchanged. */
    for (int64_t group = 0; group < groups; group++)
        if (starts[group + 1] > starts[group])
            expect_gemm_result(fixture, "dweight", slice_tensor(dweight, groups, group),
                               expected.dweight + group * out * in);
}
