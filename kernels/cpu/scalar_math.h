/* Scalar loads, stores and math functions that the compiler can vectorise. */
#pragma once

#include "kernels/cpu/parallel_for.h"

/* `tensor` is of any type but fp64. */
INLINE void *get_element_address(Tensor tensor, int64_t row, int64_t col) {
    return (char *)tensor.data + (row * tensor.stride + col) * (tensor.type == BF16 ? 2 : 4);
}

INLINE void *get_row_address(Tensor tensor, int64_t row) {
    return get_element_address(tensor, row, 0);
}

INLINE float load_float(const void *values, DType type, int64_t i) {
    return type == BF16 ? bf16_to_float(((const uint16_t *)values)[i]) : ((const float *)values)[i];
}

INLINE void store_float(void *values, DType type, int64_t i, float value) {
    if (type == BF16)
        ((uint16_t *)values)[i] = float_to_bf16(value);
    else
        ((float *)values)[i] = value;
}

INLINE void convert_values(void *to, DType to_type, const void *from, DType from_type,
                           int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++)
        store_float(to, to_type, i, load_float(from, from_type, i));
}

INLINE float compute_dot(const void *a, const void *b, DType type, int64_t count) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; i++)
        total += load_float(a, type, i) * load_float(b, type, i);
    return total;
}

/* e^x = 2^n e^r with |r| <= ln(2) / 2, within 3e-7. It is zero below -88, stops growing at 88, and
 * keeps NaN. */
INLINE float compute_exp(float x) {
    const float log2_e = 1.44269504F, ln2_high = 0.693359375F, ln2_low = -2.12194440e-4F;
    /* Adding this rounds to an integer, and leaves the exponent field of 2^n in the low bits. */
    const float shifter = 0x1.8p23F + 127;
    x = x < -88 ? -88 : x;
    x = x > 88 ? 88 : x;
    union {
        float value;
        uint32_t bits;
    } power = {x * log2_e + shifter};
    float n = power.value - shifter;
    float r = x - n * ln2_high - n * ln2_low;
    power.bits <<= 23;
    float tail = 1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720)));
    return (1 + r * (1 + r * (0.5F + r * tail))) * power.value;
}

INLINE float compute_sigmoid(float x) { return 1 / (1 + compute_exp(-x)); }
