/* One rank's shard of a micro-batch, and its ring attention plans. Every rank builds them from the
 * same packed sequences without communication, so the plans are consistent.
 *
 * A TokenPartition assigns the tokens to the ring ranks (AXIS_CONTEXT). Each ring rank's tokens are
 * padded at the end to `block` tokens. Ulysses ranks split a block into equal contiguous ranges,
 * and tensor-parallel ranks split those again. Every split preserves the token order. */
#pragma once

#include "base/arena.h"
#include "kernels/attention_tiles.h"
#include "kernels/device.h"
#include "parallel/comm/mesh.h"
#include "parallel/context/layout.h"

constexpr int MAX_NARROWER_WINDOW_COUNT = 3;

typedef struct {
    int64_t sequence_count, seq_len;
    MaskRule mask; /* with the layers' widest window, for which the layout is chosen */
    int64_t narrower_windows[MAX_NARROWER_WINDOW_COUNT]; /* the layers' other windows */
    int narrower_window_count;
    LayoutKind layout;
    CostModel cost;
    bool has_tile_plans;      /* for Hopper's attention kernels */
    int ring_size, ring_rank; /* of AXIS_CONTEXT */
    int64_t block;            /* tokens per ring rank, including padding */
    int64_t first, tokens;    /* this Ulysses rank's range of the block */
} BatchShape;

/* Returns `shape` with the members from `ring_size` on set for `rank`. */
BatchShape make_batch_shape(Mesh mesh, int rank, BatchShape shape);

/* Adds a layer's window to those of `shape`, unless it is already one of them. */
void add_batch_window(BatchShape *shape, int64_t window);

/* A micro-batch has one ring plan per distinct window. Plan 0 is for shape->mask. */
static inline int get_ring_plan_count(const BatchShape *shape) {
    return 1 + shape->narrower_window_count;
}

/* Returns the index of the ring plan for `window`, or -1 if `shape` does not have that window. */
int find_ring_plan(const BatchShape *shape, int64_t window);

/* One KV exchange. The rank receives from `source_rank` the KV rows that its queries attend to, and
 * sends to `destination_rank` those that the destination's queries attend to. Step 0 is the local
 * block. */
typedef struct {
    int source_rank, destination_rank;
    int64_t recv_count, send_count;
    TileCounts tile_counts;
} RingStep;

/* The backward pass of ring step 0 splits its queries into two halves with equal pair counts. */
typedef enum { FIRST_HALF, SECOND_HALF, HALF_COUNT } QueryHalf;

/* The KV exchanges of all layers with the same window. */
typedef struct {
    RingStep *steps;
    int64_t query_split_index; /* the first query of SECOND_HALF */
    TileCounts half_tile_counts[HALF_COUNT];
} RingPlan;

/* Returns all ring plans of one micro-batch, zeroed. */
RingPlan *ring_plans_create(const BatchShape *shape);
void ring_plans_free(RingPlan *plans, const BatchShape *shape);

/* Counts over the whole micro-batch under shape.mask; identical on all of its ranks. */
typedef struct {
    int64_t tokens, targets;
    int64_t pairs, max_rank_pairs; /* unmasked query-key pairs: total, and maximum per rank */
    int64_t sent_keys;             /* KV rows sent between ring ranks in one layer's forward pass */
} BatchCounts;

/* One ring plan's int32 arrays. */
typedef struct {
    Tensor key_ranges;             /* (ring_size * block, 2): per step, into the received rows */
    Tensor step_tiles, half_tiles; /* tile plans per step and per QueryHalf, or empty */
    Tensor send_indices;           /* (ring_size * block, 1): per step, local KV rows to send */
} RingArrays;

/* int32 arrays, in pinned host memory or on the device. */
typedef struct {
    Tensor ids, targets, positions; /* (tokens, 1); padding has NO_TOKEN, NO_TOKEN and 0 */
    Tensor rows;                    /* (tokens, 1): sequence index; -1 for padding */
    Tensor order;                   /* (tokens, 1): stable argsort of `ids` */
    RingArrays rings;               /* each array holds all ring plans, in equal parts */
} BatchArrays;

typedef struct {
    BatchShape shape;
    BatchArrays host;
    RingPlan *ring_plans;
    BatchCounts counts;
    float *losses; /* (tokens), pinned: written by execute_evaluation */
} Batch;

/* Returns the host memory that one batch_create allocates. */
int64_t get_batch_host_bytes(BatchShape shape);

Batch batch_create(Device *device, BatchShape shape);
void batch_free(Device *device, Batch *batch);

/* Fills `batch` from shape.sequence_count sequences, which may be empty. Local and host-only. */
void batch_build(Batch *batch, const PackedSequence *sequences);

/* Returns the part of `rings` that belongs to one ring plan. */
RingArrays get_ring_arrays(RingArrays rings, const BatchShape *shape, int plan_index);

Range get_half_queries(const Batch *batch, int plan_index, QueryHalf half);

/* A batch whose arrays are on the device. */
typedef struct {
    const Batch *plan;
    BatchArrays arrays;
} DeviceBatch;

DeviceBatch batch_allocate_buffers(Arena *arena, BatchShape shape);

/* Asynchronous: `batch` must not change until the training step has finished. */
void batch_upload(Device *device, DeviceBatch *device_batch, const Batch *batch);
