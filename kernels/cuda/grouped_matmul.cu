/* The GEMMs of all groups in one launch. A block computes one complete square tile of one group's
 * result, so there are no atomics. The host does not know the groups' sizes: it launches the
 * worst-case block count, and each block finds its tile from the offsets. */
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/sm90.cuh"
#include "kernels/cuda/tiles.cuh"
#include "kernels/cuda/vectorized.cuh"

namespace {

/* These clip to the tensor, and leave no rows or columns if they start past its end. */
__device__ Tensor clip_rows(Tensor tensor, int64_t first, int64_t max_count) {
    char *data = static_cast<char *>(tensor.data);
    tensor.data = data + first * tensor.stride * (tensor.type == BF16 ? 2 : 4);
    tensor.rows = max(min(max_count, tensor.rows - first), int64_t{0});
    return tensor;
}

__device__ Tensor clip_cols(Tensor tensor, int64_t first, int64_t max_count) {
    tensor.data = static_cast<char *>(tensor.data) + first * (tensor.type == BF16 ? 2 : 4);
    tensor.cols = max(min(max_count, tensor.cols - first), int64_t{0});
    return tensor;
}

__device__ int64_t get_k(const Gemm &gemm) { return gemm.transpose_a ? gemm.a.rows : gemm.a.cols; }

/* The groups' results are stacked along the rows of c, and each starts a new row of tiles. */
struct GroupedTiling {
    Gemm full_gemm;
    const int32_t *offsets;
    int group_count, tile_size;
    int weight_rows;                    /* of each group */
    int tile_row_count, tile_col_count; /* counts of tiles */

    /* With ragged groups this may leave an empty row of tiles, but needs no scan. */
    __device__ int64_t get_first_tile_row(int64_t group) const {
        return full_gemm.transpose_a ? group * (tile_row_count / group_count)
                                     : offsets[group] / tile_size + group;
    }

    __device__ Gemm get_group_gemm(int64_t group) const {
        Gemm gemm = full_gemm;
        int64_t first = offsets[group], count = offsets[group + 1] - first;
        gemm.a = clip_rows(full_gemm.a, first, count);
        if (full_gemm.transpose_a) {
            gemm.b = clip_rows(full_gemm.b, first, count);
            gemm.c = clip_rows(full_gemm.c, group * weight_rows, weight_rows);
        } else {
            gemm.b = clip_rows(full_gemm.b, group * weight_rows, weight_rows);
            gemm.c = clip_rows(full_gemm.c, first, count);
        }
        return gemm;
    }

