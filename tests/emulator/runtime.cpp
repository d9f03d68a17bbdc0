/* The CUDA runtime except streams and events: devices, memory, copies and launches. */
#include "tests/emulator/runtime.h"

#include "tests/emulator/memory.h"
#include "tests/emulator/report.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/sm90/tensor_map.h"

#include <cstdio>
#include <cstring>
#include <map>
#include <sys/mman.h>
#include <unistd.h>
#include <utility>

using namespace emulator;

namespace {

constexpr size_t DEFAULT_MAX_SHARED_BYTES = 48 << 10;

thread_local int current_ordinal;
thread_local cudaError_t last_error;
int context_ordinal = -1;
auto &shared_byte_limits = *new std::map<const void *, size_t>;

/* A failed call also sets the last error, which a later launch's check would find. */
cudaError_t set_last_error(cudaError_t status) { return last_error = status; }

cudaError_t check_ordinal(int ordinal) {
    const std::vector<int> &gpus = get_settings().visible_gpus;
    if (gpus.empty())
        return set_last_error(cudaErrorNoDevice);
    return ordinal >= 0 && std::cmp_less(ordinal, gpus.size())
               ? cudaSuccess
               : set_last_error(cudaErrorInvalidDevice);
}

cudaError_t allocate_memory(Space space, void **memory, size_t bytes) {
    Lock lock = enter_context();
    *memory = bytes ? allocate(space, bytes) : nullptr;
    return *memory || !bytes ? cudaSuccess : set_last_error(cudaErrorMemoryAllocation);
}

cudaError_t release_memory(Space space, void *memory) {
    Lock lock = enter_context();
    if (!memory)
        return cudaSuccess;
    synchronize_all_streams(lock);
    return release(space, memory) ? cudaSuccess : set_last_error(cudaErrorInvalidValue);
}

const char *get_launch_error(const Launch &launch) {
    dim3 grid = launch.grid, block = launch.block;
    if (!grid.x || !grid.y || !grid.z || !block.x || !block.y || !block.z)
        return "a launch with no threads";
    if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535)
        return "a grid exceeds the device limits";
    if (block.z > 64 || uint64_t{block.x} * block.y > MAX_THREADS / block.z)
        return "a block exceeds the device limits";
    auto limit = shared_byte_limits.find(launch.kernel);
    if (launch.shared_bytes >
        (limit == shared_byte_limits.end() ? DEFAULT_MAX_SHARED_BYTES : limit->second))
        return "more shared memory than the kernel has opted in to";
    return nullptr;
}

} // namespace

namespace emulator {

Lock enter_context() {
    Lock lock = lock_emulator();
    if (get_settings().visible_gpus.empty())
        report_fatal_error("a call that needs a GPU, where there is none");
    if (context_ordinal >= 0 && context_ordinal != current_ordinal)
        report_fatal_error(
            "the process uses GPU %d and now GPU %d too; each thread must call cudaSetDevice",
            context_ordinal, current_ordinal);
    context_ordinal = current_ordinal;
    return lock;
}

int get_context_gpu() { return get_settings().visible_gpus[context_ordinal]; }

void reject_host_pointer(const void *kernel, const void *word) {
    constexpr uintptr_t MIN_POINTER_ADDRESS = uintptr_t{1}
                                              << 40; /* below it, a word may be a count */
    uintptr_t address = reinterpret_cast<uintptr_t>(word);
    Lock lock = lock_emulator();
    if (address < MIN_POINTER_ADDRESS ||
        get_memory_space(word, 0, "a kernel's pointer") != Space::PAGEABLE)
        return;
    const char *page = static_cast<const char *>(word) - address % getpagesize();
    if (msync(const_cast<char *>(page), 1, MS_ASYNC) == 0) /* which fails unless it is mapped */
        report_fatal_error("%s is given a pointer to pageable host memory",
                           get_function_name(kernel).c_str());
}

void queue_launch(const Launch &launch, cudaStream_t stream) {
    Lock lock = enter_context();
    if (const char *reason = get_launch_error(launch))
        set_last_error(reject_call(cudaErrorInvalidValue, reason));
    else
        enqueue(stream, [launch] {
            run_grid(launch);
            return true;
        });
}

} // namespace emulator

