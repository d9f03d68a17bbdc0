/* Attention's kernels (isa_kernels.h) for AVX-512 with bf16 inputs, multiplied in pairs. */
#include "kernels/cpu/attention/isa_kernels.h"

#ifdef __x86_64__
#define TARGET COMPILED_FOR("avx512f,avx512dq,avx512bw,avx512bf16")
#define PER_WORD 2
#include "kernels/cpu/attention/avx512_vectors.h"

ISA_INLINE Vector vector_dot(Vector a, Vector b, Vector c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

ISA_INLINE Vector vector_join(Vector a, Vector b) { return (Vector)_mm512_cvtne2ps_pbh(b, a); }

ISA_INLINE Vector vector_interleave(Vector a, Vector b) {
    typedef uint16_t Halves __attribute__((vector_size(sizeof(Vector))));
    const Halves order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                          8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (Vector)_mm512_permutexvar_epi16((__m512i)order, (__m512i)vector_join(a, b));
}

#include "kernels/cpu/attention/backward_template.h"
#include "kernels/cpu/attention/forward_template.h"

const AttentionIsaKernels attention_avx512_bf16 = {run_forward_task, run_backward_task};
#endif
