/* Attention's backward pass, in five GEMMs for each pair of tiles:
 *
 *   S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q    dQ += dS K
 *
 * A work item holds 128 keys, 64 in each consumer warpgroup, with dK and dV in registers. A step
 * takes 64 queries of one head. The warpgroups alternate in computing a whole dQ tile, one step
 * late so that neither waits for the other. Counters in global memory fix the order of all
 * additions. */
#include "kernels/cuda/sm90.cuh"
#include "kernels/cuda/sm90/attention_backward_producers.cuh"
#include "kernels/cuda/sm90/tensor_map.cuh"

namespace {

/* A lane's part of S^T or dP^T. Element 4 j + 2 r + c is key 8 r + lane / 4 of the warp's 16, and
 * query 8 j + 2 (lane % 4) + c. */
using Scores = float[BACKWARD_QUERY_TILE_ROWS / 2];
using ScoreFragments = uint32_t[BACKWARD_QUERY_TILE_ROWS / WGMMA_K][4];
constexpr int QUERY_PAIRS = BACKWARD_QUERY_TILE_ROWS / 8;

__device__ __forceinline__ void apply_mask(Scores &scores, uint32_t row_data, int warp) {
    const int lane = read_lane_index();
#pragma unroll
    for (int j = 0; j < QUERY_PAIRS; j++) {
        int4 bounds = load_shared_int4(row_data + RowData::INTERVALS + 64 * j + lane % 4 * 16);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            int key = WARP_ROWS * warp + 8 * r + lane / 4;
            if (key < bounds.x || key >= bounds.y)
                scores[4 * j + 2 * r] = -INFINITY;
            if (key < bounds.z || key >= bounds.w)
                scores[4 * j + 2 * r + 1] = -INFINITY;
        }
    }
}

/* Calls body(i, value) for each element i of Scores, with its query's value from `address`. */
template <class Body> __device__ __forceinline__ void for_each_score(uint32_t address, Body body) {
#pragma unroll
    for (int j = 0; j < QUERY_PAIRS; j++) {
        float2 values = load_shared_float2(address + 32 * j + get_lane_index() % 4 * 8);
#pragma unroll
        for (int i = 4 * j; i < 4 * j + 4; i++)
            body(i, i % 2 ? values.y : values.x);
    }
}

