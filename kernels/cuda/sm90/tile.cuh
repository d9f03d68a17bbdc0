/* bf16 tiles in shared memory, and a warpgroup's GEMMs on them. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/sm90/ptx.cuh"
#include "kernels/cuda/sm90/ptx_wgmma.cuh"

constexpr int PANEL_ROW_BYTES = 128, PANEL_COLUMNS = PANEL_ROW_BYTES / sizeof(bf16);
constexpr int WGMMA_M = 64, WGMMA_K = 16, WARP_ROWS = 16;

/* Stored as panels of 64 columns. A panel's row is 128 bytes, and its 16-byte chunk c is at
 * c ^ (row % 8): the 128-byte swizzle of TMA and wgmma. `address` is 1,024-byte aligned. */
template <int ROWS, int COLUMNS> struct SharedTile {
    static constexpr int PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
    static constexpr int BYTES = COLUMNS / PANEL_COLUMNS * PANEL_BYTES;
    uint32_t address;

    /* `chunk` counts 8 columns. */
    __device__ __forceinline__ uint32_t get_chunk_address(int row, int chunk) const {
        return address + chunk / 8 * PANEL_BYTES + row * PANEL_ROW_BYTES +
               (((chunk % 8) ^ (row % 8)) << 4);
    }

    /* The operand of k-step `step`, from row or column `first` of the other dimension. K_MAJOR
     * contracts over the columns, and MN_MAJOR over the rows. `first` is a multiple of 64. */
    template <Major MAJOR>
    __device__ __forceinline__ MatrixDescriptor describe(int step, int first = 0) const {
        constexpr uint32_t STRIDE_BYTES = 8 * PANEL_ROW_BYTES, SWIZZLE_128 = 1U << 30;
        constexpr uint32_t LEADING_BYTES = MAJOR == K_MAJOR ? 16 : PANEL_BYTES;
        uint32_t start =
            address + first * (MAJOR == K_MAJOR ? PANEL_ROW_BYTES : PANEL_BYTES / PANEL_COLUMNS);
        uint32_t offset = MAJOR == K_MAJOR ? step / 4 * PANEL_BYTES + step % 4 * 32
                                           : step * WGMMA_K * PANEL_ROW_BYTES;
        /* Without clusters an address is below 2^18, so its field needs no mask. */
        return {((start >> 4) | (LEADING_BYTES >> 4 << 16)) + (offset >> 4),
                (STRIDE_BYTES >> 4) | SWIZZLE_128};
    }
};

/* Starts d = the 64 rows of `a` from a_first, times b, as one wgmma group. */
template <Major B_MAJOR, int COUNT, int A_ROWS, int K, class B>
__device__ __forceinline__ void start_gemm(float (&d)[COUNT], SharedTile<A_ROWS, K> a, int a_first,
                                           B b) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < K / WGMMA_K; step++)
        wgmma<K_MAJOR, B_MAJOR>(d, a.template describe<K_MAJOR>(step, a_first),
                                b.template describe<B_MAJOR>(step), step > 0);
    wgmma_commit();
}

/* Starts d = or += a b, with `a` in registers, as one wgmma group. */
template <Major B_MAJOR, int COUNT, int STEPS, class B>
__device__ __forceinline__ void start_gemm(float (&d)[COUNT], uint32_t (&a)[STEPS][4], B b,
                                           bool accumulate) {
    if (accumulate) {
        pin_registers(a);
        pin_registers(d);
    }
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        wgmma<B_MAJOR>(d, a[step], b.template describe<B_MAJOR>(step), accumulate || step > 0);
    wgmma_commit();
}

/* fragment = the 16 columns from 16 `step` of a warp's accumulators, rounded to bf16. */
template <int COUNT>
__device__ __forceinline__ void round_to_fragment(uint32_t (&fragment)[4],
                                                  const float (&values)[COUNT], int step) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        fragment[i] = pack_bf16x2(values[8 * step + 2 * i], values[8 * step + 2 * i + 1]);
}

template <int COUNT>
__device__ __forceinline__ void round_to_fragments(uint32_t (&fragments)[COUNT / 8][4],
                                                   const float (&values)[COUNT]) {
#pragma unroll
    for (int step = 0; step < COUNT / 8; step++)
        round_to_fragment(fragments[step], values, step);
}

/* A warp's part of a matrix in global memory: 16 rows from `data`, clipped to these counts. */
template <class T> struct WarpRows {
    T *data;
    int64_t stride;
    int row_count, column_count; /* column_count is a multiple of 8 */
};

/* Where a warp transposes 64 columns of its accumulators. */
using WarpStaging = SharedTile<WARP_ROWS, PANEL_COLUMNS>;

/* rows = a warp's accumulators, rounded. They pass through `staging`, so that each store
 * instruction writes whole cache lines. */
template <int COUNT>
__device__ __forceinline__ void
store_accumulators(WarpRows<bf16> rows, const float (&values)[COUNT], WarpStaging staging) {
    const int lane = read_lane_index(), row = lane / 8, chunk = lane % 8;
    bf16 *destination = rows.data + row * rows.stride + 8 * chunk;
#pragma unroll
    for (int panel = 0; panel < COUNT / 32; panel++) {
        __syncwarp();
#pragma unroll
        for (int step = 0; step < 4; step++) {
            uint32_t fragment[4];
            round_to_fragment(fragment, values, 4 * panel + step);
            stmatrix_x4(staging.get_chunk_address(lane % 16, 2 * step + lane / 16), fragment);
        }
        __syncwarp();
        int4 chunks[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            chunks[i] = load_shared_int4(staging.get_chunk_address(row + 4 * i, chunk));
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (row + 4 * i < rows.row_count &&
                PANEL_COLUMNS * panel + 8 * chunk < rows.column_count)
                *reinterpret_cast<int4 *>(destination + 4 * i * rows.stride +
                                          PANEL_COLUMNS * panel) = chunks[i];
    }
}

/* rows = or += a warp's accumulators. An addition is atomic only so that it need not wait for a
 * load: the caller orders additions to one element. */
template <bool ACCUMULATE, int COUNT>
__device__ __forceinline__ void store_accumulators(WarpRows<float> rows,
                                                   const float (&values)[COUNT]) {
    const int lane = read_lane_index();
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int row = 8 * r + lane / 4, column_count = row < rows.row_count ? rows.column_count : 0;
        float *destination = rows.data + row * rows.stride + lane % 4 * 2;
#pragma unroll
        for (int j = 0; j < COUNT / 4; j++) {
            float2 pair = {values[4 * j + 2 * r], values[4 * j + 2 * r + 1]};
            if (8 * j >= column_count)
                break;
            if constexpr (ACCUMULATE)
                red_add_float2(destination + 8 * j, pair.x, pair.y);
            else
                *reinterpret_cast<float2 *>(destination + 8 * j) = pair;
        }
    }
}
