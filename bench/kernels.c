/* Times bf16 attention and GEMMs on a GPU, on the cases of gpu_cases.h, for scripts/gpu-check.
 *
 *   build/time_kernels [--rehearse] [--list]
 *
 * It prints a line for each measurement, with tabs between the case, the pass, the implementation
 * and the TFLOP/s. The implementation "longship" is a run's default on this GPU.
 * --list prints the cases for pytorch_gpu.py instead, and needs no GPU.
 *
 * An attended pair costs 4 x head_dim FLOP a head forward and 10 x head_dim backward; masked pairs
 * are not counted. Inputs are normal random values, since their bits affect the power draw. */
#include "kernels/kernels.h"
#include "base/clock.h"
#include "base/heap.h"
#include "bench/gpu_cases.h"
#include "kernels/experts.h"
#include "kernels/gpu.h"
#include "tests/kernels/tensor_pool.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    Device *device;
    TensorPool pool;   /* the tensors of one case, and its workspace */
    bool is_rehearsal; /* small sizes, one call, and no speeds */
    const char *case_name, *implementation;
} Benchmark;

static void begin_case(Benchmark *benchmark, const char *name) {
    Device *device = benchmark->device;
    benchmark->case_name = name;
    device->workspace = pool_tensor(&benchmark->pool, BF16, device->workspace_bytes / 2, 1).data;
}

static void enable_hopper_kernel(Device *device, HopperKernel kernel) {
    const char *failure_reason =
        device->is_hopper ? gpu_enable_hopper_kernel(device, kernel) : nullptr;
    if (failure_reason)
        raise_runtime_error("the Hopper kernels failed their start-up check: %s", failure_reason);
}

typedef void Launcher(Device *device, const void *arguments);

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double measure_call_seconds(Device *device, double flop, Launcher *launch,
                                   const void *arguments) {
    const int call_count = (int)ceil(ROUND_FLOP / flop);
    double seconds[WARMUP_ROUND_COUNT + TIMED_ROUND_COUNT];
    sleep_seconds(PAUSE_MILLISECONDS / 1e3);
    for (int round = 0; round < COUNT_OF(seconds); round++) {
        const double start = get_monotonic_seconds();
        for (int call = 0; call < call_count; call++)
            launch(device, arguments);
        stream_synchronize(device, device->compute);
        seconds[round] = (get_monotonic_seconds() - start) / call_count;
    }
    qsort(seconds + WARMUP_ROUND_COUNT, TIMED_ROUND_COUNT, sizeof *seconds, compare_doubles);
    return seconds[WARMUP_ROUND_COUNT + TIMED_ROUND_COUNT / 2];
}

static void time_pass(const Benchmark *benchmark, const char *pass, double flop, Launcher *launch,
                      const void *arguments) {
    Device *device = benchmark->device;
    launch(device, arguments);
    stream_synchronize(device, device->compute);
    char rate[32] = "ran";
    if (!benchmark->is_rehearsal)
        snprintf(rate, sizeof rate, "%.0f",
                 flop / measure_call_seconds(device, flop, launch, arguments) / 1e12);
    printf("%s\t%s\t%s\t%s\n", benchmark->case_name, pass, benchmark->implementation, rate);
    fflush(stdout);
}

typedef struct {
    AttentionParams attention;
    AttentionOutput output;
    AttentionGradients gradients;
    Tensor rounded_dq, rounded_dk, rounded_dv;
} AttentionLayer;

static void launch_attention_forward(Device *device, const void *arguments) {
    const AttentionLayer *layer = arguments;
    attention_forward(device, layer->output, layer->attention);
}

/* From dout to bf16 gradients, as PyTorch's backward pass is. */
static void launch_attention_backward(Device *device, const void *arguments) {
    const AttentionLayer *layer = arguments;
    const AttentionGradients gradients = layer->gradients;
    fill_tensor(device, gradients.dq, 0);
    fill_tensor(device, gradients.dk, 0);
    fill_tensor(device, gradients.dv, 0);
    compute_rowwise_dot(device, gradients.softmax_delta, gradients.dout, layer->output.out);
    attention_backward(device, gradients, layer->attention);
    copy_tensor(device, layer->rounded_dq, gradients.dq);
    copy_tensor(device, layer->rounded_dk, gradients.dk);
    copy_tensor(device, layer->rounded_dv, gradients.dv);
}

/* Returns the number of attended pairs. */
static double write_key_ranges(int32_t *key_ranges, const AttentionCase *attention_case) {
    const int64_t window = attention_case->window;
    double pair_count = 0;
    for (int64_t document = 0, query = 0; document < MAX_DOCUMENT_COUNT; document++)
        for (int64_t start = query; query < start + attention_case->lengths[document]; query++) {
            const int64_t first_key = window > 0 ? max64(start, query + 1 - window) : start;
            key_ranges[2 * query] = cast_to_int(first_key);
            key_ranges[2 * query + 1] = cast_to_int(query + 1);
            pair_count += (double)(query + 1 - first_key);
        }
    return pair_count;
}

