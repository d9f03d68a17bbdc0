/* Attention's forward pass. A work item is 128 queries of one head. One thread loads tiles by TMA.
 * The two consumer warpgroups hold 64 queries each and alternate on the tensor cores, so that one's
 * softmax overlaps the other's GEMMs. */
#include "kernels/cuda/sm90.cuh"
#include "kernels/cuda/sm90/online_softmax.cuh"
#include "kernels/cuda/sm90/scheduler.cuh"
#include "kernels/cuda/sm90/tensor_map.cuh"
#include "kernels/cuda/sm90/tile.cuh"

namespace {

struct ForwardParams {
    CUtensorMap q, k, v;
    const ForwardTile *tiles;
    const int2 *key_ranges;
    int *item_counter; /* 0 at launch */
    float *lse, *partial;
    bf16 *out; /* optional */
    int64_t partial_stride, out_stride;
    WaitTimeout timeout;
    int item_count, heads, group_size;
    float scale_log2;
    bool is_first;
};

/* A ForwardTile for one head. A key_tile_count of 0 ends the kernel. */
struct ForwardItem {
    int key_tile_count, key_first, query_first, query_end, unmasked_first, unmasked_end;
    int head, kv_head;
};

template <int DIM> struct ForwardShared {
    using Tile = SharedTile<KEY_TILE_ROWS, DIM>;
    static constexpr int STAGING = 5 * Tile::BYTES;
    static constexpr int BARRIERS = STAGING + CONSUMER_WARP_COUNT * WarpStaging::BYTES;
    static constexpr int BYTES = BARRIERS + 256;
    uint32_t base;
    const WaitTimeout &timeout;

    __device__ Tile get_q() const { return {base}; }
    __device__ Tile get_k(uint32_t use) const { return {base + (1 + use % 2) * Tile::BYTES}; }
    __device__ Tile get_v(uint32_t use) const { return {base + (3 + use % 2) * Tile::BYTES}; }
    __device__ WarpStaging get_staging(int warp) const {
        return {base + STAGING + warp * WarpStaging::BYTES};
    }
    __device__ Pipeline<1> get_q_pipeline() const { return {base + BARRIERS, timeout}; }
    __device__ Pipeline<2> get_k_pipeline() const { return {base + BARRIERS + 32, timeout}; }
    __device__ Pipeline<2> get_v_pipeline() const { return {base + BARRIERS + 64, timeout}; }
    __device__ PingPong get_ping_pong() const { return {base + BARRIERS + 96, timeout}; }
    __device__ WorkQueue<ForwardItem> get_queue() const {
        return {{base + BARRIERS + 128, timeout}};
    }
};

/* The producer. */

template <int DIM> __device__ __forceinline__ ForwardItem claim_item(const ForwardParams &p) {
    int index = atomicAdd(p.item_counter, 1);
    if (index >= p.item_count)
        return {};
    TileRange segment = p.tiles[index / p.heads].segment;
    int cached_kv_heads = count_cached_heads(p.tiles[segment.first].key_tile_count,
                                             2 * ForwardShared<DIM>::Tile::BYTES);
    auto [tile_index, head] = decode_item(index - segment.first * p.heads, segment, p.heads,
                                          cached_kv_heads * p.group_size);
    ForwardTile tile = p.tiles[tile_index];
    return {tile.key_tile_count,
            tile.key_first,
            tile.query_first,
            tile.query_end,
            tile.unmasked_first,
            tile.unmasked_end,
            head,
            head / p.group_size};
}

template <int DIM>
__device__ __forceinline__ void run_producer(const ForwardParams &p, ForwardShared<DIM> shared) {
    auto load = [](auto tile, auto pipeline, uint32_t use, const CUtensorMap &map, int row,
                   int head) {
        tma_load(tile.address, &map, {0, row, head * (DIM / PANEL_COLUMNS)},
                 pipeline.begin_loads(use, tile.BYTES));
    };
    for (uint32_t item_use = 0, use = 0;; item_use++) {
        const ForwardItem item = claim_item<DIM>(p);
        shared.get_queue().send(item_use, item);
        if (item.key_tile_count == 0)
            return;
        int key = item.key_first;
        load(shared.get_q(), shared.get_q_pipeline(), item_use, p.q, item.query_first, item.head);
        load(shared.get_k(use), shared.get_k_pipeline(), use, p.k, key, item.kv_head);
        for (int tile = 1; tile <= item.key_tile_count; tile++, use++, key += KEY_TILE_ROWS) {
            if (tile < item.key_tile_count)
                load(shared.get_k(use + 1), shared.get_k_pipeline(), use + 1, p.k,
                     key + KEY_TILE_ROWS, item.kv_head);
            load(shared.get_v(use), shared.get_v_pipeline(), use, p.v, key, item.kv_head);
        }
    }
}

/* The consumers. A lane holds parts of the rows lane / 4 and lane / 4 + 8 of its warp's 16. */

/* A lane's columns of a key tile are 8 j + c, from its first, for c < 2. Returns a word with bit
 * 2 j + c set for each of them that is at least `bound`. */
__device__ __forceinline__ uint32_t get_columns_from(int bound) {
    bound = max(0, min(bound, KEY_TILE_ROWS));
    return static_cast<uint32_t>(uint64_t{0xffffffff} << (bound / 8 * 2 + min(bound % 8, 2)));
}

__device__ __forceinline__ void apply_mask(Scores &scores, const int2 (&key_ranges)[2],
                                           int key_first) {
    const int lane_key = key_first + get_lane_index() % 4 * 2;
#pragma unroll
    for (int r = 0; r < 2; r++) {
        uint32_t visible = get_columns_from(key_ranges[r].x - lane_key) &
                           ~get_columns_from(key_ranges[r].y - lane_key);
#pragma unroll
        for (int bit = 0; bit < SCORE_COUNT / 2; bit++)
            if (!(visible & 1U << bit))
                scores[bit / 2 * 4 + 2 * r + bit % 2] = -INFINITY;
    }
}

/* Normalises the output, merges it with that of earlier key blocks, and stores lse. */
template <int DIM>
__device__ __forceinline__ void normalize_output(const ForwardParams &p, const ForwardItem &item,
                                                 int first_query, float (&output)[DIM / 2],
                                                 const OnlineSoftmax &softmax) {
    const int lane = read_lane_index();
#pragma unroll
    for (int r = 0; r < 2; r++) {
        int64_t query = first_query + 8 * r + lane / 4;
        float *lse = p.lse + query * p.heads + item.head;
        bool is_valid = query < item.query_end;
        SoftmaxMerge merge = softmax.merge(r, is_valid && !p.is_first ? *lse : -INFINITY);
        __syncwarp(); /* four lanes have read the lse that one of them overwrites */
        if (is_valid && lane % 4 == 0)
            *lse = merge.lse;
#pragma unroll
        for (int i = 0; i < DIM / 4; i++)
            output[i / 2 * 4 + 2 * r + i % 2] *= merge.new_weight;
        if (merge.old_weight == 0)
            continue;
        auto *partial = reinterpret_cast<const float2 *>(p.partial + query * p.partial_stride +
                                                         item.head * DIM);
#pragma unroll
        for (int j = 0; j < DIM / 8; j++) {
            float2 old = partial[4 * j + lane % 4];
            output[4 * j + 2 * r] += merge.old_weight * old.x;
            output[4 * j + 2 * r + 1] += merge.old_weight * old.y;
        }
    }
}

template <int DIM> struct Consumer {
    const ForwardParams &p;
    const ForwardShared<DIM> shared;
    const int warp;
    uint32_t use = 0;  /* of the K and V pipelines */
    uint32_t turn = 0; /* of the ping-pong */

    /* The state of one work item. */
    struct Rows {
        const ForwardItem &item;
        int2 key_ranges[2];
        uint32_t q[DIM / WGMMA_K][4], probabilities[KEY_TILE_ROWS / WGMMA_K][4];
        OnlineSoftmax softmax;
        float output[DIM / 2];
    };

    __device__ __forceinline__ void load_queries(Rows &rows, uint32_t item_use) const {
        const int lane = get_lane_index(), first_row = WARP_ROWS * warp;
#pragma unroll
        for (int r = 0; r < 2; r++)
            rows.key_ranges[r] = p.key_ranges[min(
                rows.item.query_first + first_row + 8 * r + lane / 4, rows.item.query_end - 1)];
        shared.get_q_pipeline().wait_full(item_use);
        if constexpr (FORWARD_KEEPS_Q_IN_REGISTERS) {
#pragma unroll
            for (int step = 0; step < DIM / WGMMA_K; step++)
                ldmatrix_x4(rows.q[step], shared.get_q().get_chunk_address(first_row + lane % 16,
                                                                           2 * step + lane / 16));
        }
    }

    __device__ __forceinline__ void start_scores(Scores &scores, Rows &rows, uint32_t k_use) const {
        if (FORWARD_KEEPS_Q_IN_REGISTERS)
            start_gemm<K_MAJOR>(scores, rows.q, shared.get_k(k_use), false);
        else
            start_gemm<K_MAJOR>(scores, shared.get_q(), warp / WARPGROUP_WARPS * WGMMA_M,
                                shared.get_k(k_use));
    }

    /* Replaces key tile `tile`'s scores by probabilities. Returns OnlineSoftmax::update's result.
     */
    __device__ __forceinline__ bool apply_softmax(Scores &scores, Rows &rows, int tile) const {
        pin_registers(scores);
        if (tile < rows.item.unmasked_first || tile >= rows.item.unmasked_end)
            apply_mask(scores, rows.key_ranges, rows.item.key_first + tile * KEY_TILE_ROWS);
        return rows.softmax.update(scores, p.scale_log2);
    }

    __device__ __forceinline__ void start_output(Rows &rows) const {
        shared.get_v_pipeline().wait_full(use);
        start_gemm<MN_MAJOR>(rows.output, rows.probabilities, shared.get_v(use), true);
    }

    __device__ __forceinline__ void finish_output(Rows &rows) {
        wgmma_wait<0>();
        pin_registers(rows.output);
        shared.get_v_pipeline().release(use++);
    }

    __device__ __forceinline__ void process_first_tile(Rows &rows, uint32_t item_use) const {
        Scores scores;
        shared.get_k_pipeline().wait_full(use);
        start_scores(scores, rows, use);
        wgmma_wait<0>();
        if (FORWARD_KEEPS_Q_IN_REGISTERS)
            shared.get_q_pipeline().release(item_use);
        shared.get_k_pipeline().release(use);
        apply_softmax(scores, rows, 0);
        round_to_fragments(rows.probabilities, scores);
    }

    /* The scores and softmax of `tile`, while the previous tile's values are added. */
    __device__ __forceinline__ void process_tile(Rows &rows, int tile) {
        Scores scores;
        shared.get_k_pipeline().wait_full(use + 1);
        if (FORWARD_USES_PING_PONG)
            shared.get_ping_pong().begin_turn(warp / WARPGROUP_WARPS, turn++);
        start_scores(scores, rows, use + 1);
        start_output(rows);
        if (FORWARD_USES_PING_PONG)
            shared.get_ping_pong().end_turn(warp / WARPGROUP_WARPS);
        wgmma_wait<1>();
        shared.get_k_pipeline().release(use + 1);
        bool needs_rescale = apply_softmax(scores, rows, tile);
        pin_registers(scores);
        /* This phase is already complete, and no sum is negative. */
        if (FORWARD_DELAYS_WGMMA_WAIT)
            shared.get_v_pipeline().wait_full(
                use + 2 * (rows.softmax.row_sum[0] + rows.softmax.row_sum[1] < 0));
        finish_output(rows);
        round_to_fragments(rows.probabilities, scores);
        if (needs_rescale)
            rows.softmax.rescale(rows.output);
    }

    __device__ __forceinline__ void store_output(Rows &rows) const {
        const ForwardItem &item = rows.item;
        const int query = item.query_first + WARP_ROWS * warp, row_count = item.query_end - query;
        normalize_output<DIM>(p, item, query, rows.output, rows.softmax);
        if (p.out)
            store_accumulators(
                {p.out + query * p.out_stride + item.head * DIM, p.out_stride, row_count, DIM},
                rows.output, shared.get_staging(warp));
        else
            store_accumulators<false>({p.partial + query * p.partial_stride + item.head * DIM,
                                       p.partial_stride, row_count, DIM},
                                      rows.output);
    }

    __device__ __forceinline__ void run() {
        for (uint32_t item_use = 0;; item_use++) {
            const ForwardItem item = shared.get_queue().receive(item_use);
            if (item.key_tile_count == 0)
                return;
            Rows rows = {item, {}, {}, {}, {}, {}};
            load_queries(rows, item_use);
            process_first_tile(rows, item_use);
#pragma unroll 1
            for (int tile = 1; tile < item.key_tile_count; tile++)
                process_tile(rows, tile);
            if (!FORWARD_KEEPS_Q_IN_REGISTERS)
                shared.get_q_pipeline().release(item_use);
            start_output(rows);
            finish_output(rows);
            store_output(rows);
        }
    }
};

template <int DIM>
__global__ void __launch_bounds__(SM90_THREAD_COUNT, 1)
    sm90_attention_forward_kernel(const __grid_constant__ ForwardParams p) {
    const ForwardShared<DIM> shared = {to_shared_address(get_shared_memory()), p.timeout};
    specialize_warps<232>(
        [&] {
            shared.get_q_pipeline().init(1, CONSUMER_WARP_COUNT);
            shared.get_k_pipeline().init(1, CONSUMER_WARP_COUNT);
            shared.get_v_pipeline().init(1, CONSUMER_WARP_COUNT);
            shared.get_ping_pong().init();
            shared.get_queue().pipeline.init(1, CONSUMER_WARP_COUNT);
        },
        [&](int) {
            if (threadIdx.x == 0)
                run_producer<DIM>(p, shared);
        },
        [&](int warp) { Consumer<DIM>{p, shared, warp}.run(); });
}

} // namespace

