/* The vector operations (isa_kernels.h) that both AVX-512 variants share. A tile of 4 x 64 takes 16
 * of the 32 registers. One of 6 x 64 is slower: its stores come in too long a burst, and it leaves
 * the softmax too few registers. */
#pragma once

#include "kernels/cpu/attention/isa_kernels.h"

#include <immintrin.h>

constexpr int LANES = 16;
constexpr int TILE_ROWS = 4;
constexpr int TILE_VECTORS = 4;
typedef __m512 Vector;

ISA_INLINE Vector vector_broadcast(float x) { return _mm512_set1_ps(x); }
ISA_INLINE Vector vector_fma(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
ISA_INLINE Vector vector_scale(Vector x, Vector exponent) { return _mm512_scalef_ps(x, exponent); }

/* _mm512_scalef_ps takes the floor of its exponent, so `exponent` can be x. */
ISA_INLINE Vector vector_split(Vector x, Vector *exponent) {
    *exponent = x;
    return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