static Tensor upload_integers(TensorPool *pool, const int32_t *values, int64_t rows, int64_t cols) {
    Tensor tensor = pool_tensor(pool, INT32, rows, cols);
    device_write(pool->device, tensor, values);
    return tensor;
}

static AttentionParams make_attention(TensorPool *pool, AttentionShape shape,
                                      const int32_t *key_ranges) {
    AttentionParams attention = {.head_dim = shape.head_dim,
                                 .scale = 1 / sqrtf((float)shape.head_dim)};
    attention.q = pool_random(pool, BF16, shape.tokens, shape.heads * shape.head_dim);
    attention.k = pool_random(pool, BF16, shape.tokens, shape.kv_heads * shape.head_dim);
    attention.v = pool_random(pool, BF16, shape.tokens, shape.kv_heads * shape.head_dim);
    attention.key_ranges = upload_integers(pool, key_ranges, shape.tokens, 2);
    const int64_t capacity = get_tile_capacity(shape.tokens);
    int32_t *tiles = NEW(int32_t, capacity * TILE_WORD_COUNT);
    attention.tile_counts = plan_attention_tiles(
        make_tensor_view(tiles, INT32, capacity, TILE_WORD_COUNT), key_ranges, shape.tokens);
    attention.tiles = upload_integers(pool, tiles, capacity, TILE_WORD_COUNT);
    free(tiles);
    return attention;
}

static AttentionLayer make_attention_layer(TensorPool *pool, AttentionParams attention) {
    const int64_t tokens = attention.q.rows, q_cols = attention.q.cols, kv_cols = attention.k.cols;
    const int64_t heads = q_cols / attention.head_dim;
    AttentionLayer layer = {.attention = attention, .output.is_first = true};
    layer.output.out = pool_tensor(pool, BF16, tokens, q_cols);
    layer.output.lse = layer.gradients.lse = pool_tensor(pool, FP32, tokens, heads);
    layer.gradients.softmax_delta = pool_tensor(pool, FP32, tokens, heads);
    layer.gradients.dout = pool_random(pool, BF16, tokens, q_cols);
    layer.gradients.dq = pool_tensor(pool, FP32, tokens, q_cols);
    layer.gradients.dk = pool_tensor(pool, FP32, tokens, kv_cols);
    layer.gradients.dv = pool_tensor(pool, FP32, tokens, kv_cols);
    layer.rounded_dq = pool_tensor(pool, BF16, tokens, q_cols);
    layer.rounded_dk = pool_tensor(pool, BF16, tokens, kv_cols);
    layer.rounded_dv = pool_tensor(pool, BF16, tokens, kv_cols);
    return layer;
}

static void time_attention_passes(Benchmark *benchmark, const char *implementation,
                                  const AttentionLayer *layer, double pair_count) {
    const double unit_flop = pair_count * (double)layer->attention.q.cols;
    benchmark->implementation = implementation;
    time_pass(benchmark, "forward", 4 * unit_flop, launch_attention_forward, layer);
    time_pass(benchmark, "backward", 10 * unit_flop, launch_attention_backward, layer);
}

static void time_attention(Benchmark *benchmark, const AttentionCase *attention_case) {
    Device *device = benchmark->device;
    TensorPool *pool = &benchmark->pool;
    const AttentionShape shape = {count_tokens(attention_case), attention_case->heads,
                                  attention_case->kv_heads, attention_case->head_dim, BF16};
    /* Without the Hopper kernels, run.deterministic: false selects other kernels. */
    const bool times_nondeterministic = attention_case->is_primary && !device->is_hopper;
    device->deterministic = !times_nondeterministic;
    gpu_reserve_attention(device, shape);
    gpu_reserve_hopper_attention(device, shape);
    const bool has_cudnn =
        times_nondeterministic && gpu_choose_attention(device, shape, CUDNN_IF_CORRECT);
    begin_case(benchmark, attention_case->name);
    int32_t *key_ranges = NEW(int32_t, 2 * shape.tokens);
    const double pair_count = write_key_ranges(key_ranges, attention_case);
    AttentionLayer layer = make_attention_layer(pool, make_attention(pool, shape, key_ranges));

    device->deterministic = true;
    time_attention_passes(benchmark, "longship", &layer, pair_count);
    layer.attention.tiles = (Tensor){};
    if (attention_case->is_primary) {
        device->deterministic = !times_nondeterministic;
        time_attention_passes(benchmark, times_nondeterministic ? "atomics" : "portable", &layer,
                              pair_count);
    }
    if (has_cudnn) {
        layer.attention.host_key_ranges = key_ranges;
        layer.output.partial = pool_tensor(pool, FP32, shape.tokens, layer.attention.q.cols);
        time_attention_passes(benchmark, "via-cuDNN", &layer, pair_count);
    }
    device->deterministic = true;
    free(key_ranges);
    pool_release(pool);
}

/* Without `offsets` it is a dense layer. */
typedef struct {
    Tensor x, weight, dy, offsets;
    Tensor result; /* of the pass that is being timed */
} LinearLayer;

