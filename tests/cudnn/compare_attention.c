/* Attention through cuDNN against the CPU's, on seeded blocks. It runs on a GPU, or under the
 * emulator with the cuDNN mock. Exits 77, and prints the reason, if cuDNN is not selected. */
#include "base/heap.h"
#include "base/random.h"
#include "kernels/gpu.h"
#include "kernels/kernels.h"
#include "tests/kernels/tensor_pool.h"
#include "tests/unit/parallel/key_ranges.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { OUT, LSE, DQ, DK, DV, RESULT_COUNT, EXIT_SKIPPED = 77 };

static const double MAX_RELATIVE_ERROR = 1e-2;

typedef struct {
    const char *name;
    AttentionShape shape;
    int64_t head_group_count; /* the blocks have this many times the heads of `shape` */
    int64_t queries, longest;
    float dout_stddev, scale;
} TestCase;

/* Blocks are longer than `tokens`, so that mask blocks are split. */
static const TestCase CASES[] = {
    {"groups of 2, in two head groups", {64, 4, 2, 16, BF16}, 2, 300, 200, 1, 0.25F},
    {"no groups, and gradients of 1e-25", {64, 2, 2, 48, BF16}, 1, 300, 100, 1e-25F, 0.2F},
    {"one head of 128", {128, 1, 1, 128, BF16}, 1, 300, 200, 1, 0.05F},
};

/* So many heads that a call takes half of them. */
static const TestCase LARGE_CASE = {
    "the longest calls", {32768, 16, 4, 128, BF16}, 1, 4000, 4000, 1, 0.09F};

/* Every eleventh row is zero. */
static Tensor make_random_tensor(TensorPool *pool, int64_t rows, int64_t cols, float size) {
    Tensor tensor = pool_tensor(pool, BF16, rows, cols);
    uint16_t *values = NEW(uint16_t, rows * cols);
    for (int64_t i = 0; i < rows * cols; i++)
        values[i] = i / cols % 11 ? float_to_bf16(size * random_normal(pool->count, i)) : 0;
    device_write(pool->device, tensor, values);
    free(values);
    return tensor;
}

typedef struct {
    float *values[RESULT_COUNT];
    int64_t counts[RESULT_COUNT];
} Results;

/* Each pass runs twice, so that the second merges or accumulates into a result. */
static Results run_attention(Device *device, TestCase test, RandomBlock block) {
    TensorPool pool = {.device = device};
    int64_t n = block.queries, m = block.keys, heads = test.head_group_count * test.shape.heads;
    int64_t q_cols = heads * test.shape.head_dim;
    int64_t cols = test.head_group_count * test.shape.kv_heads * test.shape.head_dim;
    Tensor kv = make_random_tensor(&pool, m, 2 * cols, 1);
    AttentionParams attention = {.k = slice_columns(kv, 0, cols),
                                 .v = slice_columns(kv, cols, cols),
                                 .head_dim = test.shape.head_dim,
                                 .scale = test.scale,
                                 .host_key_ranges = block.key_ranges};
    attention.q = slice_columns(make_random_tensor(&pool, n, q_cols + 8, 2), 8, q_cols);
    attention.key_ranges = pool_tensor(&pool, INT32, n, 2);
    device_write(device, attention.key_ranges, block.key_ranges);
    Tensor dout = make_random_tensor(&pool, n, q_cols, test.dout_stddev), result[RESULT_COUNT];
    Tensor rounded = pool_tensor(&pool, BF16, n, q_cols);
    Tensor softmax_delta = pool_tensor(&pool, FP32, n, heads);
    for (int i = 0; i < RESULT_COUNT; i++) {
        result[i] = i >= DK ? pool_tensor(&pool, FP32, m, cols)
                            : pool_tensor(&pool, FP32, n, i == LSE ? heads : q_cols);
        fill_tensor(device, result[i], i >= DQ ? 0 : NAN);
    }

    AttentionOutput first = {.lse = result[LSE], .partial = result[OUT], .is_first = true};
    AttentionOutput last = {.lse = result[LSE], .partial = result[OUT], .out = rounded};
    attention_forward(device, first, attention);
    attention_forward(device, last, attention);
    copy_tensor(device, result[OUT], rounded);
    compute_rowwise_dot(device, softmax_delta, dout, rounded);
    AttentionGradients gradients = {result[DQ], result[DK],  result[DV],
                                    dout,       result[LSE], softmax_delta};
    for (int repetition = 0; repetition < 2; repetition++)
        attention_backward(device, gradients, attention);

    Results results;
    for (int i = 0; i < RESULT_COUNT; i++) {
        results.counts[i] = get_element_count(result[i]);
        device_read(device, results.values[i] = NEW(float, results.counts[i]), result[i]);
    }
    pool_release(&pool);
    return results;
}

/* NaN if any element is. Both may have -infinity at the same indices. */
static double compute_relative_error(const float *actual, const float *expected, int64_t count) {
    double error = 0, size = 0;
    for (int64_t i = 0; i < count; i++) {
        error += actual[i] == expected[i] ? 0 : pow((double)actual[i] - expected[i], 2);
        size += isinf(expected[i]) ? 0 : pow(expected[i], 2);
    }
    return sqrt(error / size);
}

static Device *open_device(DeviceKind kind, AttentionShape shape) {
    Device *device =
        device_open((DeviceRequest){.kind = kind, .thread_count = 1, .local_rank_count = 1});
    gpu_reserve_attention(device, shape);
    if (kind == DEVICE_CUDA && !gpu_choose_attention(device, shape, CUDNN_IF_CORRECT)) {
        const char *choice = gpu_get_attention_choice(device);
        printf("attention: %s\n", choice);
        exit(strstr(choice, "disagrees") || strstr(choice, "failed") ? 1 : EXIT_SKIPPED);
    }
    device->workspace = device_allocate(device, device->workspace_bytes);
    REQUIRE(device->workspace);
    return device;
}

static void close_device(Device *device) {
    device_release(device, device->workspace);
    device_close(device);
}

static bool run_case(TestCase test, uint64_t seed) {
    static const char *const names[RESULT_COUNT] = {"out", "lse", "dq", "dk", "dv"};
    Device *gpu = open_device(DEVICE_CUDA, test.shape), *cpu = open_device(DEVICE_CPU, test.shape);
    RandomBlock block = make_random_block(seed, test.queries, test.longest);
    Results actual = run_attention(gpu, test, block), expected = run_attention(cpu, test, block);
    bool passed = true;
    printf("%s:", test.name);
    for (int i = 0; i < RESULT_COUNT; i++) {
        double error =
            compute_relative_error(actual.values[i], expected.values[i], actual.counts[i]);
        printf(" %s %.1e", names[i], error);
        passed &= error <= MAX_RELATIVE_ERROR;
        free(actual.values[i]);
        free(expected.values[i]);
    }
    printf("%s\n", passed ? "" : " FAILED");
    free(block.key_ranges);
    close_device(cpu);
    close_device(gpu);
    return passed;
}

int main(int count, char **arguments) {
    bool is_large = count == 2 && strcmp(arguments[1], "--large") == 0, passed = true;
    if (count > 1 && !is_large)
        raise_input_error("usage: %s [--large]", arguments[0]);
    for (int i = 0; !is_large && i < COUNT_OF(CASES); i++)
        passed &= run_case(CASES[i], i);
    if (is_large)
        passed = run_case(LARGE_CASE, 0);
    return !passed;
}
