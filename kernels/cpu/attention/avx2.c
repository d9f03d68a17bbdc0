/* Attention's kernels (isa_kernels.h) for AVX2 and FMA. A tile of 6 x 16 takes 12 of the 16
 * registers. */
#include "kernels/cpu/attention/isa_kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET COMPILED_FOR("avx2,fma")
#define PER_WORD 1
constexpr int LANES = 8;
constexpr int TILE_ROWS = 6;
constexpr int TILE_VECTORS = 2;
typedef __m256 Vector;

ISA_INLINE Vector vector_broadcast(float x) { return _mm256_set1_ps(x); }
ISA_INLINE Vector vector_fma(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }

/* `exponent` is clamped to [-127, 128], where -127 yields 0 and 128 infinity. */
ISA_INLINE Vector vector_split(Vector x, Vector *exponent) {
    x = _mm256_min_ps(vector_broadcast(128), _mm256_max_ps(vector_broadcast(-127), x));
    *exponent = _mm256_floor_ps(x);
    return x - *exponent;
}

ISA_INLINE Vector vector_scale(Vector x, Vector exponent) {
    return x * (Vector)_mm256_slli_epi32((__m256i)(exponent + (0x1p23F + 127)), 23);
}

#include "kernels/cpu/attention/backward_template.h"
#include "kernels/cpu/attention/forward_template.h"

const AttentionIsaKernels attention_avx2 = {run_forward_task, run_backward_task};
#endif
