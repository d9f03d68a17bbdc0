/* Partitions attention into tasks for single threads, and defines which may run concurrently.
 *
 * Each KV head is an independent score matrix, with a row for each key, and a column for each query
 * and each head of its group (head index fastest). In that matrix,
 *   a query tile   is QUERY_TILE columns, which are processed together
 *   a query block  is a range of query tiles
 *   a key block    is a range of keys
 *   a task         is one query block against one key block */
#pragma once

#include "kernels/kernels.h"

constexpr int QUERY_TILE = 64;

/* A task's resident block stays in the L2 cache: its columns in the forward pass, and its keys in
 * the backward pass. Its length is at most MAX_BLOCK_SIZE for head_dim <= SMALL_HEAD_DIM, and
 * halves with each doubling of head_dim. */
constexpr int MAX_BLOCK_SIZE = 1024;
constexpr int SMALL_HEAD_DIM = 64;

typedef struct {
    AttentionParams attention;
    int64_t group_size; /* query heads for each KV head */
    int64_t kv_head;
    Range columns;
    Range keys; /* starts at an even key; ends at an even key or after all visible keys */
} AttentionTask;

/* Every round has a slot for each query block of each KV head. The tasks of a round write disjoint
 * memory. Tasks that write the same memory run in round order, so every sum has a fixed order. */
typedef struct {
    AttentionTask prototype; /* all the columns, with no keys yet */
    int64_t query_block_size, key_block_size;
    int64_t kv_heads, slot_count, round_count;
} AttentionSchedule;

/* One round, in which a task has all the visible keys of its query block. */
AttentionSchedule schedule_forward(AttentionParams attention, int thread_count);

/* Several rounds, in which a task has one block of keys. */
AttentionSchedule schedule_backward(AttentionParams attention, int thread_count);

/* It has no keys if the slot is idle in this round. */
AttentionTask get_scheduled_task(const AttentionSchedule *schedule, int64_t round, int64_t slot);

/* Slice `index` of `range`, where each slice but the last is `size` long. */
static inline Range slice_range(Range range, int64_t size, int64_t index) {
    return intersect_ranges(range, (Range){range.first + index * size, size});
}

/* The key range (lo, hi) of a column. */
static inline const int32_t *get_column_key_range(const AttentionTask *task, int64_t column) {
    return (const int32_t *)task->attention.key_ranges.data + 2 * (column / task->group_size);
}

/* The keys from the first to the last that `columns` attend to, starting at an even key because
 * bf16 operands are paired. Key ranges are non-decreasing, so the two outer columns determine
 * it. */
static inline Range get_visible_keys(const AttentionTask *task, Range columns) {
    int64_t lo = get_column_key_range(task, columns.first)[0];
    int64_t hi = get_column_key_range(task, get_range_end(columns) - 1)[1];
    int64_t first = lo < hi ? lo - lo % 2 : hi;
    return (Range){first, hi - first};
}
