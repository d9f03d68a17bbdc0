/* Chooses a rank's GPU and fills in its Device. */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/runtime.cuh"

#include <stdarg.h>
#include <stdio.h>
#include <vector>

constexpr int MIN_COMPUTE_MAJOR = 8; /* the first with bf16 tensor cores and asynchronous copies */

#define REGISTER_KERNEL(name, parameters, bytes) .name = cuda_##name,
static const Kernels CUDA_KERNELS = {FOR_EACH_KERNEL(REGISTER_KERNEL)};

PRINTF_LIKE(2, 3) static void set_description(Device *device, const char *text, ...) {
    va_list arguments;
    va_start(arguments, text);
    vsnprintf(device->description, sizeof device->description, text, arguments);
    va_end(arguments);
}

/* 13000 for CUDA 13.0, and 0 with no driver. */
static int get_driver_version() {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

static void explain_no_gpu(Device *device, cudaError_t status) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    int driver = get_driver_version();
    if (driver == 0 || status == cudaErrorStubLibrary)
        set_description(device, "no CUDA driver was found");
    else if (status == cudaErrorInsufficientDriver)
        set_description(device, "the driver is for CUDA %d.%d, and this build needs CUDA %d",
                        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    else if (status != cudaSuccess && status != cudaErrorNoDevice)
        set_description(device, "CUDA did not start (%s)", cudaGetErrorString(status));
    else if (visible)
        set_description(device, "CUDA_VISIBLE_DEVICES=\"%s\" leaves no GPU", visible);
    else
        set_description(device, "no GPU was found");
}

static cudaDeviceProp get_properties(int ordinal) {
    cudaDeviceProp properties;
    CUDA_CHECK(cudaGetDeviceProperties(&properties, ordinal));
    return properties;
}

/* The ordinals of the visible GPUs that are new enough. With none, the description says why. */
static std::vector<int> list_usable_gpus(Device *device) {
    std::vector<int> usable;
    int count = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess || count == 0) {
        explain_no_gpu(device, status);
        return usable;
    }
    for (int ordinal = 0; ordinal < count; ordinal++) {
        cudaDeviceProp gpu = get_properties(ordinal);
        if (gpu.major >= MIN_COMPUTE_MAJOR)
            usable.push_back(ordinal);
        else
            set_description(device,
                            "the %s has compute capability %d.%d, and %d.0 or later is needed",
                            gpu.name, gpu.major, gpu.minor, MIN_COMPUTE_MAJOR);
    }
    return usable;
}

static void describe_choice(Device *device, const cudaDeviceProp &gpu, int local_rank, int usable) {
    char *reason = usable == 1 ? duplicate_string("it is the only usable GPU that this rank sees")
                               : format_string("this is local rank %d and it sees %d usable GPUs",
                                               local_rank, usable);
    set_description(device, "cuda:%d, %s (compute capability %d.%d, %s), because %s",
                    get_gpu(device)->ordinal, gpu.name, gpu.major, gpu.minor,
                    format_bytes(static_cast<int64_t>(gpu.totalGlobalMem)).text, reason);
    free(reason);

    /* Ordinals are not unique: under Slurm, every rank's GPU may be its number 0. */
    static_assert(2 * sizeof gpu.uuid.bytes < sizeof device->identity);
    for (size_t i = 0; i < sizeof gpu.uuid.bytes; i++)
        snprintf(device->identity + 2 * i, 3, "%02x", static_cast<uint8_t>(gpu.uuid.bytes[i]));
}

/* CUDA shows only the GPUs that CUDA_VISIBLE_DEVICES or Slurm gave this process. A node's ranks
 * are assigned to them round-robin, so a rank that was given one GPU takes that, and ranks share
 * when there are few. */
bool cuda_open(Device *device, DeviceRequest request) {
    std::vector<int> usable = list_usable_gpus(device);
    if (usable.empty())
        return false;
    int count = static_cast<int>(usable.size()), ordinal = usable[request.local_rank % count];
    cudaError_t status = cudaSetDevice(ordinal);
    if (status != cudaSuccess) {
        set_description(device, "GPU %d cannot be used (%s)", ordinal, cudaGetErrorString(status));
        return false;
    }

    cudaDeviceProp properties = get_properties(ordinal);
    Gpu *gpu = NEW(Gpu, 1);
    gpu->ordinal = ordinal;
    gpu->capability = 10 * properties.major + properties.minor;
    gpu->multiprocessor_count = properties.multiProcessorCount;
    gpu->shared_bytes = static_cast<int64_t>(properties.sharedMemPerBlockOptin);
    gpu->matmuls = matmul_cache_open();

    int clock_khz = 0;
    CUDA_CHECK(cudaDeviceGetAttribute(&clock_khz, cudaDevAttrClockRate, ordinal));
    GpuPeak peak = get_gpu_peak(gpu->capability, gpu->multiprocessor_count, 1e3 * clock_khz);

    *device = make_planning_gpu(request.deterministic);
    device->is_hopper = gpu->capability == 90;
    device->fp32_flops = peak.fp32;
    device->bf16_flops = peak.bf16;
    device->compute = create_compute_stream();
    device->runtime = &CUDA_RUNTIME;
    device->kernels = &CUDA_KERNELS;
    device->state = gpu;
    describe_choice(device, properties, request.local_rank, count);
    return true;
}

char *describe_cuda_backend(void) {
    int driver = get_driver_version();
    char *library = get_matmul_library_version(), *cudnn = cudnn_get_version();
    char *driver_text = driver
                            ? format_string("driver for %d.%d", driver / 1000, driver % 1000 / 10)
                            : duplicate_string("no driver");
    char *line = format_string("cuda: CUDA %d.%d, %s, %s, %s", CUDART_VERSION / 1000,
                               CUDART_VERSION % 1000 / 10, library, cudnn, driver_text);
    free(cudnn);
    free(library);
    free(driver_text);
    return line;
}
