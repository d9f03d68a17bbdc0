/* CPU attention in every instruction set, beyond the kernel cases: tasks that fill the scratch
 * memory, other thread counts, and extreme inputs. */
#include "base/heap.h"
#include "kernels/cpu/attention/schedule.h"
#include "kernels/cpu/cpu.h"
#include "tests/kernels/cases.h"

#include <math.h>
#include <string.h>

/* The instruction sets alternate fp32 and bf16. Returns a digest of all results. */
static uint64_t run_on_every_isa(void (*check)(KernelFixture *), CaseParams shape,
                                 int thread_count) {
    Device *device = device_open((DeviceRequest){.kind = DEVICE_CPU, .thread_count = thread_count});
    int64_t bytes = device->workspace_bytes;
    device->workspace = device_allocate(device, bytes);
    REQUIRE(device->workspace);
    shape.part_count = 1;
    shape.deviation = 3;
    KernelFixture fixture = {.device = device, .shape = shape, .layout = STRIDED};
    for (InstructionSet isa = ISA_PORTABLE; isa <= cpu_get_best_isa(); isa++) {
        ((Cpu *)device->state)->isa = isa;
        fixture.type = isa == ISA_AVX2 || isa == ISA_AVX512_BF16 ? BF16 : FP32;
        memset(device->workspace, 0xff, (size_t)bytes);
        check(&fixture);
        fixture_expect_unmodified(&fixture);
        fixture_release(&fixture);
    }
    device_release(device, device->workspace);
    device_close(device);
    return fixture.digest;
}

static CaseParams make_case_params(int64_t queries, int64_t keys, int64_t heads, int64_t head_dim) {
    return (CaseParams){
        .rows = queries, .keys = keys, .heads = heads, .kv_heads = 1, .head_dim = head_dim};
}

static void test_largest_tasks_match_reference(void **state) {
    (void)state;
    for (int64_t head_dim = SMALL_HEAD_DIM; head_dim <= MAX_HEAD_DIM; head_dim *= 2) {
        int64_t block_size = (int64_t)MAX_BLOCK_SIZE * SMALL_HEAD_DIM / head_dim;
        run_on_every_isa(check_attention, make_case_params(35, block_size + 77, 2, head_dim), 1);
        run_on_every_isa(check_attention, make_case_params(block_size / 3 + 29, 61, 3, head_dim),
                         1);
    }
}

static void test_many_rounds_match_reference_and_are_deterministic(void **state) {
    (void)state;
    CaseParams shape = make_case_params(1100, 1100, 1, 6);
    run_on_every_isa(check_attention, shape, 1);
    assert_int_equal(run_on_every_isa(check_attention, shape, 7),
                     run_on_every_isa(check_attention, shape, 7));
}

typedef struct {
    AttentionParams attention;
    Tensor out, lse;
} Problem;

/* Every query sees the keys [1, keys - 1), so the two outer ones share a tile with them. */
static Problem make_problem(KernelFixture *fixture) {
    CaseParams shape = fixture->shape;
    int64_t width = shape.heads * shape.head_dim;
    double *key_ranges = allocate_host_array(fixture, 2 * shape.rows);
    for (int64_t i = 0; i < shape.rows; i++) {
        key_ranges[2 * i] = 1;
        key_ranges[2 * i + 1] = (double)(shape.keys - 1);
    }
    Problem problem = {
        .attention = {.head_dim = shape.head_dim, .scale = 1 / sqrtf((float)shape.head_dim)}};
    problem.attention.q = make_random_view(fixture, fixture->type, shape.rows, width);
    problem.attention.k = make_random_view(fixture, fixture->type, shape.keys, shape.head_dim);
    problem.attention.v = make_random_view(fixture, fixture->type, shape.keys, shape.head_dim);
    problem.attention.key_ranges =
        set_values(fixture, allocate_contiguous(fixture, INT32, shape.rows, 2), key_ranges);
    problem.out = allocate_view(fixture, FP32, shape.rows, width);
    problem.lse = allocate_contiguous(fixture, FP32, shape.rows, shape.heads);
    return problem;
}

/* Returns out. */
static double *compute_forward(KernelFixture *fixture, Problem problem) {
    AttentionOutput output = {.lse = problem.lse, .partial = problem.out, .is_first = true};
    attention_forward(fixture->device, output, problem.attention);
    read_result(fixture, problem.lse);
    return read_result(fixture, problem.out);
}

static Tensor make_zeros_like(KernelFixture *fixture, Tensor tensor) {
    return set_all(fixture, allocate_view(fixture, FP32, tensor.rows, tensor.cols), 0);
}

static void compute_forward_and_backward(KernelFixture *fixture, Problem problem) {
    AttentionParams attention = problem.attention;
    compute_forward(fixture, problem);
    AttentionGradients gradients = {.lse = problem.lse};
    gradients.dq = make_zeros_like(fixture, attention.q);
    gradients.dk = make_zeros_like(fixture, attention.k);
    gradients.dv = make_zeros_like(fixture, attention.v);
    gradients.dout = make_random_view(fixture, fixture->type, attention.q.rows, attention.q.cols);
    gradients.softmax_delta = set_random(
        fixture, allocate_contiguous(fixture, FP32, attention.q.rows, fixture->shape.heads), 1);
    attention_backward(fixture->device, gradients, attention);
    read_result(fixture, gradients.dq);
    read_result(fixture, gradients.dk);
    read_result(fixture, gradients.dv);
}

