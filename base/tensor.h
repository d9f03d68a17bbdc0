/* A view of a row-major matrix in device memory. Host code never reads through `data`. */
#pragma once

#include "base/integers.h"

#include <stddef.h>

typedef enum { FP32, BF16, INT32, FP64 } DType;

/* A zeroed Tensor is "absent", for optional arguments. */
typedef struct {
    void *data;
    DType type;
    int64_t rows, cols;
    int64_t stride; /* elements from one row to the next */
} Tensor;

int64_t get_dtype_bytes(DType type);
const char *get_dtype_name(DType type);

Tensor make_tensor_view(void *data, DType type, int64_t rows, int64_t cols);
Tensor slice_rows(Tensor tensor, int64_t first, int64_t count);
Tensor slice_columns(Tensor tensor, int64_t first, int64_t count);

/* Returns slice `index` of `part_count` equal ranges of rows. */
Tensor slice_tensor(Tensor tensor, int64_t part_count, int64_t index);

/* Views the start of a contiguous tensor as another contiguous tensor that is no larger. */
Tensor reinterpret_tensor(Tensor tensor, DType type, int64_t rows, int64_t cols);

bool tensor_is_contiguous(Tensor tensor);
int64_t get_element_count(Tensor tensor);
int64_t get_tensor_bytes(Tensor tensor);

/* Host conversions. Rounds to nearest even, and keeps NaN. */
static inline float bf16_to_float(uint16_t value) {
    uint32_t bits = (uint32_t)value << 16;
    float result;
    __builtin_memcpy(&result, &bits, sizeof result);
    return result;
}

static inline uint16_t float_to_bf16(float value) {
    uint32_t bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
    return (uint16_t)(((bits & 0x7fffffffU) > 0x7f800000U ? bits | 0x400000U : rounded) >> 16);
}
