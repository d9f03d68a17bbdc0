#include "base/tensor.h"

int64_t get_dtype_bytes(DType type) { return type == BF16 ? 2 : type == FP64 ? 8 : 4; }

const char *get_dtype_name(DType type) {
    static const char *const names[] = {"fp32", "bf16", "int32", "fp64"};
    return names[type];
}

Tensor make_tensor_view(void *data, DType type, int64_t rows, int64_t cols) {
    return (Tensor){.data = data, .type = type, .rows = rows, .cols = cols, .stride = cols};
}

/* A tensor from a counting arena has null `data`, and so has every view of it. */
static void *get_element_address(Tensor tensor, int64_t index) {
    return tensor.data ? (char *)tensor.data + index * get_dtype_bytes(tensor.type) : nullptr;
}

Tensor slice_rows(Tensor tensor, int64_t first, int64_t count) {
    REQUIRE(first >= 0 && count >= 0 && first + count <= tensor.rows);
    tensor.data = get_element_address(tensor, first * tensor.stride);
    tensor.rows = count;
    return tensor;
}

Tensor slice_columns(Tensor tensor, int64_t first, int64_t count) {
    REQUIRE(first >= 0 && count >= 0 && first + count <= tensor.cols);
    tensor.data = get_element_address(tensor, first);
    tensor.cols = count;
    return tensor;
}

Tensor slice_tensor(Tensor tensor, int64_t part_count, int64_t index) {
    REQUIRE(tensor.rows % part_count == 0);
    return slice_rows(tensor, index * (tensor.rows / part_count), tensor.rows / part_count);
}

Tensor reinterpret_tensor(Tensor tensor, DType type, int64_t rows, int64_t cols) {
    Tensor view = make_tensor_view(tensor.data, type, rows, cols);
    REQUIRE(tensor_is_contiguous(tensor) && get_tensor_bytes(view) <= get_tensor_bytes(tensor));
    return view;
}

bool tensor_is_contiguous(Tensor tensor) {
    return tensor.stride == tensor.cols || tensor.rows <= 1;
}

int64_t get_element_count(Tensor tensor) { return tensor.rows * tensor.cols; }

int64_t get_tensor_bytes(Tensor tensor) {
    return get_element_count(tensor) * get_dtype_bytes(tensor.type);
}