static void launch_linear_forward(Device *device, const void *arguments) {
    const LinearLayer *layer = arguments;
    if (layer->offsets.data)
        grouped_gemm_forward(device, layer->result, layer->x, layer->weight, layer->offsets);
    else
        gemm_forward(device, layer->result, layer->x, layer->weight);
}

static void launch_input_gradient(Device *device, const void *arguments) {
    const LinearLayer *layer = arguments;
    if (layer->offsets.data)
        grouped_gemm_backward_input(device, layer->result, layer->dy, layer->weight,
                                    layer->offsets);
    else
        gemm_backward_input(device, layer->result, layer->dy, layer->weight);
}

static void launch_weight_gradient(Device *device, const void *arguments) {
    const LinearLayer *layer = arguments;
    if (layer->offsets.data)
        grouped_gemm_backward_weight(device, layer->result, layer->dy, layer->x, layer->offsets);
    else
        gemm_backward_weight(device, layer->result, layer->dy, layer->x);
}

static void time_linear_pass(Benchmark *benchmark, const char *pass, Launcher *launch,
                             LinearLayer layer, DType result_type, Tensor result_shape) {
    layer.result = pool_tensor(&benchmark->pool, result_type, result_shape.rows, result_shape.cols);
    fill_tensor(benchmark->device, layer.result, 0);
    const double flop = 2 * (double)get_element_count(layer.x) * (double)layer.dy.cols;
    time_pass(benchmark, pass, flop, launch, &layer);
}

static void time_linear_passes(Benchmark *benchmark, LinearLayer layer) {
    time_linear_pass(benchmark, "forward", launch_linear_forward, layer, BF16, layer.dy);
    time_linear_pass(benchmark, "dx", launch_input_gradient, layer, BF16, layer.x);
    time_linear_pass(benchmark, "dweight += fp32", launch_weight_gradient, layer, FP32,
                     layer.weight);
}

static LinearLayer make_linear_layer(TensorPool *pool, int64_t row_count, int64_t input_dim,
                                     int64_t output_dim, int64_t group_count) {
    LinearLayer layer = {.x = pool_random(pool, BF16, row_count, input_dim)};
    layer.weight = pool_random(pool, BF16, group_count * output_dim, input_dim);
    layer.dy = pool_random(pool, BF16, row_count, output_dim);
    return layer;
}

static void time_grouped_gemms(Benchmark *benchmark, const GpuCases *cases,
                               const char *implementation) {
    TensorPool *pool = &benchmark->pool;
    benchmark->implementation = implementation;
    for (int i = 0; i < cases->grouped_count; i++) {
        const GroupedCase *grouped = &cases->grouped[i];
        const int64_t group_count = grouped->group_count;
        begin_case(benchmark, grouped->name);
        LinearLayer layer = make_linear_layer(pool, grouped->offsets[group_count],
                                              grouped->input_dim, grouped->output_dim, group_count);
        layer.offsets = upload_integers(pool, grouped->offsets, group_count + 1, 1);
        time_linear_passes(benchmark, layer);
        /* The model writes the results that are summed into the residual stream in fp32. */
        if (grouped->is_down_projection)
            time_linear_pass(benchmark, "forward, fp32", launch_linear_forward, layer, FP32,
                             layer.dy);
        else
            time_linear_pass(benchmark, "dx, fp32", launch_input_gradient, layer, FP32, layer.x);
        pool_release(pool);
    }
}

static void time_dense_gemms(Benchmark *benchmark, const GpuCases *cases) {
    const int64_t dim = cases->dense_dim;
    begin_case(benchmark, cases->dense_name);
    time_linear_passes(benchmark, make_linear_layer(&benchmark->pool, dim, dim, dim, 1));
    pool_release(&benchmark->pool);
}

int main(int argc, char **argv) {
    Benchmark benchmark = {};
    bool lists_cases = false;
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], "--rehearse") == 0)
            benchmark.is_rehearsal = true;
        else if (strcmp(argv[i], "--list") == 0)
            lists_cases = true;
        else
            raise_input_error("usage: %s [--rehearse] [--list]", argv[0]);
    const GpuCases cases = make_gpu_cases(benchmark.is_rehearsal);
    if (lists_cases) {
        print_gpu_cases(&cases);
        return 0;
    }

    Device *device = benchmark.device = benchmark.pool.device = device_open((DeviceRequest){
        .kind = DEVICE_CUDA, .thread_count = 1, .local_rank_count = 1, .deterministic = true});
    enable_hopper_kernel(device, HOPPER_ATTENTION_64);
    enable_hopper_kernel(device, HOPPER_ATTENTION_128);
    for (int i = 0; i < cases.attention_count; i++)
        time_attention(&benchmark, &cases.attention[i]);
    /* An enabled kernel stays enabled, so the portable one comes first. */
    if (device->is_hopper)
        time_grouped_gemms(&benchmark, &cases, "portable");
    enable_hopper_kernel(device, HOPPER_GROUPED_GEMM);
    time_grouped_gemms(&benchmark, &cases, "longship");
    time_dense_gemms(&benchmark, &cases);
    device_close(device);
    return 0;
}
