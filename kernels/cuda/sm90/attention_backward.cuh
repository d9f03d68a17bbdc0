/* What the producers and the consumers of attention's backward pass share. */
#pragma once

#include "kernels/cuda/sm90/scheduler.cuh"
#include "kernels/cuda/sm90/tile.cuh"

struct BackwardParams {
    CUtensorMap q, dout, k, v, dq;
    const BackwardTile *tiles;
    const int2 *key_ranges;
    const float *lse, *softmax_delta;
    float *dk, *dv;
    int64_t dk_stride, dv_stride;
    /* All 0 at launch. A dQ counter for each query tile and head, and a dK and dV counter for each
     * tile that goes by single heads, each KV head and each consumer warp. */
    int *item_counter, *dq_counters, *dkv_counters;
    WaitTimeout timeout;
    /* The first single_head_tile_count tiles have an item for each head. The others have one for
     * each KV head, which takes the whole group. */
    int single_head_tile_count, item_count;
    int heads, kv_heads, group_size;
    float scale;
    bool is_deterministic;
};

/* A BackwardTile for some heads of one group. A query_tile_count of 0 ends the kernel. */
struct BackwardItem {
    int query_tile_count, key_first, key_end, last_query_first, last_query_index, query_end;
    int first_head, tile_index;

    __device__ int count_heads(const BackwardParams &p) const {
        return tile_index < p.single_head_tile_count ? 1 : p.group_size;
    }
};

/* What a step needs to know of each of its queries, as byte offsets. */
struct RowData {
    static constexpr int LSE = 0;           /* float: -lse log2(e) */
    static constexpr int DELTA = 256;       /* float: -softmax_delta * scale */
    static constexpr int INTERVALS = 512;   /* int2, from the item's first key; only if masked */
    static constexpr int NEEDS_MASK = 1024; /* one int */
    static constexpr int BYTES = 1040;
};

/* `step` counts a block's steps from 0 over the kernel. */
template <int DIM> struct BackwardShared {
    using KeyTile = SharedTile<KEY_TILE_ROWS, DIM>;
    using QueryTile = SharedTile<BACKWARD_QUERY_TILE_ROWS, DIM>;
    using ScoreTile = SharedTile<BACKWARD_QUERY_TILE_ROWS, KEY_TILE_ROWS>;
    using DqTile = SharedTile<BACKWARD_QUERY_TILE_ROWS, 2 * DIM>; /* fp32: 32 columns to a panel */
    static constexpr int Q = 2 * KeyTile::BYTES, DOUT = Q + 2 * QueryTile::BYTES;
    static constexpr int DS = DOUT + 2 * QueryTile::BYTES, DQ = DS + 2 * ScoreTile::BYTES;
    static constexpr int ROW_DATA = DQ + 2 * DqTile::BYTES;
    static constexpr int BARRIERS = ROW_DATA + 2 * RowData::BYTES, BYTES = BARRIERS + 256;
    uint32_t base;
    const WaitTimeout &timeout;

    template <class Tile> __device__ Tile get_buffer(int offset, uint32_t step) const {
        return {base + offset + step % 2 * Tile::BYTES};
    }
    __device__ KeyTile get_k() const { return {base}; }
    __device__ KeyTile get_v() const { return {base + KeyTile::BYTES}; }
    __device__ QueryTile get_q(uint32_t step) const { return get_buffer<QueryTile>(Q, step); }
    __device__ QueryTile get_dout(uint32_t step) const { return get_buffer<QueryTile>(DOUT, step); }
    __device__ ScoreTile get_ds(uint32_t step) const { return get_buffer<ScoreTile>(DS, step); }
    __device__ DqTile get_dq(uint32_t step) const { return get_buffer<DqTile>(DQ, step); }
    __device__ uint32_t get_row_data(uint32_t step) const {
        return base + ROW_DATA + step % 2 * RowData::BYTES;
    }
    __device__ Pipeline<1> get_kv_pipeline() const { return {base + BARRIERS, timeout}; }
    __device__ Pipeline<2> get_query_pipeline() const { return {base + BARRIERS + 32, timeout}; }
    __device__ Pipeline<2> get_ds_pipeline() const { return {base + BARRIERS + 64, timeout}; }
    __device__ Pipeline<2> get_dq_pipeline() const { return {base + BARRIERS + 96, timeout}; }
    __device__ WorkQueue<BackwardItem> get_queue() const {
        return {{base + BARRIERS + 128, timeout}};
    }
};
