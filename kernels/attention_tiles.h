/* The tile plan of Hopper's attention kernels. It depends on the key ranges alone, so one plan
 * serves every head and every layer of a micro-batch. Pure.
 *
 * A segment is a run of queries, with their keys, that no visible pair connects to any others:
 * usually one document. Tiles are aligned to segments, and short neighbours share one. Segments are
 * listed largest first, so that a persistent kernel ends on short work items. */
#pragma once

#include "base/tensor.h"

constexpr int KEY_TILE_ROWS = 128;
constexpr int FORWARD_QUERY_TILE_ROWS = 128;
constexpr int BACKWARD_QUERY_TILE_ROWS = 64;

/* Above this many queries, a segment is long. */
constexpr int MAX_SHORT_SEGMENT_QUERIES = 4096;

/* The tiles of one segment, in its pass's list. */
typedef struct {
    int32_t first, count;
} TileRange;

/* The queries [query_first, query_end), against key_tile_count >= 1 tiles of keys from key_first.
 * The key tiles [unmasked_first, unmasked_end) need no mask. A segment's are listed last first. */
typedef struct {
    int32_t key_tile_count, key_first, query_first, query_end, unmasked_first, unmasked_end;
    TileRange segment;
} ForwardTile;

/* The keys [key_first, key_end), against query_tile_count >= 1 tiles of queries. The last of those
 * starts at last_query_first, and has last_query_index among all segments' query tiles. The segment
 * ends at query_end. A segment's tiles are listed in ascending order, which is the order of dQ's
 * additions. */
typedef struct {
    int32_t query_tile_count, key_first, key_end, last_query_first, last_query_index, query_end;
    TileRange segment;
} BackwardTile;

constexpr int TILE_WORD_COUNT = sizeof(ForwardTile) / sizeof(int32_t);

typedef struct {
    int32_t forward_count;
    int32_t forward_with_keys_count; /* the forward tiles after these see no key */
    int32_t backward_count;
    int32_t backward_long_count; /* the backward tiles after these are in short segments */
    int32_t backward_query_tile_count;
} TileCounts;

/* tiles (any, TILE_WORD_COUNT) contiguous int32 in host memory = the forward tiles and then the
 * backward tiles, for `key_ranges` (query_count, 2) as kernels.h defines them. */
TileCounts plan_attention_tiles(Tensor tiles, const int32_t *key_ranges, int64_t query_count);

/* The rows of `tiles` that any plan for at most row_count queries and keys fits in. */
int64_t get_tile_capacity(int64_t row_count);

/* One for each warp that holds a part of a tile's dK and dV. */
constexpr int DKV_COUNTERS_PER_TILE = 8;

/* How the backward pass divides its tiles among heads. The first single_head_tile_count tiles have
 * a work item for each head. The others have one for each KV head, which adds to dK and dV once. */
typedef struct {
    int64_t single_head_tile_count, item_count;
    int64_t counter_count; /* int32 counters that hand out the items and order the additions */
} BackwardSchedule;

/* It does not depend on the GPU, as it decides the order of sums. */
BackwardSchedule make_backward_schedule(TileCounts counts, int64_t heads, int64_t kv_heads);

/* A bound on counter_count, for any plan for at most row_count queries and keys. */
int64_t get_counter_capacity(int64_t row_count, int64_t heads, int64_t kv_heads);
