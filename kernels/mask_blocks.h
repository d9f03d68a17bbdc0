/* Partitions the key ranges of an attention call into the shapes that cuDNN supports. Pure.
 *
 * cuDNN has no key ranges. It takes a variable-length batch of sequences, each either unmasked or
 * causal with the last query aligned to the last key. Such a sequence is a MaskBlock, and such a
 * batch a VarlenBatch. */
#pragma once

#include "base/integers.h"

constexpr int MAX_MASK_BLOCKS = 16;
constexpr int VARLEN_SHAPE_COUNT = 4;

/* cuDNN compiles a plan for each shape, and launches a grid for max_block_count * max_length. */
typedef struct {
    bool causal;
    int max_block_count; /* in one batch */
    int64_t max_length;  /* of one block's queries, and of its keys */
} VarlenShape;

/* Shape `index` of VARLEN_SHAPE_COUNT, for batches of at most `capacity` queries and keys. */
VarlenShape get_varlen_shape(int64_t capacity, int index);

/* Never empty. A causal block has no more queries than keys. */
typedef struct {
    Range queries, keys;
} MaskBlock;

/* The blocks are in ascending order, and disjoint in queries and in keys. */
typedef struct {
    int shape, count;
    MaskBlock blocks[MAX_MASK_BLOCKS];
} VarlenBatch;

/* Every unmasked pair is in exactly one block, or its query is in fallback_queries, which the
 * built-in kernel computes: sliding windows, ragged edges, and blocks too small to be
 * worthwhile. */
typedef struct {
    VarlenBatch *batches;
    Range *fallback_queries;
    int64_t batch_count, fallback_count;
} MaskPartition;

/* `key_ranges` (query_count, 2) is as in kernels.h. `capacity` >= 64 is as in get_varlen_shape. */
MaskPartition partition_mask(const int32_t *key_ranges, int64_t query_count, int64_t capacity);
void mask_partition_free(MaskPartition *partition);