template <int DIM> struct Consumer {
    using Gradient = float[DIM / 2];
    const BackwardParams &p;
    const BackwardShared<DIM> shared;
    const int warp;

    /* Within each eight rows, dS is stored with its queries in the order 0 2 4 6 1 3 5 7. The dQ
     * accumulators then have that order too, which makes their stores free of bank conflicts. */
    __device__ __forceinline__ void store_ds(uint32_t step, const ScoreFragments &ds) const {
        const int lane = get_lane_index(), query = lane % 8;
        uint32_t address = shared.get_ds(step).get_chunk_address(
            lane / 16 * 8 + query / 2 + query % 2 * 4, 2 * warp + lane / 8 % 2);
        shared.get_ds_pipeline().wait_empty(step);
#pragma unroll
        for (int i = 0; i < BACKWARD_QUERY_TILE_ROWS / WGMMA_K; i++)
            stmatrix_x4_trans(address + i * WGMMA_K * PANEL_ROW_BYTES, ds[i]);
    }

    /* Computes the dQ tile of `step`, and leaves it in shared memory for its writer. */
    __device__ __forceinline__ void compute_dq(uint32_t step) const {
        Gradient dq;
        shared.get_ds_pipeline().wait_full(step);
        start_gemm<MN_MAJOR>(dq, shared.get_ds(step), 0, shared.get_k());
        wgmma_wait<0>();
        pin_registers(dq);
        shared.get_ds_pipeline().release(step);

        const auto tile = shared.get_dq(step);
        const int lane = read_lane_index(), row = lane / 4 % 4 * 2 + lane / 16;
        uint32_t address =
            tile.get_chunk_address(warp % WARPGROUP_WARPS * WARP_ROWS + row, lane % 4 / 2) +
            lane % 2 * 8;
        shared.get_dq_pipeline().wait_empty(step);
#pragma unroll
        for (int j = 0; j < DIM / 8; j++)
#pragma unroll
            for (int r = 0; r < 2; r++)
                store_shared_float2((address ^ (j % 4 * 32)) + j / 4 * tile.PANEL_BYTES +
                                        r * 8 * PANEL_ROW_BYTES,
                                    {dq[4 * j + 2 * r], dq[4 * j + 2 * r + 1]});
        fence_async_shared();
        shared.get_dq_pipeline().publish(step);
    }

    /* dk and dv += the step's terms. Leaves its dS in shared memory. */
    __device__ __forceinline__ void run_step(Gradient &dk, Gradient &dv, uint32_t step) const {
        const int first_key = warp / WARPGROUP_WARPS * WGMMA_M;
        const uint32_t row_data = shared.get_row_data(step);
        const float scale = p.scale, scale_log2 = scale * float(M_LOG2E);
        Scores scores, dscores;
        ScoreFragments probabilities, ds;
        auto start_dv = [&] {
            round_to_fragments(probabilities, scores);
            start_gemm<MN_MAJOR>(dv, probabilities, shared.get_dout(step), true);
        };
        shared.get_query_pipeline().wait_full(step);
        start_gemm<K_MAJOR>(scores, shared.get_k(), first_key, shared.get_q(step));
        start_gemm<K_MAJOR>(dscores, shared.get_v(), first_key, shared.get_dout(step));
        const bool needs_mask = make_uniform(load_shared_int(row_data + RowData::NEEDS_MASK));

        wgmma_wait<1>();
        pin_registers(scores);
        if (needs_mask)
            apply_mask(scores, row_data, warp);
        for_each_score(row_data + RowData::LSE, [&](int i, float lse) {
            scores[i] = exp2_approx(fmaf(scores[i], scale_log2, lse));
        });
        if (BACKWARD_STARTS_DV_EARLY)
            start_dv();

        wgmma_wait<BACKWARD_STARTS_DV_EARLY ? 1 : 0>();
        pin_registers(dscores);
        for_each_score(row_data + RowData::DELTA, [&](int i, float dot) {
            dscores[i] = scores[i] * fmaf(dscores[i], scale, dot);
        });
        round_to_fragments(ds, dscores);
        if (!BACKWARD_STARTS_DV_EARLY)
            start_dv();
        store_ds(step, ds);
        start_gemm<MN_MAJOR>(dk, ds, shared.get_q(step), true);
        fence_async_shared();
        shared.get_ds_pipeline().publish(step);

        wgmma_wait<0>();
        shared.get_query_pipeline().release(step);
        pin_registers(dk);
        pin_registers(dv);
    }

    /* Adds the warp's 16 rows to global memory, after those of the group's earlier heads. */
    __device__ __forceinline__ void add_dk_dv(const BackwardItem &item, const Gradient &dk,
                                              const Gradient &dv) const {
        const int kv_head = item.first_head / p.group_size;
        const int key = item.key_first + WARP_ROWS * warp, row_count = item.key_end - key;
        const bool is_ordered = p.is_deterministic && item.count_heads(p) < p.group_size;
        int *counter =
            p.dkv_counters + (item.tile_index * p.kv_heads + kv_head) * CONSUMER_WARP_COUNT + warp;
        if (is_ordered)
            wait_for_counter(counter, item.first_head % p.group_size, p.timeout);
        store_accumulators<true>(
            {p.dk + key * p.dk_stride + kv_head * DIM, p.dk_stride, row_count, DIM}, dk);
        store_accumulators<true>(
            {p.dv + key * p.dv_stride + kv_head * DIM, p.dv_stride, row_count, DIM}, dv);
        if (!is_ordered)
            return;
        __threadfence();
        __syncwarp();
        if (read_lane_index() == 0)
            increment_counter(counter);
    }

    __device__ __forceinline__ void run() const {
        const uint32_t warpgroup = warp / WARPGROUP_WARPS;
        for (uint32_t item_use = 0, step = 0;; item_use++) {
            const BackwardItem item = shared.get_queue().receive(item_use);
            if (item.query_tile_count == 0)
                return;
            Gradient dk = {}, dv = {};
            shared.get_kv_pipeline().wait_full(item_use);
            const uint32_t first_step = step;
            const uint32_t end_step = step + item.query_tile_count * item.count_heads(p);
#pragma unroll 1
            for (; step != end_step; step++) {
                run_step(dk, dv, step);
                if (step % 2 != warpgroup && step != first_step)
                    compute_dq(step - 1);
            }
            if (step % 2 != warpgroup)
                compute_dq(step - 1);
            shared.get_kv_pipeline().release(item_use);
            add_dk_dv(item, dk, dv);
        }
    }
};

