/* The three GEMMs of a mixture-of-experts layer. Groups are unpadded and perhaps empty, and every
 * block finds its tiles from the offsets on the device. One thread computes a whole sum, so
 * its order is fixed. */
#include "kernels/cuda/sm90.cuh"
#include "kernels/cuda/sm90/scheduler.cuh"
#include "kernels/cuda/sm90/tensor_map.cuh"
#include "kernels/cuda/sm90/tile.cuh"

namespace {

enum Pass {
    OUTPUT,          /* c (rows, n) = a (rows, k) weight (n, k)^T */
    INPUT_GRADIENT,  /* c (rows, n) = a (rows, k) weight (k, n) */
    WEIGHT_GRADIENT, /* c (m, n) += a (rows, m)^T b (rows, n) */
};

constexpr int TILE_M = 128, TILE_N = GEMM_USES_PING_PONG ? 192 : 256, TILE_K = 64;

/* Of a tile's two halves of 64 rows, how many a warpgroup computes. */
constexpr int WARPGROUP_HALVES = GEMM_USES_PING_PONG ? 2 : 1;

/* For each consumer warp. */
constexpr int STAGING_BUFFERS = GEMM_USES_PING_PONG ? 1 : 2;

struct GemmParams {
    CUtensorMap a, b, c_map;
    Tensor c;
    const int32_t *offsets;
    WaitTimeout timeout;
    int group_count, weight_rows, k; /* k is unused for WEIGHT_GRADIENT */
};

template <Pass PASS> struct GemmShared {
    static constexpr Major A_MAJOR = PASS == WEIGHT_GRADIENT ? MN_MAJOR : K_MAJOR;
    static constexpr Major B_MAJOR = PASS == OUTPUT ? K_MAJOR : MN_MAJOR;
    template <Major MAJOR, int SIZE>
    using Operand = SharedTile<MAJOR == K_MAJOR ? SIZE : TILE_K, MAJOR == K_MAJOR ? TILE_K : SIZE>;
    using A = Operand<A_MAJOR, TILE_M>;
    using B = Operand<B_MAJOR, TILE_N>;
    static constexpr int STAGE_BYTES = A::BYTES + B::BYTES;
    static constexpr int STAGES = GEMM_USES_PING_PONG ? 5 : 4, STAGING = STAGES * STAGE_BYTES;
    static constexpr int WARP_STAGING_BYTES = STAGING_BUFFERS * WarpStaging::BYTES;
    static constexpr int BARRIERS = STAGING + CONSUMER_WARP_COUNT * WARP_STAGING_BYTES;
    static constexpr int BYTES = BARRIERS + Pipeline<STAGES>::BYTES + PingPong::BYTES;
    uint32_t base;
    const WaitTimeout &timeout;

    __device__ A get_a(uint32_t use) const { return {base + use % STAGES * STAGE_BYTES}; }
    __device__ B get_b(uint32_t use) const { return {get_a(use).address + A::BYTES}; }
    __device__ WarpStaging get_staging(int warp) const {
        return {base + STAGING + warp * WARP_STAGING_BYTES};
    }
    __device__ Pipeline<STAGES> get_pipeline() const { return {base + BARRIERS, timeout}; }
    __device__ PingPong get_ping_pong() const {
        return {base + BARRIERS + Pipeline<STAGES>::BYTES, timeout};
    }
};

struct GemmTile {
    int group, row_first; /* the group, and its first row of the activations */
    int m, n;             /* the tile's corner in the group's part of c */
    int m_end, k_end;     /* the group's sizes */

