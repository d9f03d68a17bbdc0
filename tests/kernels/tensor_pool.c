#include "tests/kernels/tensor_pool.h"

#include "base/heap.h"
#include "base/random.h"
#include "base/strings.h"
#include "kernels/kernels.h"

Tensor pool_tensor(TensorPool *pool, DType type, int64_t rows, int64_t cols) {
    REQUIRE(pool->count < POOL_TENSORS);
    Tensor tensor = make_tensor_view(nullptr, type, rows, cols);
    tensor.data = device_allocate(pool->device, get_tensor_bytes(tensor));
    if (!tensor.data)
        raise_input_error("out of device memory for a tensor of %s",
                          format_bytes(get_tensor_bytes(tensor)).text);
    pool->memory[pool->count++] = tensor.data;
    return tensor;
}

Tensor pool_random(TensorPool *pool, DType type, int64_t rows, int64_t cols) {
    /* 8 times a prime: copies stay aligned, and rows do not repeat with the period. */
    constexpr int64_t PERIOD = 8 * 65537L;
    const Tensor tensor = pool_tensor(pool, type, rows, cols);
    const Tensor flat = reinterpret_tensor(tensor, type, 1, get_element_count(tensor));
    const Tensor block = reinterpret_tensor(tensor, type, 1, min64(flat.cols, PERIOD));
    void *values = NEW(char, get_tensor_bytes(block));
    for (int64_t i = 0; i < block.cols; i++) {
        const float value = random_normal(pool->count, i);
        if (type == BF16)
            ((uint16_t *)values)[i] = float_to_bf16(value);
        else
            ((float *)values)[i] = value;
    }
    device_write(pool->device, block, values);
    free(values);
    for (int64_t filled_count = block.cols; filled_count < flat.cols; filled_count *= 2) {
        const int64_t count = min64(filled_count, flat.cols - filled_count);
        copy_tensor(pool->device, slice_columns(flat, filled_count, count),
                    slice_columns(flat, 0, count));
    }
    return tensor;
}

void pool_release(TensorPool *pool) {
    while (pool->count > 0)
        device_release(pool->device, pool->memory[--pool->count]);
}
