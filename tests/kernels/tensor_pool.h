/* Device tensors that are allocated one by one and released together, for tests and benchmarks. */
#pragma once

#include "kernels/device.h"

constexpr int POOL_TENSORS = 24;

/* Start one as {.device = device}. */
typedef struct {
    Device *device;
    void *memory[POOL_TENSORS];
    int count;
} TensorPool;

/* Contiguous and uninitialised. */
Tensor pool_tensor(TensorPool *pool, DType type, int64_t rows, int64_t cols);

/* Contiguous fp32 or bf16, with standard normal values, which repeat after about 500,000
 * elements. */
Tensor pool_random(TensorPool *pool, DType type, int64_t rows, int64_t cols);

/* Releases every tensor. The pool can then be used again. */
void pool_release(TensorPool *pool);
