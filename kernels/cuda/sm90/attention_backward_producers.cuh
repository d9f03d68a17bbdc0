/* The producer warps of attention's backward pass: one thread loads tiles, one warp loads each
 * query's statistics, and two threads add dQ to global memory. */
#pragma once

#include "kernels/cuda/sm90/attention_backward.cuh"

/* The steps of an item. Query tiles go downwards, as every key tile of a causal segment has the
 * last one: blocks with neighbouring keys then stay a few steps apart. The state is small, since a
 * producer has few registers. */
struct StepCursor {
    int query, head, head_count;
    uint32_t end_step;

    __device__ StepCursor(const BackwardParams &p, const BackwardItem &item, uint32_t first_step)
        : query(item.last_query_first), head(item.first_head), head_count(item.count_heads(p)),
          end_step(first_step + item.query_tile_count * head_count) {}

    __device__ void advance(int first_head) {
        if (++head < first_head + head_count)
            return;
        head = first_head;
        query -= BACKWARD_QUERY_TILE_ROWS;
    }
};

/* Calls body(first query, head) for each step of `item`, and counts them in `step`. */
template <class Body>
__device__ __forceinline__ void for_each_step(const BackwardParams &p, const BackwardItem &item,
                                              uint32_t &step, Body body) {
    StepCursor cursor(p, item, step);
#pragma unroll 1
    for (; step != cursor.end_step; step++, cursor.advance(item.first_head))
        body(cursor.query, cursor.head);
}

/* Items are claimed in ascending order of key tile for each head, and of head for each key tile.
 * Those are the orders of accumulation, so an item waits only for items that are running or done.
 */
template <int DIM> __device__ __forceinline__ BackwardItem claim_item(const BackwardParams &p) {
    int index = atomicAdd(p.item_counter, 1);
    if (index >= p.item_count)
        return {};
    const bool takes_group = index >= p.single_head_tile_count * p.heads;
    const int head_count = takes_group ? p.group_size : 1;
    const int items_per_tile = takes_group ? p.kv_heads : p.heads;
    if (takes_group)
        index -= p.single_head_tile_count * (p.heads - p.kv_heads);
    TileRange segment = p.tiles[index / items_per_tile].segment;
    constexpr int STEP_BYTES =
        2 * BackwardShared<DIM>::QueryTile::BYTES + BackwardShared<DIM>::DqTile::BYTES;
    auto [tile_index, head] = decode_item(
        index - segment.first * items_per_tile, segment, items_per_tile,
        count_cached_heads(p.tiles[segment.first].query_tile_count * head_count, STEP_BYTES));
    BackwardTile tile = p.tiles[tile_index];
    return {tile.query_tile_count, tile.key_first, tile.key_end,      tile.last_query_first,
            tile.last_query_index, tile.query_end, head * head_count, tile_index};
}

/* One thread. An item's first queries are loaded before its keys, whose buffer is free later. */
template <int DIM>
__device__ __forceinline__ void run_tile_loader(const BackwardParams &p,
                                                BackwardShared<DIM> shared) {
    constexpr int PANELS = DIM / PANEL_COLUMNS;
    for (uint32_t item_use = 0, step = 0;; item_use++) {
        const BackwardItem item = claim_item<DIM>(p);
        shared.get_queue().send(item_use, item);
        if (item.query_tile_count == 0)
            return;
        const uint32_t first_step = step;
        for_each_step(p, item, step, [&](int query, int head) {
            uint32_t full =
                shared.get_query_pipeline().begin_loads(step, 2 * shared.get_q(0).BYTES);
            tma_load(shared.get_q(step).address, &p.q, {0, query, head * PANELS}, full);
            tma_load(shared.get_dout(step).address, &p.dout, {0, query, head * PANELS}, full);
            if (step != first_step)
                return;
            const int3 start = {0, item.key_first, head / p.group_size * PANELS};
            full = shared.get_kv_pipeline().begin_loads(item_use, 2 * shared.get_k().BYTES);
            tma_load(shared.get_k().address, &p.k, start, full);
            tma_load(shared.get_v().address, &p.v, start, full);
        });
    }
}

