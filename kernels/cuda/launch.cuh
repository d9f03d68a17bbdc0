/* The syntax that only nvcc understands: a kernel's launch, and its shared memory. The emulator
 * replaces this header, so kernels declare no shared memory of their own. */
#pragma once

#include "kernels/cuda/cuda.cuh"

/* Queues `kernel` on the compute stream. */
template <class... P, class... A>
void launch(Device *device, void (*kernel)(P...), dim3 grid, dim3 block, size_t shared_bytes,
            A... arguments) {
    constexpr size_t DEFAULT_MAX_SHARED_BYTES = 48 << 10;
    select_gpu(device);
    if (shared_bytes > DEFAULT_MAX_SHARED_BYTES)
        CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        cast_to_int(static_cast<int64_t>(shared_bytes))));
    kernel<<<grid, block, shared_bytes, to_cuda_stream(device->compute)>>>(arguments...);
    cuda_check(cudaGetLastError(), "a kernel's launch");
}

/* The block's `shared_bytes`, uninitialised and 1,024-byte aligned. */
__device__ inline char *get_shared_memory() {
    extern __shared__ __align__(1024) char dynamic_shared_memory[];
    return dynamic_shared_memory;
}
