/* The properties of the CUDA backend that need no GPU, and so exist in every build. */
#pragma once

#include "kernels/device.h"

/* CUDA loads a kernel, a library's too, into device memory only at its first launch. A run that had
 * taken every byte would then fail in its first step, so this much is never counted as free. */
constexpr int GPU_RESERVED_BYTES = 256 << 20;

/* A GPU's Device with all that decides a run's memory, and nothing that could run a kernel. */
Device make_planning_gpu(bool deterministic);

/* FLOP/s without sparsity, from the data sheets. Each is 0 if it is unknown. */
typedef struct {
    double fp32, bf16;
} GpuPeak;

/* `capability` is 90 for 9.0, and `hertz` is the highest clock that the card reports. */
GpuPeak get_gpu_peak(int capability, int multiprocessors, double hertz);

/* One rank's attention: the maximum query or key count of a block, and the rank's local heads. */
typedef struct {
    int64_t tokens, heads, kv_heads, head_dim;
    DType type;
} AttentionShape;

/* Raises a GPU's workspace_bytes to what cuDNN needs, unless the device is deterministic or cuDNN
 * does not support `shape`. The result depends on neither the GPU model nor the build, so a plan is
 * valid on any machine. No effect on a CPU. */
void gpu_reserve_attention(Device *device, AttentionShape shape);

/* The kernels for compute capability 9.0, each of which is checked and enabled by itself. */
typedef enum {
    HOPPER_ATTENTION_64,
    HOPPER_ATTENTION_128,
    HOPPER_GROUPED_GEMM,
    HOPPER_KERNEL_COUNT
} HopperKernel;

/* Why Hopper's attention does not support `shape`, or null. */
const char *get_hopper_attention_unsupported_reason(AttentionShape shape);

static inline HopperKernel get_hopper_attention_kernel(int64_t head_dim) {
    return head_dim == 64 ? HOPPER_ATTENTION_64 : HOPPER_ATTENTION_128;
}

/* Makes a GPU's workspace_bytes enough for Hopper's attention, whatever the card. */
void gpu_reserve_hopper_attention(Device *device, AttentionShape shape);

/* Runs `kernel` beside the portable one on a small case, in borrowed device memory. If they agree,
 * it enables `kernel` and returns null. Otherwise it returns the defect, which the caller frees.
 * It needs device->is_hopper. Local. */
char *gpu_enable_hopper_kernel(Device *device, HopperKernel kernel);

/* When to use cuDNN's attention. Its results must always match the built-in kernel's. */
typedef enum { CUDNN_NEVER, CUDNN_IF_FASTER, CUDNN_IF_CORRECT } CudnnPolicy;

/* Compares cuDNN's attention with the built-in kernel, and returns whether it selected cuDNN.
 * Except under CUDNN_NEVER, it requires gpu_reserve_attention first, and allocates temporary device
 * memory for some seconds. Local. */
bool gpu_choose_attention(Device *device, AttentionShape shape, CudnnPolicy policy);

/* The kernel that gpu_choose_attention selected, and why. Null on a CPU. */
const char *gpu_get_attention_choice(const Device *device);
