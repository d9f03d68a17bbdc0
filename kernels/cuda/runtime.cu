#include "kernels/cuda/runtime.cuh"

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/operations.cuh"

#include <nvtx3/nvToolsExt.h>

extern "C" {
#include "base/heartbeat.h"
}

static cudaEvent_t to_cuda_event(Event event) { return reinterpret_cast<cudaEvent_t>(event); }

/* Whether a call succeeded. Any error but the `expected` one is fatal. That one is cleared, or
 * the check of the next launch would find it. */
static bool check_succeeded(cudaError_t status, cudaError_t expected, const char *call) {
    if (status == expected)
        (void)cudaGetLastError();
    else
        cuda_check(status, call);
    return status == cudaSuccess;
}

static int64_t cuda_get_free_bytes(Device *device) {
    select_gpu(device);
    size_t available = 0, total = 0;
    CUDA_CHECK(cudaMemGetInfo(&available, &total));
    return max64(0, static_cast<int64_t>(available) - GPU_RESERVED_BYTES);
}

static void *cuda_allocate(Device *device, int64_t bytes) {
    select_gpu(device);
    void *memory = nullptr;
    cudaError_t status = cudaMalloc(&memory, bytes);
    return check_succeeded(status, cudaErrorMemoryAllocation, "cudaMalloc") ? memory : nullptr;
}

static void cuda_release(Device *device, void *memory) {
    select_gpu(device);
    CUDA_CHECK(cudaFree(memory));
}

static void *cuda_allocate_pinned(Device *device, int64_t bytes) {
    select_gpu(device);
    void *memory = nullptr;
    cudaError_t status = cudaMallocHost(&memory, bytes);
    return check_succeeded(status, cudaErrorMemoryAllocation, "cudaMallocHost") ? memory : nullptr;
}

static void cuda_release_pinned(Device *device, void *memory) {
    select_gpu(device);
    CUDA_CHECK(cudaFreeHost(memory));
}

static void cuda_upload(Device *device, Stream stream, void *destination, const void *source,
                        int64_t bytes) {
    select_gpu(device);
    CUDA_CHECK(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyHostToDevice,
                               to_cuda_stream(stream)));
}

static void cuda_download(Device *device, Stream stream, void *destination, const void *source,
                          int64_t bytes) {
    select_gpu(device);
    CUDA_CHECK(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToHost,
                               to_cuda_stream(stream)));
}

/* With priority, a transfer's blocks start as soon as any of a long kernel's have finished. */
static Stream create_stream(bool is_high_priority) {
    int lowest_priority = 0, highest_priority = 0;
    CUDA_CHECK(cudaDeviceGetStreamPriorityRange(&lowest_priority, &highest_priority));
    cudaStream_t stream = nullptr;
    CUDA_CHECK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                            is_high_priority ? highest_priority : lowest_priority));
    return reinterpret_cast<Stream>(stream);
}

Stream create_compute_stream() { return create_stream(false); }

static Stream cuda_stream_create(Device *device) {
    select_gpu(device);
    return create_stream(true);
}

static void cuda_stream_destroy(Device *device, Stream stream) {
    select_gpu(device);
    CUDA_CHECK(cudaStreamDestroy(to_cuda_stream(stream)));
}

static void cuda_stream_wait(Device *device, Stream stream, Event event) {
    select_gpu(device);
    CUDA_CHECK(
        cudaStreamWaitEvent(to_cuda_stream(stream), to_cuda_event(event), cudaEventWaitDefault));
}

static void cuda_stream_synchronize(Device *device, Stream stream) {
    select_gpu(device);
    CUDA_CHECK(cudaStreamSynchronize(to_cuda_stream(stream)));
}

static void cuda_stream_record_heartbeat(Device *device, Stream stream) {
    select_gpu(device);
    CUDA_CHECK(
        cudaLaunchHostFunc(to_cuda_stream(stream), [](void *) { record_heartbeat(); }, nullptr));
}

static Event cuda_event_create(Device *device, bool has_timing) {
    select_gpu(device);
    cudaEvent_t event = nullptr;
    CUDA_CHECK(
        cudaEventCreateWithFlags(&event, has_timing ? cudaEventDefault : cudaEventDisableTiming));
    return reinterpret_cast<Event>(event);
}

static void cuda_event_destroy(Device *device, Event event) {
    select_gpu(device);
    CUDA_CHECK(cudaEventDestroy(to_cuda_event(event)));
}

static void cuda_event_record(Device *device, Event event, Stream stream) {
    select_gpu(device);
    CUDA_CHECK(cudaEventRecord(to_cuda_event(event), to_cuda_stream(stream)));
}

static bool cuda_event_is_done(Device *device, Event event) {
    select_gpu(device);
    return check_succeeded(cudaEventQuery(to_cuda_event(event)), cudaErrorNotReady,
                           "cudaEventQuery");
}

static double cuda_get_elapsed_seconds(Device *device, Event event, Event later) {
    select_gpu(device);
    float milliseconds = 0;
    CUDA_CHECK(cudaEventElapsedTime(&milliseconds, to_cuda_event(event), to_cuda_event(later)));
    return milliseconds / 1e3;
}

/* These return the depth of nesting, not a status. */
static void cuda_range_begin(Device *, const char *name) { nvtxRangePushA(name); }
static void cuda_range_end(Device *) { nvtxRangePop(); }

static void cuda_close(Device *device) {
    cuda_attention_close(device);
    matmul_cache_close(get_gpu(device)->matmuls);
    cuda_stream_destroy(device, device->compute);
    free(device->state);
}

const Runtime CUDA_RUNTIME = {
    .close = cuda_close,
    .get_free_bytes = cuda_get_free_bytes,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .allocate_pinned = cuda_allocate_pinned,
    .release_pinned = cuda_release_pinned,
    .upload = cuda_upload,
    .download = cuda_download,
    .stream_create = cuda_stream_create,
    .stream_destroy = cuda_stream_destroy,
    .stream_wait = cuda_stream_wait,
    .stream_synchronize = cuda_stream_synchronize,
    .stream_record_heartbeat = cuda_stream_record_heartbeat,
    .event_create = cuda_event_create,
    .event_destroy = cuda_event_destroy,
    .event_record = cuda_event_record,
    .event_is_done = cuda_event_is_done,
    .get_elapsed_seconds = cuda_get_elapsed_seconds,
    .range_begin = cuda_range_begin,
    .range_end = cuda_range_end,
};
