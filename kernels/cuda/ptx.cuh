/* All of the project's inline PTX, one instruction to a function, for sm_80 and later. The tests'
 * emulator replaces this header with host models of the same functions.
 *
 * A uint32_t `address` is a byte offset in the block's shared memory. A "pair" is two bf16 in one
 * register, the first in its low half. In a warp, g = lane / 4 and t = lane % 4. */
#pragma once

#include <stdint.h>

__device__ __forceinline__ uint32_t to_shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* c (16, 8) += a (16, 16) b (16, 8), by the whole warp.
 *   a[i]    is the pair at row g + 8 (i % 2), from column 2 t + 8 (i / 2)
 *   b0, b1  are the pairs in column g, from rows 2 t and 2 t + 8
 *   c[i]    is at row g + 8 (i / 2), column 2 t + i % 2 */
__device__ __forceinline__ void mma_16x8x16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                            uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* The whole warp loads four (8, 8) bf16 matrices. Lane 8 i + r holds the 16-byte aligned address of
 * row r of matrix i, and pairs[i] = that matrix's pair at row g, from column 2 t. */
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&pairs)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
}

/* The same, but pairs[i] = the pair in column g, from row 2 t. */
__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t (&pairs)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(address)
                 : "memory");
}

/* Plain accesses to shared memory, aligned to their size. */
__device__ __forceinline__ void store_shared(uint32_t address, uint32_t value) {
    asm volatile("st.shared.b32 [%0], %1;" : : "r"(address), "r"(value) : "memory");
}

__device__ __forceinline__ float2 load_shared_float2(uint32_t address) {
    float2 value;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(value.x), "=f"(value.y)
                 : "r"(address)
                 : "memory");
    return value;
}

/* Starts a copy of 16 bytes from global memory, both ends 16-byte aligned. Unless `is_valid`, it
 * reads nothing and writes zeros. */
__device__ __forceinline__ void cp_async_16(uint32_t address, const void *source, bool is_valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(address), "l"(__cvta_generic_to_global(source)), "r"(is_valid ? 16 : 0)
                 : "memory");
}

/* The same for 4 bytes, 4-byte aligned. */
__device__ __forceinline__ void cp_async_4(uint32_t address, const void *source, bool is_valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :
                 : "r"(address), "l"(__cvta_generic_to_global(source)), "r"(is_valid ? 4 : 0)
                 : "memory");
}

/* Closes a group of the copies that this thread has started since the last one. It may be empty. */
__device__ __forceinline__ void cp_async_commit() {
    asm volatile("cp.async.commit_group;" : : : "memory");
}

/* Waits for all of this thread's groups but the latest PENDING. Other threads see the bytes only
 * after a barrier that follows. */
template <int PENDING> __device__ __forceinline__ void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

/* 2^x within 2 ulp. Returns 0 for -infinity, and flushes a subnormal result to 0. */
__device__ __forceinline__ float exp2_approx(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

/* The pair (first, second), rounded to nearest even. The instruction takes the high half first. */
__device__ __forceinline__ uint32_t pack_bf16x2(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

/* sums[0] += first and sums[1] += second, each atomically, in global memory, 8-byte aligned. The
 * vector form came with sm_90 and CUDA 12.1. */
__device__ __forceinline__ void red_add_float2(float *sums, float first, float second) {
#if __CUDA_ARCH__ >= 900 && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1201
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};"
#else
    asm volatile("red.global.add.f32 [%0], %1; red.global.add.f32 [%0+4], %2;"
#endif
                 :
                 : "l"(__cvta_generic_to_global(sums)), "f"(first), "f"(second)
                 : "memory");
}