    __device__ int count_k_tiles() const { return (k_end + TILE_K - 1) / TILE_K; }
};

/* Calls body for each of this block's tiles. A group's tiles go down a band of rows before they go
 * across, so that those which run together find both operands in the L2 cache. */
template <Pass PASS, class Body>
__device__ __forceinline__ void for_each_tile(const GemmParams &p, Body body) {
    constexpr int BAND_TILES = 16;
    const int across = (static_cast<int>(p.c.cols) + TILE_N - 1) / TILE_N;
    int index = static_cast<int>(blockIdx.x);
    for (int group = 0; group < p.group_count; group++) {
        int first = __ldg(p.offsets + group), count = __ldg(p.offsets + group + 1) - first;
        int m_end = PASS == WEIGHT_GRADIENT ? p.weight_rows : count;
        int down = count == 0 ? 0 : (m_end + TILE_M - 1) / TILE_M;
        for (; index < down * across; index += static_cast<int>(gridDim.x)) {
            int top = index / (BAND_TILES * across) * BAND_TILES, in_band = index - top * across;
            int height = min(BAND_TILES, down - top);
            body(GemmTile{group, first, (top + in_band % height) * TILE_M,
                          in_band / height * TILE_N, m_end, PASS == WEIGHT_GRADIENT ? count : p.k});
        }
        index -= down * across;
    }
}

/* Loads the panels of a tile whose columns start at start.x. */
template <int ROWS, int COLUMNS>
__device__ __forceinline__ void load_tile(SharedTile<ROWS, COLUMNS> tile, const CUtensorMap &map,
                                          int3 start, uint32_t barrier) {
#pragma unroll
    for (int panel = 0; panel < COLUMNS / PANEL_COLUMNS; panel++)
        tma_load(tile.address + panel * tile.PANEL_BYTES, &map,
                 {start.x + panel * PANEL_COLUMNS, start.y, start.z}, barrier);
}

template <Pass PASS>
__device__ __forceinline__ void run_producer(const GemmParams &p, GemmShared<PASS> shared) {
    uint32_t use = 0;
    for_each_tile<PASS>(p, [&](GemmTile tile) {
        for (int k = 0; k < tile.k_end; k += TILE_K, use++) {
            int3 a = {k, tile.row_first + tile.m, 0};
            int3 b = {PASS == OUTPUT ? k : tile.n, PASS == OUTPUT ? tile.n : k, tile.group};
            if constexpr (PASS == WEIGHT_GRADIENT) { /* see make_window_map */
                int shift = min(0, tile.k_end - k - TILE_K);
                a = {tile.m, shift, tile.row_first + k};
                b = {tile.n, shift, tile.row_first + k};
            }
            uint32_t barrier = shared.get_pipeline().begin_loads(use, shared.STAGE_BYTES);
            load_tile(shared.get_a(use), p.a, a, barrier);
            load_tile(shared.get_b(use), p.b, b, barrier);
        }
    });
}

/* The first HALF_COUNT x 64 rows of d = the product of the k tiles [use, use + k_tile_count). */
template <int HALF_COUNT, Pass PASS>
__device__ __forceinline__ void multiply_tile(float (&d)[HALF_COUNT][TILE_N / 2],
                                              GemmShared<PASS> shared, uint32_t use,
                                              int k_tile_count, int warpgroup) {
    using Shared = GemmShared<PASS>;
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tile_count; k_tile++, use++) {
        shared.get_pipeline().wait_full(use);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < TILE_K / WGMMA_K; step++)
#pragma unroll
            for (int half = 0; half < HALF_COUNT; half++)
                wgmma<Shared::A_MAJOR, Shared::B_MAJOR>(
                    d[half],
                    shared.get_a(use).template describe<Shared::A_MAJOR>(
                        step, (GEMM_USES_PING_PONG ? half : warpgroup) * WGMMA_M),
                    shared.get_b(use).template describe<Shared::B_MAJOR>(step), k_tile + step > 0);
        wgmma_commit();
        wgmma_wait<1>();
        if (k_tile > 0)
            shared.get_pipeline().release(use - 1);
    }
    if (GEMM_USES_PING_PONG)
        shared.get_ping_pong().end_turn(warpgroup);
    wgmma_wait<0>();
    shared.get_pipeline().release(use - 1);
#pragma unroll
    for (int half = 0; half < HALF_COUNT; half++)
        pin_registers(d[half]);
}

