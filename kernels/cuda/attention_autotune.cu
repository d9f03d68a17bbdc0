/* Autotuning: selects cuDNN's attention or the portable kernel, by running both on this GPU. */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/attention_comparison.cuh"

namespace {

constexpr int TIMED_ROUND_COUNT = 3;

/* Covers every batch shape, odd lengths, unused batch entries, and queries for the portable kernel.
 * It has under 2 x `rows` queries, and as many keys. */
Intervals make_mixed_documents(int64_t rows) {
    Intervals key_ranges;
    int64_t base_length = rows / 4;
    for (bool is_causal : {true, false}) {
        add_document(&key_ranges, base_length + 3, base_length + base_length / 2 + 5, is_causal);
        add_document(&key_ranges, base_length - 1, base_length - 1, is_causal);
        add_document(&key_ranges, 1, 2, false);
        add_document(&key_ranges, 2, 0, false);
        add_document(&key_ranges, base_length / 2 - 3, base_length - 2, is_causal);
    }
    return key_ranges;
}

float measure_min_milliseconds(const AttentionComparison &comparison,
                               AttentionComparison::Side side) {
    cudaStream_t stream = to_cuda_stream(comparison.device->compute);
    cudaEvent_t start = nullptr, end = nullptr;
    CUDA_CHECK(cudaEventCreateWithFlags(&start, cudaEventDefault));
    CUDA_CHECK(cudaEventCreateWithFlags(&end, cudaEventDefault));
    float min_milliseconds = INFINITY, milliseconds = 0;
    for (int round = 0; round < TIMED_ROUND_COUNT; round++) {
        CUDA_CHECK(cudaEventRecord(start, stream));
        comparison.run(side);
        CUDA_CHECK(cudaEventRecord(end, stream));
        CUDA_CHECK(cudaEventSynchronize(end));
        CUDA_CHECK(cudaEventElapsedTime(&milliseconds, start, end));
        min_milliseconds = fminf(min_milliseconds, milliseconds);
    }
    CUDA_CHECK(cudaEventDestroy(start));
    CUDA_CHECK(cudaEventDestroy(end));
    return min_milliseconds;
}

struct AutotuneResult {
    bool uses_cudnn;
    char *reason;
};

/* The error in cuDNN's latest results, or null. */
char *find_error(const AttentionComparison &comparison) {
    if (const char *error = cudnn_get_error(get_gpu(comparison.device)->cudnn))
        return duplicate_string(error);
    const char *mismatch = comparison.find_mismatch();
    return mismatch ? format_string("cuDNN's %s disagrees with it", mismatch) : nullptr;
}

AutotuneResult compare_and_time(AttentionComparison *comparison, int64_t rows, CudnnPolicy rule) {
    comparison->randomize_inputs();
    Intervals key_ranges = make_mixed_documents(rows);
    comparison->set_intervals(&key_ranges);
    comparison->run(comparison->PORTABLE);
    comparison->run(comparison->CANDIDATE);
    if (char *reason = find_error(*comparison))
        return {false, reason};

    /* Long sequences consist mostly of such mask blocks, which have a plan's maximum length. */
    key_ranges.clear();
    add_document(&key_ranges, rows, rows, true);
    comparison->set_intervals(&key_ranges);
    float portable_milliseconds = measure_min_milliseconds(*comparison, comparison->PORTABLE);
    float cudnn_milliseconds = measure_min_milliseconds(*comparison, comparison->CANDIDATE);
    if (char *reason = find_error(*comparison))
        return {false, reason};
    bool uses_cudnn = cudnn_milliseconds < portable_milliseconds || rule == CUDNN_IF_CORRECT;
    const char *text = uses_cudnn ? "it agrees with our own kernel and took %.2f times as long"
                                  : "cuDNN's took %.2f times as long";
    char *reason =
        format_string(text, static_cast<double>(cudnn_milliseconds / portable_milliseconds));
    append_string(&reason, " on %d tokens", cast_to_int(rows));
    return {uses_cudnn, reason};
}

/* On as many heads as one call takes. */
AutotuneResult run_autotune(Device *device, const Staging &staging, CudnnPolicy rule) {
    AttentionComparison comparison = {};
    comparison.device = device;
    AttentionShape shape = {2 * staging.rows, staging.heads, staging.kv_heads, staging.head_dim,
                            BF16};
    AutotuneResult result = {};
    int64_t missing_bytes = run_with_temporary_memory(
        device, [&](Arena *arena) { comparison.allocate_buffers(arena, shape); },
        [&] {
            /* In a run, other kernels leave arbitrary values in the workspace, so cuDNN must
             * tolerate NaN. */
            fill_tensor(device, make_tensor_view(device->workspace, BF16, 1, staging.bytes / 2),
                        NAN);
            result = compare_and_time(&comparison, staging.rows, rule);
        });
    if (missing_bytes > 0)
        result.reason = format_string("autotuning cuDNN's needs %s of free GPU memory",
                                      format_bytes(missing_bytes).text);
    return result;
}

AutotuneResult select_backend(Device *device, AttentionShape shape, CudnnPolicy rule) {
    Gpu *gpu = get_gpu(device);
    if (device->deterministic)
        return {false, duplicate_string("run.deterministic is true")};
    if (rule == CUDNN_NEVER)
        return {false, duplicate_string("run.cudnn is false")};
    if (const char *reason = get_staging_unsupported_reason(shape))
        return {false, duplicate_string(reason)};
    /* On other GPUs, its backward pass needs memory for the maximum length of every batch entry. */
    if (gpu->capability / 10 != 9 && gpu->capability / 10 != 10)
        return {false, duplicate_string("cuDNN's is only used on compute capability 9 and 10")};

    Staging staging = staging_allocate_buffers(shape, nullptr);
    REQUIRE(device->workspace_bytes >= staging.bytes);
    select_gpu(device);
    gpu->cudnn = cudnn_open({device->compute, nullptr}, &staging);
    (void)cudaGetLastError(); /* or the next launch would report cuDNN's error */
    if (const char *error = cudnn_get_error(gpu->cudnn))
        return {false, duplicate_string(error)};
    return run_autotune(device, staging, rule);
}

} // namespace

bool gpu_choose_attention(Device *device, AttentionShape shape, CudnnPolicy rule) {
    if (device->kind != DEVICE_CUDA)
        return false;
    Gpu *gpu = get_gpu(device);
    cuda_attention_close(device);
    gpu->attention_shape = shape;
    error_set_operation("the autotuning of cuDNN's attention, which run.cudnn: false avoids");
    AutotuneResult result = select_backend(device, shape, rule);
    error_set_operation("start-up");
    if (!result.uses_cudnn)
        cuda_attention_close(device);
    char *name = result.uses_cudnn ? cudnn_get_version() : duplicate_string("our own kernel");
    gpu->attention_choice = format_string("%s, because %s", name, result.reason);
    free(name);
    free(result.reason);
    return result.uses_cudnn;
}

const char *gpu_get_attention_choice(const Device *device) {
    return device->kind == DEVICE_CUDA ? get_gpu(device)->attention_choice : nullptr;
}

void cuda_attention_close(Device *device) {
    Gpu *gpu = get_gpu(device);
    stream_synchronize(device, device->compute);
    cudnn_close(gpu->cudnn);
    free(gpu->attention_choice);
    gpu->cudnn = nullptr;
    gpu->attention_choice = nullptr;
}
