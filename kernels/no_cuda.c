/* The CUDA backend's entry points in a program that is linked without it. */
#include "base/strings.h"
#include "kernels/backend.h"
#include "kernels/gpu.h"

#include <stdio.h>

bool cuda_open(Device *device, DeviceRequest) {
    snprintf(device->description, sizeof device->description, "this build has no CUDA backend");
    return false;
}

char *describe_cuda_backend(void) { return duplicate_string("cuda: not built"); }

bool gpu_choose_attention(Device *, AttentionShape, CudnnPolicy) { return false; }

char *gpu_enable_hopper_kernel(Device *, HopperKernel) {
    return duplicate_string("this build has no CUDA backend");
}

const char *gpu_get_attention_choice(const Device *) { return nullptr; }
