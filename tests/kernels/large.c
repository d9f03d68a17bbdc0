/* A tensor of more than 2^31 elements. Its last rows must match those of a small tensor, which the
 * other cases compare with fp64. */
#include "tests/kernels/cases.h"

constexpr int LAST_ROWS = 16;
constexpr int NARROW_COLS = 8;

static Tensor slice_last_rows(Tensor tensor) {
    return slice_rows(tensor, tensor.rows - LAST_ROWS, LAST_ROWS);
}

/* A narrow tensor is read whole first, to mark all its rows as results. */
static double *read_last_rows(KernelFixture *fixture, Tensor tensor) {
    if (tensor.cols <= NARROW_COLS)
        read_result(fixture, tensor);
    return read_result(fixture, slice_last_rows(tensor));
}

/* Ones, except for the last rows, which depend only on `random_counter` and not on the size. */
static Tensor fill_with_random_tail(KernelFixture *fixture, Tensor tensor,
                                    uint64_t random_counter) {
    fill_tensor(fixture->device, tensor, 1);
    assert_true(read_last_rows(fixture, tensor)[LAST_ROWS * tensor.cols - 1] == 1);
    fixture->random_counter = random_counter;
    set_random(fixture, slice_last_rows(tensor), 1);
    return tensor;
}

enum { ADDED, ROTATED, GATHERED, EMBEDDED, GEMM_OUTPUT, LOSSES, DLOGITS, RESULT_COUNT };

typedef struct {
    double *values;
    int64_t count;
} Result;

static Result read_last_rows_result(KernelFixture *fixture, Tensor tensor) {
    return (Result){read_last_rows(fixture, tensor), LAST_ROWS * tensor.cols};
}

static void run_kernels(KernelFixture *fixture, Tensor x, Result results[RESULT_COUNT]) {
    Device *device = fixture->device;
    fill_with_random_tail(fixture, x, 0);
    add_tensors(device, x, x, x);
    results[ADDED] = read_last_rows_result(fixture, x);
    rope_forward(
        device, x,
        fill_with_random_tail(fixture, allocate_contiguous(fixture, FP32, x.rows, NARROW_COLS), 1));
    results[ROTATED] = read_last_rows_result(fixture, x);

    Tensor indices =
        set_all(fixture, allocate_contiguous(fixture, INT32, LAST_ROWS, 1), (double)x.rows - 1);
    Tensor gathered = allocate_contiguous(fixture, x.type, LAST_ROWS, x.cols);
    Tensor embedded = allocate_contiguous(fixture, FP32, LAST_ROWS, x.cols);
    gather_rows(device, gathered, x, indices);
    results[GATHERED] = read_last_rows_result(fixture, gathered);
    embedding_forward(device, embedded, x, indices, 0);
    results[EMBEDDED] = read_last_rows_result(fixture, embedded);

    Tensor y = allocate_contiguous(fixture, FP32, x.rows, NARROW_COLS);
    gemm_forward(device, y, x,
                 set_random(fixture, allocate_contiguous(fixture, x.type, NARROW_COLS, x.cols), 1));
    results[GEMM_OUTPUT] = read_last_rows_result(fixture, y);

    CrossEntropyParams logits = {
        x, set_all(fixture, allocate_contiguous(fixture, INT32, x.rows, 1), 3), 0};
    Tensor statistics = allocate_contiguous(fixture, FP32, x.rows, 2);
    Tensor losses = allocate_contiguous(fixture, FP32, x.rows, 1);
    compute_logit_statistics(device, statistics, logits);
    read_result(fixture, statistics);
    compute_cross_entropy(device, losses, logits, statistics, 1);
    results[LOSSES] = read_last_rows_result(fixture, losses);
    results[DLOGITS] = read_last_rows_result(fixture, x);
}

void check_rows_past_32_bits(KernelFixture *fixture) {
    static const char *const names[RESULT_COUNT] = {
        "add", "rope", "gather_rows", "embedding", "gemm_forward", "losses", "dlogits"};
    Tensor large =
        make_tensor_view(nullptr, fixture->type, fixture->shape.rows, fixture->shape.cols);
    if (device_get_free_bytes(fixture->device) < get_tensor_bytes(large) * 5 / 4)
        skip();
    Result expected[RESULT_COUNT], actual[RESULT_COUNT];
    run_kernels(fixture, allocate_contiguous(fixture, large.type, LAST_ROWS, large.cols), expected);
    large.data = device_allocate(fixture->device, get_tensor_bytes(large));
    assert_non_null(large.data);
    run_kernels(fixture, large, actual);
    device_release(fixture->device, large.data);
    for (int i = 0; i < RESULT_COUNT; i++) {
        double error =
            compute_relative_error(actual[i].values, expected[i].values, expected[i].count);
        if (!(error <= get_error_bound(fixture->type)))
            fail_msg("%s has relative error %.3g in the last rows", names[i], error);
    }
}
