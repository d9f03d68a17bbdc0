/* Attention's kernels (isa_kernels.h) for any CPU, in the compiler's own 128-bit vectors. */
#include "kernels/cpu/attention/isa_kernels.h"

#define TARGET
#define PER_WORD 1
constexpr int LANES = 4;
constexpr int TILE_ROWS = 6;
constexpr int TILE_VECTORS = 2;
typedef float Vector __attribute__((vector_size(16)));

ISA_INLINE Vector vector_broadcast(float x) { return (Vector){x, x, x, x}; }
ISA_INLINE Vector vector_fma(Vector a, Vector b, Vector c) { return a * b + c; }

typedef int32_t LaneMask __attribute__((vector_size(sizeof(Vector))));

ISA_INLINE Vector vector_select(Vector x, LaneMask mask, Vector replacement) {
    return (Vector)((mask & (LaneMask)replacement) | (~mask & (LaneMask)x));
}

/* `exponent` is clamped to [-127, 128], where -127 yields 0 and 128 infinity. */
ISA_INLINE Vector vector_split(Vector x, Vector *exponent) {
    x = vector_select(vector_select(x, x < -127, vector_broadcast(-127)), x > 128,
                      vector_broadcast(128));
    Vector nearest = x + 0x1.8p23F - 0x1.8p23F;
    *exponent = vector_select(nearest, nearest > x, nearest - 1);
    return x - *exponent;
}

ISA_INLINE Vector vector_scale(Vector x, Vector exponent) {
    typedef uint32_t Bits __attribute__((vector_size(sizeof(Vector))));
    return x * (Vector)((Bits)(exponent + (0x1p23F + 127)) << 23);
}

#include "kernels/cpu/attention/backward_template.h"
#include "kernels/cpu/attention/forward_template.h"

const AttentionIsaKernels attention_portable = {run_forward_task, run_backward_task};