static void run_forward(KernelFixture *fixture) { compute_forward(fixture, make_problem(fixture)); }

static void test_forward_is_bit_identical_for_any_thread_count(void **state) {
    (void)state;
    CaseParams shape = make_case_params(300, 450, 3, 10);
    assert_int_equal(run_on_every_isa(run_forward, shape, 1),
                     run_on_every_isa(run_forward, shape, 5));
}

static void run_forward_and_backward(KernelFixture *fixture) {
    compute_forward_and_backward(fixture, make_problem(fixture));
}

static void run_with_huge_masked_keys(KernelFixture *fixture) {
    Problem problem = make_problem(fixture);
    for (int64_t key = 0; key < fixture->shape.keys; key += fixture->shape.keys - 1) {
        set_all(fixture, slice_rows(problem.attention.k, key, 1), 3e38);
        set_all(fixture, slice_rows(problem.attention.v, key, 1), 3e38);
    }
    compute_forward_and_backward(fixture, problem);
}

static void test_overflowing_masked_keys_do_not_change_results(void **state) {
    (void)state;
    CaseParams shape = make_case_params(9, 40, 2, 20);
    assert_int_equal(run_on_every_isa(run_forward_and_backward, shape, 1),
                     run_on_every_isa(run_with_huge_masked_keys, shape, 1));
}

static void run_with_a_nan_key(KernelFixture *fixture) {
    Problem problem = make_problem(fixture);
    set_all(fixture, slice_rows(problem.attention.k, 7, 1), NAN);
    const double *out = compute_forward(fixture, problem);
    for (int64_t i = 0; i < get_element_count(problem.out); i++)
        assert_true(isnan(out[i]));
}

/* Divergence must be detectable in the output. */
static void test_nan_key_propagates_to_output(void **state) {
    (void)state;
    run_on_every_isa(run_with_a_nan_key, make_case_params(9, 300, 2, 20), 1);
}

/* With head_dim 4, a query of (2, 0, 0, 0) scores each key by its first element. The scores move
 * by `step` every 100 keys, and each query sees a window of them. */
static void check_stepped_scores(KernelFixture *fixture, double start, double step) {
    int64_t queries = fixture->shape.rows, keys = fixture->shape.keys;
    Problem problem = make_problem(fixture);
    double *scores = allocate_host_array(fixture, keys),
           *key_ranges = allocate_host_array(fixture, 2 * queries);
    for (int64_t key = 0; key < keys; key++)
        scores[key] = start + step * floor((double)key / 100) + (double)(key % 3);
    for (int64_t i = 0; i < queries; i++) {
        key_ranges[2 * i] = (double)(7 * max64(0, i - 20));
        key_ranges[2 * i + 1] = (double)min64(keys, 1 + 13 * i);
    }
    set_values(fixture, problem.attention.key_ranges, key_ranges);
    set_all(fixture, slice_columns(set_all(fixture, problem.attention.q, 0), 0, 1), 2);
    Tensor first_elements = set_values(fixture, slice_columns(problem.attention.k, 0, 1), scores);
    scores = read_values(fixture, first_elements); /* as rounded */
    const double *v = read_values(fixture, problem.attention.v);
    double *out = allocate_host_array(fixture, 4 * queries),
           *lse = allocate_host_array(fixture, queries);
    for (int64_t i = 0; i < queries; i++) {
        int64_t lo = (int64_t)key_ranges[2 * i], hi = (int64_t)key_ranges[2 * i + 1];
        lse[i] = -INFINITY;
        for (int64_t key = lo; key < hi; key++)
            lse[i] = fmax(lse[i], scores[key]) + log1p(exp(-fabs(lse[i] - scores[key])));
        for (int64_t at = 4 * lo; at < 4 * hi; at++)
            out[4 * i + at % 4] += exp(scores[at / 4] - lse[i]) * v[at];
    }
    compute_forward(fixture, problem);
    expect_within(fixture, "lse", problem.lse, lse, get_error_bound(fixture->type));
    expect_within(fixture, "out", problem.out, out, get_error_bound(fixture->type));
}

static void run_stepped_scores(KernelFixture *fixture) {
    static const double starts[] = {0, -200, 200, -3e9}, steps[] = {4, -4, 120, -120};
    for (int i = 0; i < COUNT_OF(starts); i++)
        for (int j = 0; j < COUNT_OF(steps); j++)
            check_stepped_scores(fixture, starts[i], steps[j]);
}

static void test_monotonic_scores_match_reference(void **state) {
    (void)state;
    run_on_every_isa(run_stepped_scores, make_case_params(70, 800, 1, 4), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_largest_tasks_match_reference),
        cmocka_unit_test(test_many_rounds_match_reference_and_are_deterministic),
        cmocka_unit_test(test_forward_is_bit_identical_for_any_thread_count),
        cmocka_unit_test(test_overflowing_masked_keys_do_not_change_results),
        cmocka_unit_test(test_monotonic_scores_match_reference),
        cmocka_unit_test(test_nan_key_propagates_to_output),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
