/* wgmma: d (64, N) fp32 = or += a (64, 16) b (16, N), both bf16, by a warpgroup of four warps. The
 * tests' emulator replaces this header with host models of the same functions.
 *
 * In warp w of the warpgroup, a lane's d[4 j + 2 r + c] is at row 16 w + 8 r + lane / 4 and column
 * 8 j + 2 (lane % 4) + c. An `a` in registers has mma_16x8x16's layout in each warp, so
 * accumulators that are rounded in pairs are the next GEMM's `a`. Until wgmma_wait has covered an
 * instruction, only another wgmma with the same d may touch its registers, and nothing may write
 * its operands. */
#pragma once

#include "kernels/cuda/sm90/ptx_types.cuh"

/* Orders earlier accesses to registers before the wgmma instructions that follow. */
__device__ __forceinline__ void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" : : : "memory");
}

__device__ __forceinline__ void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

/* Waits for all of the warp's committed groups but the latest PENDING. */
template <int PENDING> __device__ __forceinline__ void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

/* No instruction: stops the compiler from moving uses of `values` across a fence or a wait. */
template <int COUNT> __device__ __forceinline__ void pin_registers(float (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(values[i]) : : "memory");
}

template <int COUNT> __device__ __forceinline__ void pin_registers(uint32_t (&values)[COUNT][4]) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++)
        asm volatile("" : "+r"(values[i / 4][i % 4]) : : "memory");
}

// clang-format off
#define OPERANDS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                      "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define OPERANDS_32(i) OPERANDS_8(i), OPERANDS_8(i + 8), OPERANDS_8(i + 16), OPERANDS_8(i + 24)
#define OPERANDS_N64 OPERANDS_32(0)
#define OPERANDS_N128 OPERANDS_N64, OPERANDS_32(32)
#define OPERANDS_N192 OPERANDS_N128, OPERANDS_32(64)
#define OPERANDS_N256 OPERANDS_N192, OPERANDS_32(96)
#define REGISTERS_N64 \
    "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23" \
    ",%24,%25,%26,%27,%28,%29,%30,%31"
#define REGISTERS_N128 REGISTERS_N64 \
    ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53" \
    ",%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define REGISTERS_N192 REGISTERS_N128 \
    ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85" \
    ",%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define REGISTERS_N256 REGISTERS_N192 \
    ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113" \
    ",%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define INSTRUCTION(N) \
    "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" REGISTERS_N##N "}, "

/* `a` and `b` in shared memory. I0 to I6 number the operands that follow the accumulators. */
#define DEFINE_WGMMA_SHARED(N, I0, I1, I2, I3, I4, I5, I6) \
    template <Major A_MAJOR, Major B_MAJOR> \
    __device__ __forceinline__ void wgmma(float (&d)[N / 2], MatrixDescriptor a, \
                                          MatrixDescriptor b, bool accumulate) { \
        asm volatile("{.reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %" #I4 ", 0;" \
                     "mov.b64 a, {%" #I0 ", %" #I1 "}; mov.b64 b, {%" #I2 ", %" #I3 "};" \
                     INSTRUCTION(N) "a, b, p, 1, 1, %" #I5 ", %" #I6 ";}" \
                     : OPERANDS_N##N \
                     : "r"(a.low), "r"(a.high), "r"(b.low), "r"(b.high), "r"(int{accumulate}), \
                       "n"(int{A_MAJOR}), "n"(int{B_MAJOR})); \
    }

/* `a` in registers. */
#define DEFINE_WGMMA_REGISTERS(N, I0, I1, I2, I3, I4, I5, I6, I7) \
    template <Major B_MAJOR> \
    __device__ __forceinline__ void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], \
                                          MatrixDescriptor b, bool accumulate) { \
        asm volatile("{.reg .pred p; .reg .b64 b; setp.ne.b32 p, %" #I6 ", 0;" \
                     "mov.b64 b, {%" #I4 ", %" #I5 "};" INSTRUCTION(N) \
                     "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, b, p, 1, 1, %" #I7 ";}" \
                     : OPERANDS_N##N \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.low), "r"(b.high), \
                       "r"(int{accumulate}), "n"(int{B_MAJOR})); \
    }

DEFINE_WGMMA_SHARED(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA_SHARED(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA_SHARED(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA_SHARED(256, 128, 129, 130, 131, 132, 133, 134)
DEFINE_WGMMA_REGISTERS(64, 32, 33, 34, 35, 36, 37, 38, 39)
DEFINE_WGMMA_REGISTERS(128, 64, 65, 66, 67, 68, 69, 70, 71)
// clang-format on