template <int DIM>
__global__ void __launch_bounds__(SM90_THREAD_COUNT, 1)
    sm90_attention_backward_kernel(const __grid_constant__ BackwardParams p) {
    const BackwardShared<DIM> shared = {to_shared_address(get_shared_memory()), p.timeout};
    specialize_warps<DIM == 64 ? 232 : 240>(
        [&] {
            shared.get_kv_pipeline().init(1, CONSUMER_WARP_COUNT);
            shared.get_query_pipeline().init(2, CONSUMER_WARP_COUNT);
            shared.get_ds_pipeline().init(CONSUMER_WARP_COUNT, WARPGROUP_WARPS);
            shared.get_dq_pipeline().init(WARPGROUP_WARPS, 1);
            shared.get_queue().pipeline.init(1, CONSUMER_WARP_COUNT + 3);
        },
        [&](int warp) {
            if (warp >= 2)
                run_dq_writer(p, shared, warp - 2);
            else if (warp == 1)
                run_row_data_loader(p, shared);
            else if (get_lane_index() == 0)
                run_tile_loader(p, shared);
        },
        [&](int warp) { Consumer<DIM>{p, shared, warp}.run(); });
}

} // namespace

void sm90_attention_backward(Device *device, AttentionGradients gradients,
                             AttentionParams attention) {
    static_assert(CONSUMER_WARP_COUNT == DKV_COUNTERS_PER_TILE);
    const TileCounts counts = attention.tile_counts;
    if (counts.backward_count == 0)
        return;
    const int64_t head_dim = attention.head_dim, heads = attention.q.cols / head_dim;
    const int64_t kv_heads = attention.k.cols / head_dim;
    const BackwardSchedule schedule = make_backward_schedule(counts, heads, kv_heads);
    int *counters = reset_counters(device, schedule.counter_count);
    const BackwardParams params = {
        .q = make_head_map(device, attention.q, head_dim, BACKWARD_QUERY_TILE_ROWS),
        .dout = make_head_map(device, gradients.dout, head_dim, BACKWARD_QUERY_TILE_ROWS),
        .k = make_head_map(device, attention.k, head_dim, KEY_TILE_ROWS),
        .v = make_head_map(device, attention.v, head_dim, KEY_TILE_ROWS),
        .dq = make_head_map(device, gradients.dq, head_dim, BACKWARD_QUERY_TILE_ROWS),
        .tiles = static_cast<const BackwardTile *>(attention.tiles.data) + counts.forward_count,
        .key_ranges = static_cast<const int2 *>(attention.key_ranges.data),
        .lse = static_cast<const float *>(gradients.lse.data),
        .softmax_delta = static_cast<const float *>(gradients.softmax_delta.data),
        .dk = static_cast<float *>(gradients.dk.data),
        .dv = static_cast<float *>(gradients.dv.data),
        .dk_stride = gradients.dk.stride,
        .dv_stride = gradients.dv.stride,
        .item_counter = counters,
        .dq_counters = counters + 1,
        .dkv_counters = counters + 1 + counts.backward_query_tile_count * heads,
        .timeout = get_wait_timeout(device),
        .single_head_tile_count = cast_to_int(schedule.single_head_tile_count),
        .item_count = cast_to_int(schedule.item_count),
        .heads = cast_to_int(heads),
        .kv_heads = cast_to_int(kv_heads),
        .group_size = cast_to_int(heads / kv_heads),
        .scale = attention.scale,
        .is_deterministic = device->deterministic};
    if (head_dim == 64)
        launch_persistent(device, sm90_attention_backward_kernel<64>, params.item_count,
                          BackwardShared<64>::BYTES, params);
    else
        launch_persistent(device, sm90_attention_backward_kernel<128>, params.item_count,
                          BackwardShared<128>::BYTES, params);
}
