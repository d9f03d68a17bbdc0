/* The AVX-512 intrinsics that attention uses, in plain C, as Intel's manual defines them. One
 * difference keeps the model fast: a multiply-add may round twice. */
#pragma once

#include "base/error.h"
#include "base/tensor.h"

#include <math.h>

/* NOLINTBEGIN(bugprone-reserved-identifier) */
typedef float __m512 __attribute__((vector_size(64), may_alias));
typedef uint16_t __m512bh __attribute__((vector_size(64), may_alias));
typedef int64_t __m512i __attribute__((vector_size(64), may_alias));

/* Inlined into unrolled tiles, these would take minutes to compile. */
#define MODEL static __attribute__((noinline, unused))

MODEL __m512 _mm512_set1_ps(float x) {
    return (__m512){x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x};
}

MODEL __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { return a * b + c; }

constexpr int _MM_FROUND_TO_NEG_INF = 1;
constexpr int _MM_FROUND_NO_EXC = 8;

/* Only as attention uses it: what is left after rounding down. */
MODEL __m512 _mm512_reduce_ps(__m512 x, int rounding) {
    REQUIRE(rounding == (_MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC));
    for (int i = 0; i < 16; i++)
        x[i] = isinf(x[i]) ? 0 : x[i] - floorf(x[i]);
    return x;
}

MODEL __m512 _mm512_scalef_ps(__m512 x, __m512 exponent) {
    for (int i = 0; i < 16; i++)
        x[i] *= exp2f(floorf(exponent[i]));
    return x;
}

/* The upper halves of the words are added first. */
MODEL __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
    typedef uint32_t Words __attribute__((vector_size(64)));
    sum += (__m512)((Words)a & 0xffff0000U) * (__m512)((Words)b & 0xffff0000U);
    return sum + (__m512)((Words)a << 16) * (__m512)((Words)b << 16);
}

MODEL __m512bh _mm512_cvtne2ps_pbh(__m512 upper, __m512 lower) {
    __m512bh result = {};
    for (int i = 0; i < 16; i++) {
        result[i] = float_to_bf16(lower[i]);
        result[16 + i] = float_to_bf16(upper[i]);
    }
    return result;
}

MODEL __m512i _mm512_permutexvar_epi16(__m512i indices, __m512i table) {
    __m512bh order = (__m512bh)indices, halves = (__m512bh)table, result = {};
    for (int i = 0; i < 32; i++)
        result[i] = halves[order[i] % 32];
    return (__m512i)result;
}
/* NOLINTEND(bugprone-reserved-identifier) */