/* One warp, two queries to a lane. A query past the segment's end gets probabilities of 0. */
template <int DIM>
__device__ __forceinline__ void run_row_data_loader(const BackwardParams &p,
                                                    BackwardShared<DIM> shared) {
    for (uint32_t item_use = 0, step = 0;; item_use++) {
        const BackwardItem item = shared.get_queue().receive(item_use);
        if (item.query_tile_count == 0)
            return;
        for_each_step(p, item, step, [&](int first_query, int head) {
            float lse[2], softmax_delta[2];
            int lo[2], hi[2];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                int query = first_query + 2 * read_lane_index() + i;
                int64_t row = min(query, item.query_end - 1);
                lse[i] = __ldg(p.lse + row * p.heads + head);
                lse[i] = query == row && lse[i] != -INFINITY ? -float(M_LOG2E) * lse[i] : -INFINITY;
                softmax_delta[i] = -p.scale * __ldg(p.softmax_delta + row * p.heads + head);
                int2 interval = __ldg(p.key_ranges + row);
                lo[i] = interval.x - item.key_first;
                hi[i] = interval.y - item.key_first;
            }
            const bool needs_mask = __any_sync(ALL_LANES, lo[1] > 0 || hi[0] < KEY_TILE_ROWS);
            shared.get_query_pipeline().wait_empty(step);
            const uint32_t row_data = shared.get_row_data(step), lane = read_lane_index();
            store_shared_float2(row_data + RowData::LSE + 8 * lane, {lse[0], lse[1]});
            store_shared_float2(row_data + RowData::DELTA + 8 * lane,
                                {softmax_delta[0], softmax_delta[1]});
            if (needs_mask)
                store_shared_int4(row_data + RowData::INTERVALS + 16 * lane,
                                  {lo[0], hi[0], lo[1], hi[1]});
            if (lane == 0)
                store_shared(row_data + RowData::NEEDS_MASK, needs_mask);
            shared.get_query_pipeline().publish(step);
        });
    }
}

/* One warp. The tile's additions happen in ascending order of key tile. */
template <int DIM>
__device__ __forceinline__ void add_dq_tile(const BackwardParams &p, BackwardShared<DIM> shared,
                                            const BackwardItem &item, uint32_t step, int query,
                                            int head) {
    const int query_tile =
        item.last_query_index - (item.last_query_first - query) / BACKWARD_QUERY_TILE_ROWS;
    int *counter = p.dq_counters + query_tile * p.heads + head;
    if (p.is_deterministic) {
        int earlier_keys = item.key_first - __ldg(p.key_ranges + query).x;
        wait_for_counter(counter, (earlier_keys + KEY_TILE_ROWS - 1) / KEY_TILE_ROWS, p.timeout);
        fence_async_global();
    }
    shared.get_dq_pipeline().wait_full(step);
    if (read_lane_index() != 0)
        return;
    tma_reduce_add(&p.dq, {0, query, head * (2 * DIM / PANEL_COLUMNS)},
                   shared.get_dq(step).address);
    tma_commit();
    tma_wait_source_read<0>();
    mbarrier_arrive(shared.get_dq_pipeline().get_empty(step));
    if (p.is_deterministic) {
        tma_wait_complete<0>();
        increment_counter(counter);
    }
}

/* One warp for the steps of each `parity`, so that one's waits do not delay the other. */
template <int DIM>
__device__ __forceinline__ void run_dq_writer(const BackwardParams &p, BackwardShared<DIM> shared,
                                              uint32_t parity) {
    for (uint32_t item_use = 0, step = 0;; item_use++) {
        const BackwardItem item = shared.get_queue().receive(item_use);
        if (item.query_tile_count == 0)
            return;
        for_each_step(p, item, step, [&](int query, int head) {
            if (step % 2 == parity)
                add_dq_tile(p, shared, item, step, query, head);
            __syncwarp();
        });
    }
}
