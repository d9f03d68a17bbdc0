/* The CUDA backend's entry for each row of the kernel table in kernels/kernels.h. The arguments are
 * checked and not empty, and the work is queued on the compute stream. */
#pragma once

#include "kernels/cuda/cuda.cuh"

#define DECLARE_CUDA_KERNEL(name, parameters, bytes) void cuda_##name KERNEL_PARAMETERS parameters;
FOR_EACH_KERNEL(DECLARE_CUDA_KERNEL)

/* cuda_sum_rows for a few hundred rows of fp32, which may lie in the workspace. */
void add_partial_sums(Device *device, Tensor total, Tensor parts);

/* matmul.cu */
MatmulCache *matmul_cache_open();
void matmul_cache_close(MatmulCache *cache);
char *get_matmul_library_version(); /* its name and version; the caller frees it */
