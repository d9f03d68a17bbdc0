#include "kernels/attention_tiles.h"

#include "base/heap.h"

static_assert(sizeof(BackwardTile) == sizeof(ForwardTile));

/* With fewer items than this, short segments too go by single heads, to fill the GPU. */
constexpr int MIN_GROUP_ITEM_COUNT = 512;

typedef struct {
    int32_t lo, hi;
} KeyRange;

typedef struct {
    int32_t query_first, query_end, key_first, key_end;
} Segment;

static int32_t count_tiles(int32_t row_count, int32_t tile_rows) {
    return (int32_t)ceil_div(row_count, tile_rows);
}

static bool is_long(Segment segment) {
    return segment.query_end - segment.query_first > MAX_SHORT_SEGMENT_QUERIES;
}

static int64_t get_area(Segment segment) {
    return (int64_t)(segment.query_end - segment.query_first) *
           (segment.key_end - segment.key_first);
}

/* Long before short, then by descending area. A long segment has keys, so those without are
 * last. */
static int compare_segments(const void *left, const void *right) {
    Segment a = *(const Segment *)left, b = *(const Segment *)right;
    if (is_long(a) != is_long(b))
        return is_long(a) ? -1 : 1;
    if (get_area(a) != get_area(b))
        return get_area(a) > get_area(b) ? -1 : 1;
    return (a.query_first > b.query_first) - (a.query_first < b.query_first);
}

/* Two neighbours together have more than a tile of queries or of keys, or they would be merged. */
static int64_t get_max_segment_count(int64_t query_count, int64_t key_count) {
    return 2 * (query_count / FORWARD_QUERY_TILE_ROWS + key_count / KEY_TILE_ROWS) + 1;
}

/* Returns their count. */
static int64_t find_segments(Segment *segments, const KeyRange *key_ranges, int32_t query_count) {
    int64_t count = 0;
    for (int32_t first = 0, end = 0; first < query_count; first = end) {
        end = first + 1;
        while (end < query_count && key_ranges[end].lo < key_ranges[end - 1].hi)
            end++;
        Segment next = {first, end, key_ranges[first].lo, key_ranges[end - 1].hi};
        if (count > 0 && end - segments[count - 1].query_first <= FORWARD_QUERY_TILE_ROWS &&
            next.key_end - segments[count - 1].key_first <= KEY_TILE_ROWS) {
            count--;
            next.query_first = segments[count].query_first;
            next.key_first = segments[count].key_first;
        }
        segments[count++] = next;
    }
    qsort(segments, (size_t)count, sizeof *segments, compare_segments);
    return count;
}

/* Queries that see no key get one fully masked key tile, so that their output is written. */
static void add_forward_tiles(ForwardTile *tiles, TileCounts *counts, Segment segment,
                              const KeyRange *key_ranges) {
    TileRange range = {counts->forward_count, count_tiles(segment.query_end - segment.query_first,
                                                          FORWARD_QUERY_TILE_ROWS)};
    for (int32_t index = range.count - 1; index >= 0; index--) {
        int32_t first = segment.query_first + index * FORWARD_QUERY_TILE_ROWS;
        int32_t end = (int32_t)min64((int64_t)first + FORWARD_QUERY_TILE_ROWS, segment.query_end);
        KeyRange first_range = key_ranges[first], last_range = key_ranges[end - 1];
        tiles[counts->forward_count++] = (ForwardTile){
            .key_tile_count =
                (int32_t)max64(1, count_tiles(last_range.hi - first_range.lo, KEY_TILE_ROWS)),
            .key_first = first_range.lo,
            .query_first = first,
            .query_end = end,
            .unmasked_first = count_tiles(last_range.lo - first_range.lo, KEY_TILE_ROWS),
            .unmasked_end = (first_range.hi - first_range.lo) / KEY_TILE_ROWS,
            .segment = range};
    }
    if (get_area(segment) > 0)
        counts->forward_with_keys_count = counts->forward_count;
}

/* A query tile meets every key tile from its first query's lo to its last query's hi, so the kernel
 * can tell from that lo how many additions to dQ precede its own. */
