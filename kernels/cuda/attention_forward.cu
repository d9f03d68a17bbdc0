/* Flash attention's forward pass. A block keeps its queries in shared memory and its output in
 * registers. Keys and values have a buffer each: one is loaded while the other is multiplied. */
#include "kernels/cuda/attention_flash.cuh"
#include "kernels/cuda/launch.cuh"

namespace {

constexpr int ROWS = QueryBlock::WARP_QUERIES;

/* The online softmax of a warp's queries. A probability is exp2(scale * score - row_max). */
struct OnlineSoftmax {
    static constexpr int LANE_ROWS = ROWS / 8;
    float row_max[LANE_ROWS]; /* initially finite, so that masked scores never give NaN */
    float row_sum[LANE_ROWS]; /* over this lane's columns only */

    __device__ __forceinline__ OnlineSoftmax() {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            row_max[r] = -FLT_MAX;
            row_sum[r] = 0;
        }
    }

    /* Updates `row_max` from `scores`, and rescales `row_sum` and `accumulator` by exp2(old_max -
     * new_max). After the first few tiles, `row_max` seldom increases. */
    template <int KEYS, int DIM>
    __device__ __forceinline__ void update_row_max(const Accumulator<ROWS, KEYS> &scores,
                                                   float scale,
                                                   Accumulator<ROWS, DIM> &accumulator) {
        float tile_max[LANE_ROWS];
        bool has_increased = false;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            tile_max[r] = scores(r, 0);
#pragma unroll
            for (int c = 1; c < scores.LANE_COLS; c++)
                tile_max[r] = fmaxf(tile_max[r], scores(r, c));
            tile_max[r] = fmaxf(tile_max[r], __shfl_xor_sync(ALL_LANES, tile_max[r], 1));
            tile_max[r] = fmaxf(tile_max[r], __shfl_xor_sync(ALL_LANES, tile_max[r], 2)) * scale;
            has_increased |= tile_max[r] > row_max[r];
        }
        if (!has_increased)
            return;
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++) {
            float new_max = fmaxf(row_max[r], tile_max[r]),
                  correction = exp2_approx(row_max[r] - new_max);
            row_max[r] = new_max;
            row_sum[r] *= correction;
#pragma unroll
            for (int c = 0; c < accumulator.LANE_COLS; c++)
                accumulator(r, c) *= correction;
        }
    }

    /* Replaces `scores` by unnormalized probabilities, and adds them to `row_sum`. */
    template <int KEYS>
    __device__ __forceinline__ void compute_probabilities(Accumulator<ROWS, KEYS> &scores,
                                                          float scale) {
#pragma unroll
        for (int c = 0; c < scores.LANE_COLS; c++) {
#pragma unroll
            for (int r = 0; r < LANE_ROWS; r++) {
                scores(r, c) = exp2_approx(fmaf(scores(r, c), scale, -row_max[r]));
                row_sum[r] += scores(r, c);
            }
        }
    }
};

/* row = row r of `accumulator`, rounded. The row ends at `cols`, a multiple of 8. */
template <class S>
__device__ __forceinline__ void store_bf16_row(bf16 *row, int cols, const S &accumulator, int r) {
    uint32_t *pairs = reinterpret_cast<uint32_t *>(row + S::get_lane_col());
#pragma unroll
    for (int c = 0; c < S::LANE_COLS; c += 2)
        if (S::get_col_offset(c) < cols)
            pairs[S::get_col_offset(c) / 2] = accumulator.pack_pair(r, c);
}

