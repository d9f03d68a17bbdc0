/* What the files of the CUDA backend share: the C interfaces, the checking of CUDA calls, and what
 * is known about the GPU. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

extern "C" {
#include "base/heap.h"
#include "base/strings.h"
#include "kernels/backend.h"
#include "kernels/cudnn/plans.h"
#include "kernels/gpu.h"
}

using bf16 = __nv_bfloat16;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;

__device__ inline int get_lane_index() { return static_cast<int>(threadIdx.x % WARP); }
__device__ inline int get_warp_index() { return static_cast<int>(threadIdx.x / WARP); }

#define CUDA_CHECK(call) cuda_check(call, #call)

inline void cuda_check(cudaError_t status, const char *call) {
    if (status != cudaSuccess)
        raise_runtime_error("%s failed: %s%s", call, cudaGetErrorString(status),
                            status == cudaErrorLaunchFailure
                                ? "; a wait that times out in a Hopper kernel is one cause, which "
                                  "run.hopper_kernels: false avoids"
                                : "");
}

/* The backend's state, at device->state. */
struct Gpu {
    int ordinal;
    int capability; /* 80 for 8.0 */
    int multiprocessor_count;
    int64_t shared_bytes; /* the maximum shared memory that a block can opt in to */
    struct MatmulCache *matmuls;
    Cudnn *cudnn; /* null unless it is being autotuned, or was selected */
    AttentionShape attention_shape;
    char *attention_choice; /* null until autotuning has finished */
    bool is_hopper_kernel_enabled[HOPPER_KERNEL_COUNT];
    int *timeout_flag;     /* in device memory; null except while the Hopper kernels are checked */
    int tensor_map_status; /* of the driver's encoder, if it failed during that check */
    bool has_warned_simt_attention, has_warned_simt_grouped_gemm;
};

inline Gpu *get_gpu(const Device *device) { return static_cast<Gpu *>(device->state); }

/* CUDA keeps a current GPU for each host thread, and a call may come from any thread. */
inline void select_gpu(const Device *device) {
    CUDA_CHECK(cudaSetDevice(get_gpu(device)->ordinal));
}

inline cudaStream_t to_cuda_stream(Stream stream) { return reinterpret_cast<cudaStream_t>(stream); }