/* The box of p.c_map at `start`, and those to its right, = or += a warp's accumulators. */
template <bool ACCUMULATE>
__device__ __forceinline__ void store_by_tma(const GemmParams &p, int3 start,
                                             const float (&d)[TILE_N / 2], WarpStaging staging) {
    constexpr int BOX_COLUMNS = PANEL_ROW_BYTES / sizeof(float);
    const int lane = read_lane_index();
#pragma unroll
    for (int box = 0; box < TILE_N / BOX_COLUMNS; box++, start.x += BOX_COLUMNS) {
        const WarpStaging buffer = {staging.address + box % STAGING_BUFFERS * WarpStaging::BYTES};
        tma_wait_source_read<STAGING_BUFFERS - 1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 8; i++)
            store_shared_float2(
                buffer.get_chunk_address(lane / 4 + i % 2 * 8, i / 2 * 2 + lane % 4 / 2) +
                    lane % 2 * 8,
                {d[16 * box + 2 * i], d[16 * box + 2 * i + 1]});
        fence_async_shared();
        __syncwarp();
        if (lane == 0 && ACCUMULATE)
            tma_reduce_add(&p.c_map, start, buffer.address);
        else if (lane == 0)
            tma_store(&p.c_map, start, buffer.address);
        tma_commit();
    }
}

/* Stores a warp's 16 rows, from row m of the group's part of c. */
template <Pass PASS>
__device__ __forceinline__ void store_rows(const GemmParams &p, GemmTile tile, int m,
                                           const float (&d)[TILE_N / 2], WarpStaging staging) {
    constexpr bool ACCUMULATE = PASS == WEIGHT_GRADIENT;
    const int64_t first_row = ACCUMULATE ? int64_t{tile.group} * p.weight_rows : tile.row_first;
    const int64_t offset = (first_row + m) * p.c.stride + tile.n;
    const int row_count = tile.m_end - m, column_count = static_cast<int>(p.c.cols) - tile.n;
    if (!ACCUMULATE && p.c.type == BF16)
        store_accumulators(
            {static_cast<bf16 *>(p.c.data) + offset, p.c.stride, row_count, column_count}, d,
            staging);
    else if (GEMM_STORES_FP32_BY_TMA && ACCUMULATE)
        store_by_tma<true>(p, {tile.n, m, tile.group}, d, staging);
    else if (GEMM_STORES_FP32_BY_TMA && row_count >= WARP_ROWS)
        store_by_tma<false>(p, {tile.n, tile.row_first + m, 0}, d, staging);
    else
        store_accumulators<ACCUMULATE>(
            {static_cast<float *>(p.c.data) + offset, p.c.stride, row_count, column_count}, d);
}

template <int HALF_COUNT, Pass PASS>
__device__ __forceinline__ void compute_tile(const GemmParams &p, GemmShared<PASS> shared,
                                             GemmTile tile, uint32_t use, int warp) {
    float d[HALF_COUNT][TILE_N / 2] = {};
    multiply_tile(d, shared, use, make_uniform(tile.count_k_tiles()), warp / WARPGROUP_WARPS);
    const int m = tile.m + (GEMM_USES_PING_PONG ? warp % WARPGROUP_WARPS : warp) * WARP_ROWS;
#pragma unroll
    for (int half = 0; half < HALF_COUNT; half++)
        store_rows<PASS>(p, tile, m + half * WGMMA_M, d[half], shared.get_staging(warp));
}

