/* Flash attention's backward pass. With probabilities P = exp(scale Q K^T - lse):
 *
 *   dS = scale P * (dO V^T - softmax_delta)     dV += P^T dO     dK += dS^T Q     dQ += dS K
 *
 * A block that holds a tile of keys sums their dK and dV in registers, but has only a part of each
 * dQ. It adds that part with atomics, or, to be deterministic, leaves dQ to a second kernel, whose
 * blocks hold queries and recompute dS. */
#include "kernels/cuda/attention_flash.cuh"
#include "kernels/cuda/launch.cuh"

namespace {

/* Computes one query's row of P and of dS, from its lse and its softmax delta. */
struct SoftmaxBackward {
    float scale, score_shift, delta_shift;

    /* score_shift is finite even for a fully masked query, so that a masked score of -infinity
     * gives a probability of 0 and not NaN. */
    static __device__ SoftmaxBackward from_statistics(float lse, float delta, float scale) {
        return {scale, fminf(-LOG2_E * lse, FLT_MAX), -scale * delta};
    }

    /* `score` enters from Q K^T and leaves as P; `gradient` enters from dO V^T and leaves as dS. */
    __device__ __forceinline__ void apply(float &score, float &gradient) const {
        score = exp2_approx(fmaf(score, scale * LOG2_E, score_shift));
        gradient = score * fmaf(gradient, scale, delta_shift);
    }
};

/* A warp accumulator's position in one head of a gradient. Rows from `end` on are skipped. */
struct TileOffset {
    int head, row, col, end;
};

template <bool ATOMIC, int M, int N>
__device__ __forceinline__ void add_rows(float *tile, int64_t stride, int rows, int cols,
                                         const Accumulator<M, N> &accumulator) {
    float *start = tile + accumulator.get_lane_row() * stride;
#pragma unroll
    for (int r = 0; r < accumulator.LANE_ROWS;
         r++, start += accumulator.get_row_offset(1) * stride) {
        if (accumulator.get_lane_row() + accumulator.get_row_offset(r) >= rows)
            break;
        OutputRow<Accumulator<M, N>> row(start, cols);
        if (ATOMIC)
            row.add_atomically(accumulator, r);
        else
            row.add(accumulator, r);
    }
}

template <bool ATOMIC, int M, int N>
__device__ __forceinline__ void add_to_gradient(Tensor gradient, TileOffset offset,
                                                const Accumulator<M, N> &accumulator,
                                                const AttentionProblem &problem) {
    float *first = problem.get_head_pointer<float>(gradient, offset.row, offset.head) + offset.col;
    int rows = offset.end - offset.row, cols = problem.head_dim - offset.col;
    if (ATOMIC && rows >= M && cols >= N) /* with constant bounds there is no branch for each add */
        add_rows<ATOMIC>(first, gradient.stride, M, N, accumulator);
    else
        add_rows<ATOMIC>(first, gradient.stride, rows, cols, accumulator);
}

constexpr int KEY_BLOCK_THREADS = 256;

/* Partitions a (ROWS, COLS) result among a block's eight warps, ROW_WARP_COUNT along the rows. */
template <int ROWS, int COLS, int ROW_WARP_COUNT> struct WarpTiling {
    static constexpr int M = ROWS / ROW_WARP_COUNT,
                         N = COLS / (KEY_BLOCK_THREADS / WARP / ROW_WARP_COUNT);
    using WarpAccumulator = Accumulator<M, N>;
    static __device__ int get_row() { return get_warp_index() % ROW_WARP_COUNT * M; }
    static __device__ int get_col() { return get_warp_index() / ROW_WARP_COUNT * N; }
};

/* The queries that attend to the keys [first, last]: four binary searches, one per lane. */
__device__ __forceinline__ MaskBounds find_query_bounds(const AttentionProblem &problem, int first,
                                                        int last) {
    int search = get_lane_index() % 4;
    int bound = problem.find_first_query_above(search == 0 || search == 3 ? first : last,
                                               search % 2 == 0 ? AttentionProblem::HI
                                                               : AttentionProblem::LO);
    return {__shfl_sync(ALL_LANES, bound, 0), __shfl_sync(ALL_LANES, bound, 1),
            __shfl_sync(ALL_LANES, bound, 2), __shfl_sync(ALL_LANES, bound, 3)};
}

/* A tile of queries of one head. */
struct QueryTileIndex {
    int query, head;
};

/* A block that holds KEYS keys of one KV head, and streams through QUERIES queries at a time. Its
 * scores are transposed, one row per key. Queries outside the mask bounds are zeros, and so add
 * nothing. */
template <int DIM, int KEYS, int QUERIES> struct KeyBlock {
    static constexpr int THREADS = KEY_BLOCK_THREADS;
    using KeyTile = Tile<KEYS, DIM>;
    using QueryTile = Tile<QUERIES, DIM>;
    using ScoreTile = Tile<KEYS, QUERIES>;
    using ScoreTiling = WarpTiling<KEYS, QUERIES, KEYS / 32>;
    using KeyTiling = WarpTiling<KEYS, DIM, KEYS / 32>;
    using QueryTiling = WarpTiling<QUERIES, DIM, QUERIES / 32>;

    static constexpr int STATISTIC_BYTES = QUERIES * sizeof(float);
    static constexpr int SHARED_BYTES =
        2 * KeyTile::BYTES + 3 * QueryTile::BYTES + 2 * ScoreTile::BYTES + 2 * STATISTIC_BYTES;

    const AttentionGradients &gradients;
    const AttentionProblem &problem;
    int first_key;
    MaskBounds queries = find_query_bounds(problem, first_key, first_key + KEYS - 1);

    /* Q is needed from a step's first GEMM to its last, and so has two buffers. */
    KeyTile k{to_shared_address(get_shared_memory())}, v{k.end()};
    ScoreTile p{v.end()}, ds{p.end()};
    QueryTile dout{ds.end()};
    uint32_t lse = dout.end() + 2 * QueryTile::BYTES, softmax_delta = lse + STATISTIC_BYTES;

    __device__ QueryTile get_q(int buffer) const {
        return {dout.end() + buffer * QueryTile::BYTES};
    }

    __device__ __forceinline__ void load_q_async(QueryTileIndex step, int buffer) const {
        load_head_async<THREADS>(get_q(buffer), problem, problem.q, step.head, step.query,
                                 queries.end);
    }

    __device__ __forceinline__ void load_dout_and_statistics_async(QueryTileIndex step) const {
        load_head_async<THREADS>(dout, problem, gradients.dout, step.head, step.query, queries.end);
        int row = static_cast<int>(threadIdx.x), query = step.query + row;
        if (row < QUERIES) {
            cp_async_4(lse + 4 * row,
                       problem.get_statistic_pointer(gradients.lse, query, step.head),
                       query < queries.end);
            cp_async_4(softmax_delta + 4 * row,
                       problem.get_statistic_pointer(gradients.softmax_delta, query, step.head),
                       query < queries.end);
        }
    }

    __device__ __forceinline__ void apply_mask(typename ScoreTiling::WarpAccumulator &scores,
                                               int query) const {
        if (!queries.needs_mask(query, QUERIES))
            return;
        int lane_key = first_key + ScoreTiling::get_row() + scores.get_lane_row();
        int lane_query = query + ScoreTiling::get_col() + scores.get_lane_col();
#pragma unroll
        for (int c = 0; c < scores.LANE_COLS; c++) {
            int lo =
                problem.get_key_bound(lane_query + scores.get_col_offset(c), AttentionProblem::LO) -
                lane_key;
            int hi =
                problem.get_key_bound(lane_query + scores.get_col_offset(c), AttentionProblem::HI) -
                lane_key;
#pragma unroll
            for (int r = 0; r < scores.LANE_ROWS; r++)
                scores(r, c) = lo <= scores.get_row_offset(r) && scores.get_row_offset(r) < hi
                                   ? scores(r, c)
                                   : -INFINITY;
        }
    }

    __device__ __forceinline__ void compute_p_and_ds(QueryTileIndex step, int buffer) const {
        int row = ScoreTiling::get_row(), col = ScoreTiling::get_col();
        typename ScoreTiling::WarpAccumulator probabilities, dscores;
        warp_gemm<DIM>(probabilities, make_row_operand(k, row),
                       make_row_operand(get_q(buffer), col));
        apply_mask(probabilities, step.query);
        warp_gemm<DIM>(dscores, make_row_operand(v, row), make_row_operand(dout, col));
#pragma unroll
        for (int c = 0; c < probabilities.LANE_COLS; c += 2) {
            uint32_t byte_offset =
                4 * (col + probabilities.get_lane_col() + probabilities.get_col_offset(c));
            float2 lse_pair = load_shared_float2(lse + byte_offset);
            float2 delta_pair = load_shared_float2(softmax_delta + byte_offset);
            SoftmaxBackward even =
                SoftmaxBackward::from_statistics(lse_pair.x, delta_pair.x, problem.scale);
            SoftmaxBackward odd =
                SoftmaxBackward::from_statistics(lse_pair.y, delta_pair.y, problem.scale);
#pragma unroll
            for (int r = 0; r < probabilities.LANE_ROWS; r++) {
                even.apply(probabilities(r, c), dscores(r, c));
                odd.apply(probabilities(r, c + 1), dscores(r, c + 1));
            }
        }
        p.store(probabilities, row, col);
        ds.store(dscores, row, col);
    }

    __device__ __forceinline__ void add_to_dq(QueryTileIndex step) const {
        typename QueryTiling::WarpAccumulator dq;
        warp_gemm<KEYS>(dq, make_column_operand(ds, QueryTiling::get_row()),
                        make_column_operand(k, QueryTiling::get_col()));
        TileOffset offset = {step.head, step.query + QueryTiling::get_row(), QueryTiling::get_col(),
                             queries.end};
        add_to_gradient<true>(gradients.dq, offset, dq, problem);
    }
};

/* The query heads of a KV head are split, and a block processes one split for one key tile. With
 * atomics, a split is one head. Without, no two blocks may add to the same address, so there is one
 * split, or a second that adds to second_dk and second_dv. */
struct HeadSplits {
    int count, heads_per_split;
    Tensor second_dk, second_dv;
};

template <int DIM, int KEYS, int QUERIES, bool ATOMIC>
__global__ void __launch_bounds__(KEY_BLOCK_THREADS, 1)
    flash_backward_keys(AttentionGradients gradients, AttentionProblem problem,
                        TileScheduler scheduler, HeadSplits splits) {
    using Block = KeyBlock<DIM, KEYS, QUERIES>;
    using KeyTiling = typename Block::KeyTiling;
    /* Under a causal mask the first keys have the most work. */
    const Block block{gradients, problem, scheduler.get_tile() * KEYS};
    if (scheduler.is_idle() || block.queries.is_empty())
        return;
    int kv_head = scheduler.get_head() / splits.count, split = scheduler.get_head() % splits.count;
    int first_head = kv_head * problem.group_size + split * splits.heads_per_split;
    int end_head = min(first_head + splits.heads_per_split, (kv_head + 1) * problem.group_size);
    load_head_async<Block::THREADS>(block.k, problem, problem.k, kv_head, block.first_key,
                                    problem.keys);
    load_head_async<Block::THREADS>(block.v, problem, problem.v, kv_head, block.first_key,
                                    problem.keys);

    /* In descending query order, so that a document's blocks read the same queries concurrently. */
    int last_tile = (block.queries.end - 1 - block.queries.first) / QUERIES;
    QueryTileIndex step = {block.queries.first + last_tile * QUERIES, first_head};
    block.load_q_async(step, 0);
    block.load_dout_and_statistics_async(step);

    typename KeyTiling::WarpAccumulator dk, dv;
    for (int buffer = 0; step.query >= block.queries.first; buffer ^= 1) {
        QueryTileIndex next = ATOMIC || step.head + 1 == end_head
                                  ? QueryTileIndex{step.query - QUERIES, first_head}
                                  : QueryTileIndex{step.query, step.head + 1};
        bool has_next = next.query >= block.queries.first;
        wait_for_tiles();
        if (has_next)
            block.load_q_async(next, buffer ^ 1);
        block.compute_p_and_ds(step, buffer);
        __syncthreads();
        warp_gemm<QUERIES>(dv, make_row_operand(block.p, KeyTiling::get_row()),
                           make_column_operand(block.dout, KeyTiling::get_col()));
        __syncthreads(); /* dO has one buffer, which is now free */
        if (has_next)
            block.load_dout_and_statistics_async(next);
        if (ATOMIC)
            block.add_to_dq(step);
        warp_gemm<QUERIES>(dk, make_row_operand(block.ds, KeyTiling::get_row()),
                           make_column_operand(block.get_q(buffer), KeyTiling::get_col()));
        step = next;
    }
    TileOffset offset = {kv_head, block.first_key + KeyTiling::get_row(), KeyTiling::get_col(),
                         problem.keys};
    bool is_second_split = !ATOMIC && split == 1;
    add_to_gradient<ATOMIC>(is_second_split ? splits.second_dk : gradients.dk, offset, dk, problem);
    add_to_gradient<ATOMIC>(is_second_split ? splits.second_dv : gradients.dv, offset, dv, problem);
}

/* dQ alone. As in the forward pass, one of K and V is loaded while the other is multiplied. */
template <int DIM, int KEYS>
__global__ void __launch_bounds__(QueryBlock::THREADS, 2)
    flash_backward_queries(AttentionGradients gradients, AttentionProblem problem,
                           TileScheduler scheduler) {
    constexpr int ROWS = QueryBlock::WARP_QUERIES;
    QueryBlock block(problem, scheduler);
    if (scheduler.is_idle() || block.keys.is_empty())
        return;
    Tile<QueryBlock::QUERIES, DIM> q{to_shared_address(get_shared_memory())}, dout{q.end()};
    Tile<KEYS, DIM> k{dout.end()}, v{k.end()};
    block.load_queries_async(q, problem, problem.q);
    block.load_queries_async(dout, problem, gradients.dout);
    block.load_keys_async(v, problem, problem.v, block.keys.first);

    Accumulator<ROWS, DIM> dq;
    SoftmaxBackward softmax[ROWS / 8];
#pragma unroll
    for (int r = 0; r < dq.LANE_ROWS; r++) {
        int query = min(block.get_warp_first_query() + dq.get_lane_row() + dq.get_row_offset(r),
                        problem.queries - 1);
        softmax[r] = SoftmaxBackward::from_statistics(
            *problem.get_statistic_pointer(gradients.lse, query, block.head),
            *problem.get_statistic_pointer(gradients.softmax_delta, query, block.head),
            problem.scale);
    }
    for (int key = block.keys.first; key < block.keys.end; key += KEYS) {
        wait_for_tiles();
        block.load_keys_async(k, problem, problem.k, key);
        Accumulator<ROWS, KEYS> scores, dscores;
        warp_gemm<DIM>(dscores, make_row_operand(dout, block.get_warp_row()), make_row_operand(v));

        wait_for_tiles();
        if (key + KEYS < block.keys.end)
            block.load_keys_async(v, problem, problem.v, key + KEYS);
        warp_gemm<DIM>(scores, make_row_operand(q, block.get_warp_row()), make_row_operand(k));
        block.apply_mask(scores, problem, key);
#pragma unroll
        for (int r = 0; r < scores.LANE_ROWS; r++)
#pragma unroll
            for (int c = 0; c < scores.LANE_COLS; c++)
                softmax[r].apply(scores(r, c), dscores(r, c));
        warp_gemm<KEYS>(dq, dscores, make_column_operand(k));
    }
    add_to_gradient<false>(
        gradients.dq, {block.head, block.get_warp_first_query(), 0, problem.queries}, dq, problem);
}

/* Under a causal mask the longest block has twice the mean work, so full utilization needs two
 * blocks per multiprocessor. With fewer, a second split saves more than its reduction costs. */
HeadSplits split_heads(const Device *device, const AttentionProblem &problem, int64_t blocks) {
    if (!device->deterministic)
        return {problem.group_size, 1, {}, {}};
    Tensor split_gradients =
        make_tensor_view(device->workspace, FP32, 2 * problem.k.rows, problem.k.cols);
    if (problem.group_size == 1 || blocks >= 2 * int64_t{get_gpu(device)->multiprocessor_count} ||
        get_tensor_bytes(split_gradients) > device->workspace_bytes)
        return {1, problem.group_size, {}, {}};
    return {2, (problem.group_size + 1) / 2, slice_tensor(split_gradients, 2, 0),
            slice_tensor(split_gradients, 2, 1)};
}

template <int DIM, int KEYS, int QUERIES>
void launch_dk_dv(Device *device, const AttentionGradients &gradients,
                  const AttentionProblem &problem) {
    bool uses_atomics = !device->deterministic;
    int64_t tiles = ceil_div(problem.keys, KEYS);
    int kv_heads = problem.heads / problem.group_size;
    HeadSplits splits = split_heads(device, problem, tiles * kv_heads);
    /* A block streams through Q and dO, and with atomics through dQ. */
    int64_t element_bytes = 2 * get_dtype_bytes(BF16) + (uses_atomics ? get_dtype_bytes(FP32) : 0);
    TileScheduler scheduler(tiles, kv_heads * splits.count, 1,
                            element_bytes * problem.queries * problem.head_dim *
                                splits.heads_per_split);
    if (splits.second_dk.data) {
        fill_tensor(device, splits.second_dk, 0);
        fill_tensor(device, splits.second_dv, 0);
    }
    launch(device,
           uses_atomics ? flash_backward_keys<DIM, KEYS, QUERIES, true>
                        : flash_backward_keys<DIM, KEYS, QUERIES, false>,
           scheduler.get_grid(), KEY_BLOCK_THREADS, KeyBlock<DIM, KEYS, QUERIES>::SHARED_BYTES,
           gradients, problem, scheduler, splits);
    if (splits.second_dk.data) {
        add_tensors(device, gradients.dk, gradients.dk, splits.second_dk);
        add_tensors(device, gradients.dv, gradients.dv, splits.second_dv);
    }
}

template <int DIM, int KEYS>
void launch_dq(Device *device, const AttentionGradients &gradients,
               const AttentionProblem &problem) {
    TileScheduler scheduler = QueryBlock::make_scheduler(problem);
    launch(device, flash_backward_queries<DIM, KEYS>, scheduler.get_grid(), QueryBlock::THREADS,
           2 * Tile<QueryBlock::QUERIES + KEYS, DIM>::BYTES, gradients, problem, scheduler);
}

/* A small head size allows longer tiles. A GPU with 99 KiB per block needs shorter ones. */
template <int DIM>
void launch_backward(Device *device, const AttentionGradients &gradients,
                     const AttentionProblem &problem) {
    constexpr int TILE_LENGTH = DIM == 64 ? 128 : 64;
    if (KeyBlock<DIM, 128, TILE_LENGTH>::SHARED_BYTES <= get_gpu(device)->shared_bytes)
        launch_dk_dv<DIM, 128, TILE_LENGTH>(device, gradients, problem);
    else
        launch_dk_dv<DIM, TILE_LENGTH, 64>(device, gradients, problem);
    if (device->deterministic)
        launch_dq<DIM, TILE_LENGTH / 2>(device, gradients, problem);
}

} // namespace

void flash_attention_backward(Device *device, AttentionGradients gradients,
                              AttentionParams attention) {
    AttentionProblem problem(attention);
    if (problem.head_dim <= 64)
        launch_backward<64>(device, gradients, problem);
    else
        launch_backward<128>(device, gradients, problem);
}