    /* This block's tile of the GEMM, possibly empty. Blocks are rasterized column by column within
     * RASTER_ROWS tile rows, so that concurrent blocks find both operands in the L2 cache. */
    __device__ Gemm get_block_tile() const {
        constexpr int RASTER_ROWS = 8;
        int block = static_cast<int>(blockIdx.x),
            first_row = block / (RASTER_ROWS * tile_col_count) * RASTER_ROWS;
        int raster_index = block - first_row * tile_col_count,
            raster_rows = min(RASTER_ROWS, tile_row_count - first_row);
        int tile_row = first_row + raster_index % raster_rows;
        int64_t group =
            find_lower_bound(group_count,
                             [&](int64_t g) { return get_first_tile_row(g) > tile_row; }) -
            1;
        int64_t row = (tile_row - get_first_tile_row(group)) * tile_size,
                col = raster_index / raster_rows * tile_size;
        Gemm tile = get_group_gemm(group);
        tile.c = clip_cols(clip_rows(tile.c, row, tile_size), col, tile_size);
        tile.a = full_gemm.transpose_a ? clip_cols(tile.a, row, tile_size)
                                       : clip_rows(tile.a, row, tile_size);
        tile.b = full_gemm.transpose_b ? clip_rows(tile.b, col, tile_size)
                                       : clip_cols(tile.b, col, tile_size);
        return tile;
    }
};

GroupedTiling make_tiling(Gemm full_gemm, Tensor offsets, int tile_size) {
    int64_t group_count = offsets.rows - 1,
            rows = (full_gemm.transpose_a ? full_gemm.c : full_gemm.b).rows / group_count;
    int64_t tile_row_count = full_gemm.transpose_a ? group_count * ceil_div(rows, tile_size)
                                                   : full_gemm.c.rows / tile_size + group_count;
    return {full_gemm,
            static_cast<const int32_t *>(offsets.data),
            cast_to_int(group_count),
            tile_size,
            cast_to_int(rows),
            cast_to_int(tile_row_count),
            cast_to_int(ceil_div(full_gemm.c.cols, tile_size))};
}

/* On tensor cores. Four warps take a quarter of the tile each, and while they multiply one step's
 * panels of a and b, the next step's are loaded. */
namespace tensor_core {

constexpr int TILE_SIZE = 128, WARP_TILE_SIZE = TILE_SIZE / 2, K_STEP = 64,
              BLOCK_THREADS = 4 * WARP;
constexpr int PANEL_BYTES = Tile<TILE_SIZE, K_STEP>::BYTES, SHARED_BYTES = 4 * PANEL_BYTES;

/* An operand's elements for one step, laid out as they are in global memory. */
template <bool IS_K_ALONG_ROWS> struct Panel {
    using Storage =
        Tile<IS_K_ALONG_ROWS ? K_STEP : TILE_SIZE, IS_K_ALONG_ROWS ? TILE_SIZE : K_STEP>;
    Storage tile;

    __device__ __forceinline__ void load_async(Tensor operand, int k) const {
        int row = IS_K_ALONG_ROWS ? k : 0, col = IS_K_ALONG_ROWS ? 0 : k;
        tile.template load_async<BLOCK_THREADS>(
            static_cast<const bf16 *>(operand.data) + col, operand.stride * sizeof(bf16), row,
            static_cast<int>(operand.rows), static_cast<int>(operand.cols) - col);
    }

    __device__ Operand<Storage, IS_K_ALONG_ROWS> get_operand(int first) const {
        return {tile, first};
    }
};

using WarpAccumulator = Accumulator<WARP_TILE_SIZE, WARP_TILE_SIZE>;

/* Through shared memory, so that a warp writes whole cache lines. */
__device__ __forceinline__ void write_bf16(Tensor c, const WarpAccumulator &accumulator,
                                           int first_row, int first_col) {
    constexpr int CHUNK = ACCESS_BYTES / sizeof(bf16), CHUNKS_IN_ROW = TILE_SIZE / CHUNK;
    Tile<TILE_SIZE, TILE_SIZE> staged = {to_shared_address(get_shared_memory())};
    __syncthreads();
    staged.store(accumulator, first_row, first_col);
    __syncthreads();
    int col = static_cast<int>(threadIdx.x) % CHUNKS_IN_ROW * CHUNK;
    for (int row = static_cast<int>(threadIdx.x) / CHUNKS_IN_ROW; row < c.rows && col < c.cols;
         row += BLOCK_THREADS / CHUNKS_IN_ROW)
        *reinterpret_cast<uint4 *>(&get_element<bf16>(c, row, col)) =
            *reinterpret_cast<const uint4 *>(get_shared_memory() + staged.get_offset(row, col));
}

template <bool ACCUMULATE>
__device__ __forceinline__ void write_fp32(Tensor c, const WarpAccumulator &accumulator,
                                           int first_row, int first_col) {
    using Pairs = VectorFormat<float, 2>;
    first_row += accumulator.get_lane_row();
    first_col += accumulator.get_lane_col();
#pragma unroll
    for (int r = 0; r < accumulator.LANE_ROWS; r++) {
        int row = first_row + accumulator.get_row_offset(r);
        auto is_in_bounds = [&](int i) {
            return row < c.rows && first_col + accumulator.get_col_offset(i) < c.cols;
        };
        /* A row's loads all come before its stores, so that they are in flight together. */
        FloatVector<2> previous[WarpAccumulator::LANE_COLS / 2] = {};
#pragma unroll
        for (int i = 0; i < accumulator.LANE_COLS; i += 2)
            if (ACCUMULATE && is_in_bounds(i))
                previous[i / 2] = Pairs::load(c, row, first_col + accumulator.get_col_offset(i));
#pragma unroll
        for (int i = 0; i < accumulator.LANE_COLS; i += 2)
            if (is_in_bounds(i))
                Pairs::store(c, row, first_col + accumulator.get_col_offset(i),
                             previous[i / 2] +
                                 FloatVector<2>{{accumulator(r, i), accumulator(r, i + 1)}});
    }
}

/* Only the weight's gradient has a transposed a, and only it accumulates. */
template <bool TRANSPOSE_A, bool TRANSPOSE_B>
__global__ void __launch_bounds__(BLOCK_THREADS, 2) grouped_kernel(GroupedTiling tiling) {
    Gemm tile = tiling.get_block_tile();
    int k = static_cast<int>(get_k(tile));
    if (tile.c.rows == 0 || k == 0)
        return;
    uint32_t start = to_shared_address(get_shared_memory());
    auto a = [&](int step) { return Panel<TRANSPOSE_A>{{start + step % 2 * PANEL_BYTES}}; };
    auto b = [&](int step) { return Panel<!TRANSPOSE_B>{{start + (2 + step % 2) * PANEL_BYTES}}; };
    auto load_panels = [&](int step) {
        a(step).load_async(tile.a, step * K_STEP);
        b(step).load_async(tile.b, step * K_STEP);
    };
    int first_row = get_warp_index() / 2 * WARP_TILE_SIZE,
        first_col = get_warp_index() % 2 * WARP_TILE_SIZE;
    WarpAccumulator accumulator;
    load_panels(0);
    for (int step = 0, last = (k - 1) / K_STEP; step <= last; step++) {
        wait_for_tiles();
        if (step < last)
            load_panels(step + 1);
        warp_gemm<K_STEP>(accumulator, a(step).get_operand(first_row),
                          b(step).get_operand(first_col));
    }
    if (!TRANSPOSE_A && tile.c.type == BF16)
        write_bf16(tile.c, accumulator, first_row, first_col);
    else
        write_fp32<TRANSPOSE_A>(tile.c, accumulator, first_row, first_col);
}

/* Every row must be made of whole, aligned chunks of 16 bytes. */
bool is_supported(Gemm gemm) {
    constexpr int CHUNK = ACCESS_BYTES / sizeof(bf16);
    for (Tensor tensor : {gemm.a, gemm.b, gemm.c})
        if (!is_vector_aligned(tensor, CHUNK) || tensor.cols % CHUNK != 0 ||
            tensor.stride > INT32_MAX)
            return false;
    return gemm.a.type == BF16;
}

} // namespace tensor_core

/* For any type and alignment. A thread takes every THREAD_SPAN-th row and column of the tile. */
namespace simt {

constexpr int THREAD_SPAN = 16, THREAD_TILE_SIZE = 4, TILE_SIZE = THREAD_SPAN * THREAD_TILE_SIZE,
              K_STEP = 16;
static_assert(THREAD_SPAN * THREAD_SPAN == THREADS, "the threads form a square");

/* [k][mn]. The padding spreads the stores of a transposed operand over the banks. */
using Panel = float[K_STEP][TILE_SIZE + 2];

/* Neighbouring threads read neighbouring elements. Beyond the operand there are zeros. */
__device__ void load_panel(Panel &panel, Tensor operand, bool is_k_along_rows, int64_t first_k) {
    for (int i = static_cast<int>(threadIdx.x); i < K_STEP * TILE_SIZE; i += THREADS) {
        int k = is_k_along_rows ? i / TILE_SIZE : i % K_STEP,
            mn = is_k_along_rows ? i % TILE_SIZE : i / K_STEP;
        int64_t row = is_k_along_rows ? first_k + k : mn;
        int64_t col = is_k_along_rows ? mn : first_k + k;
        bool is_in_bounds = row < operand.rows && col < operand.cols;
        panel[k][mn] = is_in_bounds ? VectorFormat<float, 1>::load_any(operand, row, col)[0] : 0;
    }
}

__global__ void grouped_kernel(GroupedTiling tiling) {
    Gemm tile = tiling.get_block_tile();
    if (tile.c.rows == 0 || get_k(tile) == 0)
        return;
    Panel &a = reinterpret_cast<Panel *>(get_shared_memory())[0];
    Panel &b = reinterpret_cast<Panel *>(get_shared_memory())[1];
    int first_row = static_cast<int>(threadIdx.x / THREAD_SPAN),
        first_col = static_cast<int>(threadIdx.x % THREAD_SPAN);
    float accumulator[THREAD_TILE_SIZE * THREAD_TILE_SIZE] = {};
    for (int64_t first = 0; first < get_k(tile); first += K_STEP) {
        load_panel(a, tile.a, tile.transpose_a, first);
        load_panel(b, tile.b, !tile.transpose_b, first);
        __syncthreads();
#pragma unroll
        for (int k = 0; k < K_STEP; k++)
#pragma unroll
            for (int i = 0; i < THREAD_TILE_SIZE * THREAD_TILE_SIZE; i++)
                accumulator[i] += a[k][first_row + i / THREAD_TILE_SIZE * THREAD_SPAN] *
                                  b[k][first_col + i % THREAD_TILE_SIZE * THREAD_SPAN];
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < THREAD_TILE_SIZE * THREAD_TILE_SIZE; i++) {
        int row = first_row + i / THREAD_TILE_SIZE * THREAD_SPAN,
            col = first_col + i % THREAD_TILE_SIZE * THREAD_SPAN;
        if (row >= tile.c.rows || col >= tile.c.cols)
            continue;
        float previous = tile.accumulate ? get_element<float>(tile.c, row, col) : 0;
        VectorFormat<float, 1>::store_any(tile.c, row, col, {{previous + accumulator[i]}});
    }
}

void warn_if_bf16(Device *device, Gemm gemm) {
    bool *has_warned = &get_gpu(device)->has_warned_simt_grouped_gemm;
    if (gemm.a.type != BF16 || *has_warned)
        return;
    *has_warned = true;
    warn("the experts' bf16 GEMMs take a much slower kernel: tensor cores need a model.dim and a "
         "rank's shard of model.moe.ffn_dim that are multiples of 8");
}

} // namespace simt

} // namespace

void cuda_grouped_gemm(Device *device, Gemm gemm, Tensor offsets) {
    auto run = [&](void (*kernel)(GroupedTiling), int tile_size, int threads, size_t shared_bytes) {
        GroupedTiling tiling = make_tiling(gemm, offsets, tile_size);
        launch(device, kernel, cast_to_int(int64_t{tiling.tile_row_count} * tiling.tile_col_count),
               threads, shared_bytes, tiling);
    };
    if (!tensor_core::is_supported(gemm)) {
        simt::warn_if_bf16(device, gemm);
        return run(simt::grouped_kernel, simt::TILE_SIZE, THREADS, 2 * sizeof(simt::Panel));
    }
    if (get_gpu(device)->is_hopper_kernel_enabled[HOPPER_GROUPED_GEMM])
        return sm90_grouped_gemm(device, gemm, offsets);
    run(gemm.transpose_a   ? tensor_core::grouped_kernel<true, false>
        : gemm.transpose_b ? tensor_core::grouped_kernel<false, true>
                           : tensor_core::grouped_kernel<false, false>,
        tensor_core::TILE_SIZE, tensor_core::BLOCK_THREADS, tensor_core::SHARED_BYTES);
}