static void add_backward_tiles(BackwardTile *tiles, TileCounts *counts, Segment segment,
                               const KeyRange *key_ranges) {
    constexpr int64_t ROWS = BACKWARD_QUERY_TILE_ROWS;
    TileRange range = {counts->backward_count,
                       count_tiles(segment.key_end - segment.key_first, KEY_TILE_ROWS)};
    int64_t query_count = segment.query_end - segment.query_first, first = 0, end = 0;
    const KeyRange *local = key_ranges + segment.query_first;
    for (int32_t index = 0; index < range.count; index++) {
        int32_t key_first = segment.key_first + index * KEY_TILE_ROWS;
        int32_t key_end = (int32_t)min64((int64_t)key_first + KEY_TILE_ROWS, segment.key_end);
        while (local[min64((first + 1) * ROWS, query_count) - 1].hi <= key_first)
            first++;
        while (end * ROWS < query_count && local[end * ROWS].lo < key_end)
            end++;
        /* Merged neighbours may leave a gap of keys that no query sees. */
        end = max64(end, first + 1);
        tiles[counts->backward_count++] = (BackwardTile){
            .query_tile_count = (int32_t)(end - first),
            .key_first = key_first,
            .key_end = key_end,
            .last_query_first = (int32_t)(segment.query_first + (end - 1) * ROWS),
            .last_query_index = (int32_t)(counts->backward_query_tile_count + end - 1),
            .query_end = segment.query_end,
            .segment = range};
    }
    counts->backward_query_tile_count += (int32_t)end;
    if (is_long(segment))
        counts->backward_long_count = counts->backward_count;
}

static TileCounts get_max_tile_counts(int64_t row_count) {
    int64_t segment_count = get_max_segment_count(row_count, row_count);
    int32_t forward_count = cast_to_int(segment_count + row_count / FORWARD_QUERY_TILE_ROWS);
    int32_t backward_count = cast_to_int(segment_count + row_count / KEY_TILE_ROWS);
    return (TileCounts){.forward_count = forward_count,
                        .forward_with_keys_count = forward_count,
                        .backward_count = backward_count,
                        .backward_long_count = cast_to_int(row_count / KEY_TILE_ROWS +
                                                           row_count / MAX_SHORT_SEGMENT_QUERIES),
                        .backward_query_tile_count =
                            cast_to_int(segment_count + row_count / BACKWARD_QUERY_TILE_ROWS)};
}

int64_t get_tile_capacity(int64_t row_count) {
    TileCounts counts = get_max_tile_counts(row_count);
    return (int64_t)counts.forward_count + counts.backward_count;
}

TileCounts plan_attention_tiles(Tensor tiles, const int32_t *key_ranges, int64_t query_count) {
    TileCounts counts = {};
    if (query_count == 0)
        return counts;
    const KeyRange *ranges = (const KeyRange *)key_ranges;
    int64_t key_count = ranges[query_count - 1].hi;
    REQUIRE(tiles.type == INT32 && tiles.cols == TILE_WORD_COUNT && tensor_is_contiguous(tiles));
    REQUIRE(tiles.rows >= get_tile_capacity(max64(query_count, key_count)));

    Segment *segments = NEW(Segment, get_max_segment_count(query_count, key_count));
    int64_t segment_count = find_segments(segments, ranges, cast_to_int(query_count));
    for (int64_t i = 0; i < segment_count; i++)
        add_forward_tiles(tiles.data, &counts, segments[i], ranges);
    BackwardTile *backward_tiles = slice_rows(tiles, counts.forward_count, 0).data;
    for (int64_t i = 0; i < segment_count; i++)
        add_backward_tiles(backward_tiles, &counts, segments[i], ranges);
    free(segments);
    return counts;
}

static int64_t count_counters(TileCounts counts, int64_t heads, int64_t dkv_tile_count) {
    return 1 + counts.backward_query_tile_count * heads + dkv_tile_count * DKV_COUNTERS_PER_TILE;
}

BackwardSchedule make_backward_schedule(TileCounts counts, int64_t heads, int64_t kv_heads) {
    int64_t group_tile_count = counts.backward_count - counts.backward_long_count;
    if (counts.backward_count * kv_heads < MIN_GROUP_ITEM_COUNT)
        group_tile_count = 0;
    int64_t single_count = counts.backward_count - group_tile_count;
    return (BackwardSchedule){.single_head_tile_count = single_count,
                              .item_count = single_count * heads + group_tile_count * kv_heads,
                              .counter_count =
                                  count_counters(counts, heads, single_count * kv_heads)};
}

int64_t get_counter_capacity(int64_t row_count, int64_t heads, int64_t kv_heads) {
    TileCounts counts = get_max_tile_counts(row_count);
    return count_counters(counts, heads,
                          max64(counts.backward_long_count * kv_heads, MIN_GROUP_ITEM_COUNT));
}