void sm90_attention_forward(Device *device, AttentionOutput output, AttentionParams attention) {
    const int64_t head_dim = attention.head_dim, heads = attention.q.cols / head_dim;
    /* In a middle block, queries that see no key keep what they have. */
    const int64_t tile_count = output.is_first || output.out.data
                                   ? attention.tile_counts.forward_count
                                   : attention.tile_counts.forward_with_keys_count;
    if (tile_count == 0)
        return;
    const ForwardParams params = {
        .q = make_head_map(device, attention.q, head_dim, FORWARD_QUERY_TILE_ROWS),
        .k = make_head_map(device, attention.k, head_dim, KEY_TILE_ROWS),
        .v = make_head_map(device, attention.v, head_dim, KEY_TILE_ROWS),
        .tiles = static_cast<const ForwardTile *>(attention.tiles.data),
        .key_ranges = static_cast<const int2 *>(attention.key_ranges.data),
        .item_counter = reset_counters(device, 1),
        .lse = static_cast<float *>(output.lse.data),
        .partial = static_cast<float *>(output.partial.data),
        .out = static_cast<bf16 *>(output.out.data),
        .partial_stride = output.partial.stride,
        .out_stride = output.out.stride,
        .timeout = get_wait_timeout(device),
        .item_count = cast_to_int(tile_count * heads),
        .heads = cast_to_int(heads),
        .group_size = cast_to_int(attention.q.cols / attention.k.cols),
        .scale_log2 = static_cast<float>(attention.scale * M_LOG2E),
        .is_first = output.is_first};
    if (head_dim == 64)
        launch_persistent(device, sm90_attention_forward_kernel<64>, params.item_count,
                          ForwardShared<64>::BYTES, params);
    else
        launch_persistent(device, sm90_attention_forward_kernel<128>, params.item_count,
                          ForwardShared<128>::BYTES, params);
}