template <Pass PASS>
__device__ __forceinline__ void run_consumer(const GemmParams &p, GemmShared<PASS> shared,
                                             int warp) {
    const uint32_t warpgroup = warp / WARPGROUP_WARPS;
    uint32_t next_use = 0, next_tile = 0;
    for_each_tile<PASS>(p, [&](GemmTile tile) {
        const uint32_t use = next_use, tile_index = next_tile++;
        next_use += make_uniform(tile.count_k_tiles());
        if (GEMM_USES_PING_PONG && tile_index % 2 != warpgroup)
            return;
        if (GEMM_USES_PING_PONG)
            shared.get_ping_pong().begin_turn(warpgroup, tile_index / 2);
        /* A group's last tile is often half empty. */
        if (WARPGROUP_HALVES == 2 && PASS != WEIGHT_GRADIENT &&
            make_uniform(tile.m_end - tile.m) <= WGMMA_M)
            compute_tile<1>(p, shared, tile, use, warp);
        else
            compute_tile<WARPGROUP_HALVES>(p, shared, tile, use, warp);
    });
    if (GEMM_STORES_FP32_BY_TMA)
        tma_wait_complete<0>();
}

template <Pass PASS>
__global__ void __launch_bounds__(SM90_THREAD_COUNT, 1)
    sm90_grouped_gemm_kernel(const __grid_constant__ GemmParams p) {
    const GemmShared<PASS> shared = {to_shared_address(get_shared_memory()), p.timeout};
    specialize_warps<232>(
        [&] {
            shared.get_pipeline().init(1,
                                       GEMM_USES_PING_PONG ? WARPGROUP_WARPS : CONSUMER_WARP_COUNT);
            shared.get_ping_pong().init();
        },
        [&](int) {
            if (threadIdx.x == 0)
                run_producer(p, shared);
        },
        [&](int warp) { run_consumer(p, shared, warp); });
}

/* Layer z is the 64 rows from row z. A box at y = -s has s rows of zeros and then the first 64 - s
 * rows of its layer, so a group's last k tile reads no row of the next group. */
CUtensorMap make_window_map(Device *device, Tensor activations) {
    Tensor window = activations;
    window.rows = TILE_K;
    return make_tensor_map(device, {window, activations.rows, activations.stride}, TILE_K, 1);
}

/* Layer z is group z's matrix, so a box that overhangs it is filled with zeros. */
CUtensorMap make_group_map(Device *device, Tensor matrices, int64_t group_count, int box_rows) {
    Tensor first = slice_tensor(matrices, group_count, 0);
    return make_tensor_map(device, {first, group_count, first.rows * first.stride}, box_rows, 1);
}

template <Pass PASS> void launch_gemm(Device *device, Gemm gemm, Tensor offsets) {
    const int64_t group_count = offsets.rows - 1;
    const int64_t weight_rows = (PASS == WEIGHT_GRADIENT ? gemm.c : gemm.b).rows / group_count;
    const GemmParams params = {
        .a = PASS == WEIGHT_GRADIENT ? make_window_map(device, gemm.a)
                                     : make_group_map(device, gemm.a, 1, TILE_M),
        .b = PASS == WEIGHT_GRADIENT
                 ? make_window_map(device, gemm.b)
                 : make_group_map(device, gemm.b, group_count, PASS == OUTPUT ? TILE_N : TILE_K),
        .c_map =
            make_group_map(device, gemm.c, PASS == WEIGHT_GRADIENT ? group_count : 1, WARP_ROWS),
        .c = gemm.c,
        .offsets = static_cast<const int32_t *>(offsets.data),
        .timeout = get_wait_timeout(device),
        .group_count = cast_to_int(group_count),
        .weight_rows = cast_to_int(weight_rows),
        .k = cast_to_int(gemm.a.cols)};
    int64_t max_tile_count = (gemm.c.rows / TILE_M + group_count) * ceil_div(gemm.c.cols, TILE_N);
    launch_persistent(device, sm90_grouped_gemm_kernel<PASS>, cast_to_int(max_tile_count),
                      GemmShared<PASS>::BYTES, params);
}

} // namespace

void sm90_grouped_gemm(Device *device, Gemm gemm, Tensor offsets) {
    if (gemm.transpose_a)
        launch_gemm<WEIGHT_GRADIENT>(device, gemm, offsets);
    else if (gemm.transpose_b)
        launch_gemm<OUTPUT>(device, gemm, offsets);
    else
        launch_gemm<INPUT_GRADIENT>(device, gemm, offsets);
}
