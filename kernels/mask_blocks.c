#include "kernels/mask_blocks.h"

#include "base/heap.h"

/* The bits of a shape's index. */
constexpr int CAUSAL_SHAPE = 1;
constexpr int SHORT_SHAPE = 2;

/* Staging a block and accumulating its results costs about what cuDNN saves on this many keys for
 * each query. */
constexpr int MIN_PROFITABLE_KEYS = 1024;

VarlenShape get_varlen_shape(int64_t capacity, int index) {
    return (VarlenShape){.causal = index & CAUSAL_SHAPE,
                         .max_block_count = index & SHORT_SHAPE ? MAX_MASK_BLOCKS : 1,
                         .max_length = index & SHORT_SHAPE ? capacity / 4 : capacity};
}

typedef struct {
    int64_t capacity;
    VarlenBatch open_batches[VARLEN_SHAPE_COUNT]; /* the incomplete batch of each shape */
    MaskPartition result;
} Partitioner;

static bool can_append_block(const VarlenBatch *batch, MaskBlock block, int64_t capacity) {
    int64_t queries = block.queries.count, keys = block.keys.count;
    for (int i = 0; i < batch->count; i++) {
        MaskBlock other = batch->blocks[i];
        if (get_range_end(other.queries) > block.queries.first ||
            get_range_end(other.keys) > block.keys.first)
            return false;
        queries += other.queries.count;
        keys += other.keys.count;
    }
    return batch->count < get_varlen_shape(capacity, batch->shape).max_block_count &&
           max64(queries, keys) <= capacity;
}

static void flush_batch(MaskPartition *result, VarlenBatch *batch) {
    if (batch->count == 0)
        return;
    result->batches = heap_resize(result->batches, result->batch_count + 1, sizeof(VarlenBatch));
    result->batches[result->batch_count++] = *batch;
    batch->count = 0;
}

static void add_block(Partitioner *partitioner, MaskBlock block, bool causal) {
    int64_t length = max64(block.queries.count, block.keys.count);
    bool is_short = length <= get_varlen_shape(partitioner->capacity, SHORT_SHAPE).max_length;
    VarlenBatch *batch =
        &partitioner->open_batches[(causal ? CAUSAL_SHAPE : 0) | (is_short ? SHORT_SHAPE : 0)];
    if (!can_append_block(batch, block, partitioner->capacity))
        flush_batch(&partitioner->result, batch);
    batch->blocks[batch->count++] = block;
}

/* A query block has at most `capacity` queries, and any number of keys. Only its last MaskBlock
 * needs the causal mask. */
static void add_query_block(Partitioner *partitioner, MaskBlock query_block, bool causal) {
    int64_t unmasked_key_count = query_block.keys.count;
    if (causal)
        unmasked_key_count -= max64(
            query_block.queries.count,
            ceil_div(unmasked_key_count, ceil_div(unmasked_key_count, partitioner->capacity)));
    int64_t key_block_count = ceil_div(unmasked_key_count, partitioner->capacity);
    for (int64_t i = 0; i < key_block_count; i++) {
        Range keys = partition_range(unmasked_key_count, key_block_count, i);
        keys.first += query_block.keys.first;
        add_block(partitioner, (MaskBlock){query_block.queries, keys}, false);
    }
    if (causal)
        add_block(partitioner,
                  (MaskBlock){query_block.queries,
                              {query_block.keys.first + unmasked_key_count,
                               query_block.keys.count - unmasked_key_count}},
                  true);
}

/* An unmasked or causal rectangle of any size, before it is split into blocks that fit a batch. */
typedef struct {
    MaskBlock bounds;
    bool causal;
} Segment;

static void add_segment(Partitioner *partitioner, Segment segment) {
    Range queries = segment.bounds.queries;
    int64_t query_block_count = ceil_div(queries.count, partitioner->capacity);
    for (int64_t i = 0; i < query_block_count; i++) {
        MaskBlock query_block = {partition_range(queries.count, query_block_count, i),
                                 segment.bounds.keys};
        if (segment.causal)
            query_block.keys.count -= queries.count - get_range_end(query_block.queries);
        query_block.queries.first += queries.first;
        add_query_block(partitioner, query_block, segment.causal);
    }
}

/* The longest segment that starts at query `first`. It has no keys if that query is fully
 * masked. */
static Segment find_segment(const int32_t *key_ranges, int64_t first, int64_t queries) {
    int32_t lo = key_ranges[2 * first], hi = key_ranges[2 * first + 1];
    int64_t end = first + 1;
    bool causal = lo < hi && end < queries && key_ranges[2 * end + 1] == hi + 1;
    for (; end < queries && key_ranges[2 * end] == lo && key_ranges[2 * end + 1] == hi + causal;
         end++)
        hi += causal;
    return (Segment){{{first, end - first}, {lo, hi - lo}}, causal};
}

static bool is_worth_staging(Segment segment, int64_t capacity) {
    int64_t queries = segment.bounds.queries.count;
    int64_t min_key_count = min64(MIN_PROFITABLE_KEYS, capacity / 8);
    int64_t mean_keys = segment.bounds.keys.count - (segment.causal ? queries / 2 : 0);
    return mean_keys >= min_key_count && queries >= min_key_count / 4;
}

static void flush_fallback_range(MaskPartition *result, Range *range) {
    if (range->count == 0)
        return;
    result->fallback_queries =
        heap_resize(result->fallback_queries, result->fallback_count + 1, sizeof(Range));
    result->fallback_queries[result->fallback_count++] = *range;
    range->count = 0;
}

MaskPartition partition_mask(const int32_t *key_ranges, int64_t query_count, int64_t capacity) {
    Partitioner partitioner = {.capacity = capacity};
    for (int shape = 0; shape < VARLEN_SHAPE_COUNT; shape++)
        partitioner.open_batches[shape].shape = shape;
    Range fallback_queries = {};
    for (int64_t first = 0; first < query_count;) {
        Segment segment = find_segment(key_ranges, first, query_count);
        if (is_worth_staging(segment, capacity)) {
            flush_fallback_range(&partitioner.result, &fallback_queries);
            add_segment(&partitioner, segment);
        } else if (segment.bounds.keys.count > 0) {
            fallback_queries.first = fallback_queries.count > 0 ? fallback_queries.first : first;
            fallback_queries.count = get_range_end(segment.bounds.queries) - fallback_queries.first;
        }
        first = get_range_end(segment.bounds.queries);
    }
    flush_fallback_range(&partitioner.result, &fallback_queries);
    for (int shape = 0; shape < VARLEN_SHAPE_COUNT; shape++)
        flush_batch(&partitioner.result, &partitioner.open_batches[shape]);
    return partitioner.result;
}

void mask_partition_free(MaskPartition *partition) {
    free(partition->batches);
    free(partition->fallback_queries);
}
