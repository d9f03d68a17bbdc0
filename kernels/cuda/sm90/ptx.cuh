/* The inline PTX that only sm_90a has, except wgmma.mma_async, which is in ptx_wgmma.cuh. The
 * tests' emulator replaces both headers with host models of the same functions.
 *
 * A uint32_t `address` or `barrier` is a byte offset in the block's shared memory. */
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/sm90/ptx_types.cuh"

/* Waits. In the two loops below, %0 is timeout.flag and %1 is timeout.milliseconds. Shifting the
 * nanosecond timer by 20 bits gives 1.05 ms, in one register. ptxas serialises every wgmma of a
 * kernel that can exit with one in flight, hence the wait_group. That is warp-wide, so a
 * thread may wait alone only if the rest of its warp has exited. */

// clang-format off
#define PTX_READ_TIMER(destination)                                                                \
    "mov.u64 timer, %%globaltimer; shr.u64 timer, timer, 20; cvt.u32.u64 " destination ", timer;"
#define PTX_POLL_WITH_TIMEOUT(poll)                                                                \
    "{.reg .pred p; .reg .u32 start, value; .reg .u64 timer;" poll "@p bra DONE;"                  \
    PTX_READ_TIMER("start") "RETRY:" poll "@p bra DONE;" PTX_READ_TIMER("value")                   \
    "sub.u32 value, value, start; setp.lt.u32 p, value, %1; @p bra RETRY;"                         \
    "setp.eq.u64 p, %0, 0; @p trap;"                                                               \
    "st.global.u32 [%0], 1; wgmma.wait_group.sync.aligned 0; exit; DONE:}"
// clang-format on

/* Waits until the phase of `barrier` with this `parity` has completed. On a new barrier, parity 1
 * counts as completed. */
__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, uint32_t parity,
                                              const WaitTimeout &timeout) {
    asm volatile(PTX_POLL_WITH_TIMEOUT("mbarrier.try_wait.parity.shared::cta.b64 p, [%2], %3;")
                 :
                 : "l"(timeout.flag), "r"(timeout.milliseconds), "r"(barrier), "r"(parity)
                 : "memory");
}

/* Waits until *counter >= expected, in global memory, with acquire semantics across the GPU. */
__device__ __forceinline__ void wait_for_counter(const int *counter, int expected,
                                                 const WaitTimeout &timeout) {
    asm volatile(
        PTX_POLL_WITH_TIMEOUT("ld.acquire.gpu.global.u32 value, [%2]; setp.ge.s32 p, value, %3;")
        :
        : "l"(timeout.flag), "r"(timeout.milliseconds), "l"(counter), "r"(expected)
        : "memory");
}

#undef PTX_POLL_WITH_TIMEOUT
#undef PTX_READ_TIMER

/* *counter += 1, with release semantics across the GPU. */
__device__ __forceinline__ void increment_counter(int *counter) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" : : "l"(counter) : "memory");
}

/* mbarriers: 8 bytes each, 8-byte aligned. */

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrival_count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(barrier), "r"(arrival_count)
                 : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
}

/* Arrives, and makes the phase also wait for TMA loads of byte_count bytes. */
__device__ __forceinline__ void mbarrier_arrive_expect(uint32_t barrier, int byte_count) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(barrier), "r"(byte_count)
                 : "memory");
}

/* TMA, on one box of a tensor map of rank 3 that is a __grid_constant__ parameter. A load fills
 * elements outside the tensor with zeros, and a store or reduction skips them. */

__device__ __forceinline__ void tma_load(uint32_t address, const CUtensorMap *map, int3 start,
                                         uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];"
                 :
                 : "r"(address), "l"(map), "r"(start.x), "r"(start.y), "r"(start.z), "r"(barrier)
                 : "memory");
}

__device__ __forceinline__ void tma_store(const CUtensorMap *map, int3 start, uint32_t address) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
                 :
                 : "l"(map), "r"(start.x), "r"(start.y), "r"(start.z), "r"(address)
                 : "memory");
}

/* The box += the fp32 values at `address`, each element atomically. */
__device__ __forceinline__ void tma_reduce_add(const CUtensorMap *map, int3 start,
                                               uint32_t address) {
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group "
                 "[%0, {%1, %2, %3}], [%4];"
                 :
                 : "l"(map), "r"(start.x), "r"(start.y), "r"(start.z), "r"(address)
                 : "memory");
}

/* Closes a group of the stores and reductions that this thread has started since the last one. */
__device__ __forceinline__ void tma_commit() {
    asm volatile("cp.async.bulk.commit_group;" : : : "memory");
}

/* Waits until all of this thread's groups but the latest PENDING have read their source. */
template <int PENDING> __device__ __forceinline__ void tma_wait_source_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(PENDING) : "memory");
}

/* Waits until all of this thread's groups but the latest PENDING have written global memory. */
template <int PENDING> __device__ __forceinline__ void tma_wait_complete() {
    asm volatile("cp.async.bulk.wait_group %0;" : : "n"(PENDING) : "memory");
}

/* Orders this thread's earlier accesses to shared memory before later ones by wgmma or TMA. */
__device__ __forceinline__ void fence_async_shared() {
    asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

/* The same for global memory and TMA. */
__device__ __forceinline__ void fence_async_global() {
    asm volatile("fence.proxy.async.global;" : : : "memory");
}

/* Sets the registers of each thread of the warpgroup. An increase waits until other warpgroups
 * have released enough. */

template <int COUNT> __device__ __forceinline__ void increase_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(COUNT));
}

template <int COUNT> __device__ __forceinline__ void decrease_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(COUNT));
}

/* The inverses of ldmatrix_x4 and ldmatrix_x4_trans, by the whole warp. */

__device__ __forceinline__ void stmatrix_x4(uint32_t address, const uint32_t (&pairs)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
}

__device__ __forceinline__ void stmatrix_x4_trans(uint32_t address, const uint32_t (&pairs)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
}

/* Plain accesses to shared memory, aligned to their size. */

__device__ __forceinline__ int load_shared_int(uint32_t address) {
    int value;
    asm volatile("ld.shared.s32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

__device__ __forceinline__ int4 load_shared_int4(uint32_t address) {
    int4 value;
    asm volatile("ld.shared.v4.s32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address)
                 : "memory");
    return value;
}

__device__ __forceinline__ void store_shared_float2(uint32_t address, float2 value) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};"
                 :
                 : "r"(address), "f"(value.x), "f"(value.y)
                 : "memory");
}

__device__ __forceinline__ void store_shared_int4(uint32_t address, int4 value) {
    asm volatile("st.shared.v4.s32 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
                 : "memory");
}

/* get_lane_index(), but volatile: what is computed from it is not hoisted out of loops and kept in
 * registers. */
__device__ __forceinline__ int read_lane_index() {
    int lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}
