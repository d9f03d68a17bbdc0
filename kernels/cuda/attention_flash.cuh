/* Shared by the portable flash attention kernels: tile scheduling, mask bounds, and loads from and
 * stores to global memory. */
#pragma once

#include "kernels/cuda/attention_kernels.cuh"
#include "kernels/cuda/tiles.cuh"

#include <float.h>

/* The softmax uses base 2, because exp2 is one instruction. */
constexpr float LOG2_E = 1.44269504088896341F, LN_2 = 0.693147180559945309F;

/* Assigns (tile, head) to blocks, which start in index order. The head index varies fastest, so
 * that the longest tiles of many heads start first, but only within a section: few enough heads
 * that the data which their blocks read stays in the L2 cache. A section's size is a power of 2,
 * because a division would need more registers, so the last section may have idle blocks. */
struct TileScheduler {
    int tile_count, head_count, section_bits = 0;

    /* Each `group_size` consecutive heads read the same `streamed_bytes`. */
    TileScheduler(int64_t tiles, int heads, int group_size, int64_t streamed_bytes)
        : tile_count(cast_to_int(tiles)), head_count(heads) {
        constexpr int64_t L2_BUDGET_BYTES = 32 << 20;
        int64_t cached_heads = group_size * max64(1, L2_BUDGET_BYTES / streamed_bytes);
        while (1 << section_bits < heads && 2 << section_bits <= cached_heads)
            section_bits++;
    }

    dim3 get_grid() const {
        return dim3(cast_to_int(int64_t{tile_count} << section_bits),
                    cast_to_int(ceil_div(head_count, 1 << section_bits)));
    }

    __device__ int get_tile() const { return static_cast<int>(blockIdx.x >> section_bits); }

    __device__ int get_head() const {
        return static_cast<int>((blockIdx.y << section_bits) +
                                (blockIdx.x & ((1U << section_bits) - 1)));
    }

    __device__ bool is_idle() const { return get_head() >= head_count; }
};

/* The range that a block's tile attends: keys for a query tile, or queries for a key tile. */
struct MaskBounds {
    int first, end;           /* every pair outside is masked */
    int full_first, full_end; /* no pair inside is masked */

    __device__ bool is_empty() const { return first >= end; }

    __device__ bool needs_mask(int start, int count) const {
        return start < full_first || start > full_end - count;
    }
};

/* Starts to fill `tile` with one head of the rows [first, end), and zeros beyond them. */
template <int THREADS, class T>
__device__ __forceinline__ void load_head_async(T tile, const AttentionProblem &problem,
                                                const Tensor &tensor, int head, int first,
                                                int end) {
    tile.template load_async<THREADS>(problem.get_head_pointer<const bf16>(tensor, 0, head),
                                      static_cast<uint32_t>(tensor.stride * sizeof(bf16)), first,
                                      end, problem.head_dim);
}

/* A block of four warps that holds a tile of queries of one head, and streams through their keys.
 * Each warp has separate queries, so that a softmax never crosses warps. */
struct QueryBlock {
    static constexpr int THREADS = 128, QUERIES = 128, WARP_QUERIES = 32;
    int head, kv_head, first;
    MaskBounds keys;

    static TileScheduler make_scheduler(const AttentionProblem &problem) {
        int64_t key_value_bytes = 2 * get_dtype_bytes(BF16) * problem.keys * problem.head_dim;
        return {ceil_div(problem.queries, QUERIES), problem.heads, problem.group_size,
                key_value_bytes};
    }

    /* Under a causal mask the last queries have the most work. */
    __device__ QueryBlock(const AttentionProblem &problem, const TileScheduler &scheduler)
        : head(scheduler.get_head()), kv_head(head / problem.group_size),
          first((scheduler.tile_count - 1 - scheduler.get_tile()) * QUERIES) {
        int last = first + QUERIES - 1;
        keys = {problem.get_key_bound(first, AttentionProblem::LO),
                problem.get_key_bound(last, AttentionProblem::HI),
                problem.get_key_bound(last, AttentionProblem::LO),
                problem.get_key_bound(first, AttentionProblem::HI)};
    }

    static __device__ int get_warp_row() { return get_warp_index() * WARP_QUERIES; }
    __device__ int get_warp_first_query() const { return first + get_warp_row(); }

    template <class T>
    __device__ __forceinline__ void load_queries_async(T tile, const AttentionProblem &problem,
                                                       const Tensor &tensor) const {
        load_head_async<THREADS>(tile, problem, tensor, head, first, problem.queries);
    }

    template <class T>
    __device__ __forceinline__ void load_keys_async(T tile, const AttentionProblem &problem,
                                                    const Tensor &tensor, int key) const {
        load_head_async<THREADS>(tile, problem, tensor, kv_head, key, keys.end);
    }

    /* Sets a warp's masked scores to -infinity. Column 0 of `scores` is key index `key`. */
    template <int KEYS>
    __device__ __forceinline__ void apply_mask(Accumulator<WARP_QUERIES, KEYS> &scores,
                                               const AttentionProblem &problem, int key) const {
        if (!keys.needs_mask(key, KEYS))
            return;
        int lane_key = key + scores.get_lane_col();
#pragma unroll
        for (int r = 0; r < scores.LANE_ROWS; r++) {
            int query = get_warp_first_query() + scores.get_lane_row() + scores.get_row_offset(r);
            int lo = problem.get_key_bound(query, AttentionProblem::LO) - lane_key;
            int hi = problem.get_key_bound(query, AttentionProblem::HI) - lane_key;
#pragma unroll
            for (int c = 0; c < scores.LANE_COLS; c++)
                scores(r, c) = lo <= scores.get_col_offset(c) && scores.get_col_offset(c) < hi
                                   ? scores(r, c)
                                   : -INFINITY;
        }
    }
};

/* A lane's elements in one fp32 row of a result. The row ends at `cols`, a multiple of 8. */
template <class S> struct OutputRow {
    float2 *pairs;
    int cols;

    __device__ __forceinline__ OutputRow(float *row, int row_cols)
        : pairs(reinterpret_cast<float2 *>(row + S::get_lane_col())), cols(row_cols) {}

    /* Row r of `accumulator` += weight * row. */
    __device__ __forceinline__ void add_to(S &accumulator, int r, float weight) const {
#pragma unroll
        for (int c = 0; c < S::LANE_COLS; c += 2) {
            float2 pair = S::get_col_offset(c) < cols ? pairs[S::get_col_offset(c) / 2] : float2{};
            accumulator(r, c) += weight * pair.x;
            accumulator(r, c + 1) += weight * pair.y;
        }
    }

    /* row = row r of `accumulator`. */
    __device__ __forceinline__ void store(const S &accumulator, int r) const {
#pragma unroll
        for (int c = 0; c < S::LANE_COLS; c += 2)
            if (S::get_col_offset(c) < cols)
                pairs[S::get_col_offset(c) / 2] = float2{accumulator(r, c), accumulator(r, c + 1)};
    }

    /* row += row r of `accumulator`. All the loads precede the first store, so their latencies
     * overlap. */
    __device__ __forceinline__ void add(S accumulator, int r) const {
        add_to(accumulator, r, 1);
        store(accumulator, r);
    }

    __device__ __forceinline__ void add_atomically(const S &accumulator, int r) const {
#pragma unroll
        for (int c = 0; c < S::LANE_COLS; c += 2)
            if (S::get_col_offset(c) < cols)
                red_add_float2(&pairs[S::get_col_offset(c) / 2].x, accumulator(r, c),
                               accumulator(r, c + 1));
    }
};
