/* Shape and type predicates, for the files that check the kernels' arguments. */
#pragma once

#include "kernels/backend.h"

static inline bool has_type_and_shape(Tensor tensor, DType type, int64_t rows, int64_t cols) {
    return tensor.type == type && tensor.rows == rows && tensor.cols == cols;
}

static inline bool is_contiguous_with_shape(Tensor tensor, DType type, int64_t rows, int64_t cols) {
    return has_type_and_shape(tensor, type, rows, cols) && tensor_is_contiguous(tensor);
}

static inline bool is_floating_point(Tensor tensor) {
    return tensor.type == FP32 || tensor.type == BF16;
}

/* The same type too. */
static inline bool has_same_shape(Tensor tensor, Tensor other) {
    return has_type_and_shape(tensor, other.type, other.rows, other.cols);
}

/* fp32, in the shape of `other`. */
static inline bool has_same_shape_in_fp32(Tensor tensor, Tensor other) {
    return has_type_and_shape(tensor, FP32, other.rows, other.cols);
}

static inline bool is_nonempty(Tensor tensor) { return get_element_count(tensor) > 0; }

/* Checks the shapes and types of `gemm`, and returns its reduction length k. */
static inline int64_t check_gemm(Gemm gemm) {
    Tensor a = gemm.a, b = gemm.b, c = gemm.c;
    int64_t k = gemm.transpose_a ? a.rows : a.cols;
    REQUIRE(is_floating_point(a) && b.type == a.type);
    REQUIRE(c.type == FP32 || (c.type == a.type && !gemm.accumulate));
    REQUIRE(c.rows == (gemm.transpose_a ? a.cols : a.rows));
    REQUIRE(c.cols == (gemm.transpose_b ? b.rows : b.cols));
    REQUIRE(k == (gemm.transpose_b ? b.cols : b.rows));
    return k;
}