/* What -fsanitize=alignment calls, where the sanitizers' own library is not linked. */
extern "C" [[gnu::weak]] void __ubsan_handle_type_mismatch_v1(void *details, void *address) {
    const SourceLocation *location =
        static_cast<const SourceLocation *>(details); /* they start with a file and a line */
    report_fatal_error("a misaligned access to %p at %s:%d", address, location->file,
                       location->line);
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char *cudaGetErrorString(cudaError_t status) {
    switch (status) {
    case cudaSuccess:
        return "no error";
    case cudaErrorInvalidValue:
        return "invalid argument";
    case cudaErrorMemoryAllocation:
        return "out of memory";
    case cudaErrorNoDevice:
        return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
        return "invalid device ordinal";
    case cudaErrorNotReady:
        return "device not ready";
    default:
        return "unrecognized error code";
    }
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

/* A failure leaves the count unwritten. */
cudaError_t cudaGetDeviceCount(int *count) {
    if (cudaError_t status = check_ordinal(0))
        return status;
    *count = static_cast<int>(get_settings().visible_gpus.size());
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
    if (cudaError_t status = check_ordinal(ordinal))
        return status;
    current_ordinal = ordinal;
    enter_context();
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int ordinal) {
    if (cudaError_t status = check_ordinal(ordinal))
        return status;
    const GpuModel &gpu_model = get_settings().gpu_model;
    int gpu = get_settings().visible_gpus[ordinal];
    *properties = {};
    snprintf(properties->name, sizeof properties->name, "%s", gpu_model.name);
    memset(&properties->uuid, 0xe0, sizeof properties->uuid);
    properties->uuid.bytes[sizeof properties->uuid - 1] = static_cast<char>(gpu);
    properties->major = gpu_model.major;
    properties->minor = gpu_model.minor;
    properties->totalGlobalMem = get_settings().memory_bytes;
    properties->multiProcessorCount = gpu_model.multiprocessor_count;
    properties->sharedMemPerBlockOptin = gpu_model.shared_bytes;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
    if (attribute != cudaDevAttrClockRate)
        report_fatal_error("device attribute %d is not modelled", attribute);
    *value = get_settings().gpu_model.clock_khz;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least_priority, int *greatest_priority) {
    Lock lock = enter_context();
    if (least_priority)
        *least_priority = 0;
    if (greatest_priority)
        *greatest_priority = -5;
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *kernel, cudaFuncAttribute attribute, int value) {
    Lock lock = enter_context();
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
        report_fatal_error("function attribute %d is not modelled", attribute);
    if (value < 0 || value > get_settings().gpu_model.shared_bytes)
        return set_last_error(
            reject_call(cudaErrorInvalidValue, "shared memory size exceeds the device limits"));
    shared_byte_limits[kernel] = value;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    Lock lock = enter_context();
    *free = get_free_device_bytes();
    *total = get_settings().memory_bytes;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    return allocate_memory(Space::DEVICE, memory, bytes);
}

cudaError_t cudaMallocHost(void **memory, size_t bytes) {
    return allocate_memory(Space::PINNED, memory, bytes);
}

cudaError_t cudaFree(void *memory) { return release_memory(Space::DEVICE, memory); }
cudaError_t cudaFreeHost(void *memory) { return release_memory(Space::PINNED, memory); }

/* Host memory is read or written when the stream reaches the copy. With pageable memory the call
 * "might be synchronous", so it is synchronous only under EMULATOR_REVERSE. */
cudaError_t cudaMemcpyAsync(void *destination, const void *source_pointer, size_t bytes,
                            cudaMemcpyKind kind, cudaStream_t stream) {
    Lock lock = enter_context();
    Space destination_space = get_memory_space(destination, bytes, "the target of a copy");
    Space source_space = get_memory_space(source_pointer, bytes, "the source of a copy");
    cudaMemcpyKind directions[2][2] = {{cudaMemcpyHostToHost, cudaMemcpyHostToDevice},
                                       {cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice}};
    if (kind != cudaMemcpyDefault &&
        kind != directions[source_space == Space::DEVICE][destination_space == Space::DEVICE])
        report_fatal_error("a copy's direction does not match its pointers");
    if (ranges_overlap(destination, bytes, source_pointer, bytes))
        report_fatal_error("a copy's source and target overlap");
    enqueue(stream, [=] {
        memcpy(destination, source_pointer, bytes);
        return true;
    });
    if (get_settings().reverse &&
        (source_space == Space::PAGEABLE || destination_space == Space::PAGEABLE))
        synchronize_stream(lock, stream);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
    Lock lock = enter_context();
    if (bytes == 0)
        return cudaSuccess;
    require_device_memory(memory, bytes, "the target of cudaMemsetAsync");
    enqueue(stream, [=] {
        memset(memory, value, bytes);
        return true;
    });
    return cudaSuccess;
}

/* A symbol that is newer than `version` is not an error: the function is then null. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult *status) {
    constexpr unsigned TENSOR_MAP_VERSION = 12000;
    if (strcmp(symbol, "cuTensorMapEncodeTiled") != 0)
        report_fatal_error("the driver function %s is not modelled", symbol);
    if (version > CUDART_VERSION || flags > cudaEnablePerThreadDefaultStream)
        return set_last_error(
            reject_call(cudaErrorInvalidValue, "a version newer than the driver, or bad flags"));
    bool is_available = version >= TENSOR_MAP_VERSION;
    *function = is_available ? reinterpret_cast<void *>(encode_tensor_map) : nullptr;
    if (status)
        *status =
            is_available ? cudaDriverEntryPointSuccess : cudaDriverEntryPointVersionNotSufficent;
    return cudaSuccess;
}