/* Normalizes `accumulator`, merges it with earlier blocks' output, and stores the result. */
template <bool HAS_OUT, int DIM>
__device__ __forceinline__ void
merge_attention_output(const AttentionOutput &output, Accumulator<ROWS, DIM> &accumulator,
                       const OnlineSoftmax &softmax, const QueryBlock &block,
                       const AttentionProblem &problem) {
    bool writes_every_query = output.is_first || HAS_OUT;
#pragma unroll
    for (int r = 0; r < accumulator.LANE_ROWS; r++) {
        int query = block.get_warp_first_query() + accumulator.get_lane_row() +
                    accumulator.get_row_offset(r);
        float row_sum = softmax.row_sum[r];
        row_sum += __shfl_xor_sync(ALL_LANES, row_sum, 1);
        row_sum += __shfl_xor_sync(ALL_LANES, row_sum, 2);
        bool is_updated = query < problem.queries && (row_sum != 0 || writes_every_query);
        float old_lse = is_updated ? problem.load_previous_lse(output, query, block.head) : 0;
        __syncwarp(); /* four lanes read what one of them overwrites */
        if (!is_updated)
            continue;
        SoftmaxMerge merge = compute_softmax_merge(old_lse, softmax.row_max[r] * LN_2, row_sum);
        if (accumulator.get_lane_col() == 0)
            *problem.get_statistic_pointer(output.lse, query, block.head) = merge.lse;
        auto get_partial_row = [&] {
            return OutputRow<Accumulator<ROWS, DIM>>(
                problem.get_head_pointer<float>(output.partial, query, block.head),
                problem.head_dim);
        };
#pragma unroll
        for (int c = 0; c < accumulator.LANE_COLS; c++)
            accumulator(r, c) *= merge.new_weight;
        if (merge.old_weight != 0)
            get_partial_row().add_to(accumulator, r, merge.old_weight);
        if (HAS_OUT)
            store_bf16_row(problem.get_head_pointer<bf16>(output.out, query, block.head),
                           problem.head_dim, accumulator, r);
        else
            get_partial_row().store(accumulator, r);
    }
}

/* HAS_OUT: whether output.out is present. As a run-time branch it makes ptxas spill for sm_80. */
template <int DIM, int KEYS, bool HAS_OUT>
__global__ void __launch_bounds__(QueryBlock::THREADS, 2)
    flash_forward(AttentionOutput output, AttentionProblem problem, TileScheduler scheduler) {
    QueryBlock block(problem, scheduler);
    if (scheduler.is_idle())
        return;
    OnlineSoftmax softmax;
    Accumulator<ROWS, DIM> accumulator;
    if (block.keys.is_empty())
        return merge_attention_output<HAS_OUT>(output, accumulator, softmax, block, problem);

    Tile<QueryBlock::QUERIES, DIM> q{to_shared_address(get_shared_memory())};
    Tile<KEYS, DIM> k{q.end()}, v{k.end()};
    block.load_queries_async(q, problem, problem.q);
    block.load_keys_async(k, problem, problem.k, block.keys.first);
    for (int key = block.keys.first; key < block.keys.end; key += KEYS) {
        wait_for_tiles();
        block.load_keys_async(v, problem, problem.v, key);
        Accumulator<ROWS, KEYS> scores;
        warp_gemm<DIM>(scores, make_row_operand(q, block.get_warp_row()), make_row_operand(k));
        block.apply_mask(scores, problem, key);

        wait_for_tiles();
        if (key + KEYS < block.keys.end)
            block.load_keys_async(k, problem, problem.k, key + KEYS);
        softmax.update_row_max(scores, problem.scale * LOG2_E, accumulator);
        softmax.compute_probabilities(scores, problem.scale * LOG2_E);
        warp_gemm<KEYS>(accumulator, scores, make_column_operand(v));
    }
    merge_attention_output<HAS_OUT>(output, accumulator, softmax, block, problem);
}

template <int DIM, int KEYS>
void launch_forward(Device *device, AttentionOutput output, const AttentionProblem &problem) {
    auto kernel =
        output.out.data ? flash_forward<DIM, KEYS, true> : flash_forward<DIM, KEYS, false>;
    TileScheduler scheduler = QueryBlock::make_scheduler(problem);
    launch(device, kernel, scheduler.get_grid(), QueryBlock::THREADS,
           Tile<QueryBlock::QUERIES + 2 * KEYS, DIM>::BYTES, output, problem, scheduler);
}

} // namespace

void flash_attention_forward(Device *device, AttentionOutput output, AttentionParams attention) {
    AttentionProblem problem(attention);
    if (problem.head_dim <= 64)
        launch_forward<64, 128>(device, output, problem);
    else
        launch_forward<128, 64>(device, output, problem);
}
