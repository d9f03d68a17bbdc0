#include "kernels/cpu/attention/schedule.h"

#include <math.h>

/* Large tasks spend less on packing, and small ones keep more threads busy. */
constexpr int MIN_BLOCK_SIZE = QUERY_TILE;
constexpr int FORWARD_TASKS_PER_THREAD = 8;
/* Packing costs a backward task as much as this many additional keys. */
constexpr int PACKING_KEYS = 32;

static AttentionSchedule make_schedule(AttentionParams attention, int64_t query_block_size,
                                       int64_t key_block_size) {
    int64_t group_size = attention.q.cols / attention.k.cols;
    int64_t columns = attention.q.rows * group_size;
    int64_t kv_heads = attention.k.cols / attention.head_dim;
    return (AttentionSchedule){
        .prototype = {.attention = attention, .group_size = group_size, .columns = {0, columns}},
        .query_block_size = query_block_size,
        .key_block_size = key_block_size,
        .kv_heads = kv_heads,
        .slot_count = ceil_div(columns, query_block_size) * kv_heads,
        .round_count = 1};
}

static int64_t get_resident_block_size(int64_t head_dim) {
    int64_t block_size = MAX_BLOCK_SIZE;
    while (block_size * head_dim > (int64_t)MAX_BLOCK_SIZE * SMALL_HEAD_DIM)
        block_size /= 2;
    return block_size;
}

AttentionSchedule schedule_forward(AttentionParams attention, int thread_count) {
    AttentionSchedule schedule =
        make_schedule(attention, get_resident_block_size(attention.head_dim), attention.k.rows);
    while (thread_count > 1 && schedule.query_block_size > MIN_BLOCK_SIZE &&
           schedule.slot_count < (int64_t)thread_count * FORWARD_TASKS_PER_THREAD)
        schedule = make_schedule(attention, schedule.query_block_size / 2, attention.k.rows);
    return schedule;
}

static AttentionTask make_query_block_task(const AttentionSchedule *schedule, int64_t query_block) {
    AttentionTask task = schedule->prototype;
    task.columns = slice_range(task.columns, schedule->query_block_size, query_block);
    task.keys = get_visible_keys(&task, task.columns);
    return task;
}

static Range get_visible_key_blocks(const AttentionSchedule *schedule, int64_t query_block) {
    Range keys = make_query_block_task(schedule, query_block).keys;
    if (keys.count == 0)
        return (Range){0, 0};
    int64_t first = keys.first / schedule->key_block_size;
    return (Range){first, ceil_div(get_range_end(keys), schedule->key_block_size) - first};
}

/* In the backward pass, the tasks of a query block accumulate into the same dq, and those of a key
 * block into the same dk and dv. So they are ordered round-robin: query block i and key block j run
 * in round (i + j) mod round_count. A query block's key blocks are consecutive, and vice versa, so
 * no round has two tasks of either if round_count covers the longest such range. Sets round_count,
 * and returns the task count. */
static int64_t plan_rounds(AttentionSchedule *schedule) {
    int64_t task_count = 0;
    int64_t earliest = 0; /* the first query block that shares a key block with this one */
    for (int64_t query_block = 0; query_block * schedule->kv_heads < schedule->slot_count;
         query_block++) {
        Range blocks = get_visible_key_blocks(schedule, query_block);
        if (blocks.count == 0)
            continue;
        while (get_range_end(get_visible_key_blocks(schedule, earliest)) <= blocks.first)
            earliest++;
        schedule->round_count =
            max64(schedule->round_count, max64(blocks.count, query_block - earliest + 1));
        task_count += blocks.count * schedule->kv_heads;
    }
    return task_count;
}

/* Selects the task size with the minimum estimated time. A task has `block_size` queries, and as
 * many keys if those fit in the cache. */
AttentionSchedule schedule_backward(AttentionParams attention, int thread_count) {
    int64_t group_size = attention.q.cols / attention.k.cols;
    AttentionSchedule best = {};
    double min_time = INFINITY;
    for (int64_t block_size = MAX_BLOCK_SIZE; block_size >= MIN_BLOCK_SIZE; block_size /= 2) {
        AttentionSchedule schedule =
            make_schedule(attention, block_size * group_size,
                          min64(block_size, get_resident_block_size(attention.head_dim)));
        double task_count = (double)max64(plan_rounds(&schedule), 1);
        /* In units of one task's time. A round takes at least one on every thread, and at the end
         * the other threads wait for the last task. */
        double thread_time =
            fmax(task_count, (double)schedule.round_count * thread_count) + (thread_count - 1);
        double time = thread_time / task_count * (1 + PACKING_KEYS / (double)block_size);
        if (time < min_time) {
            min_time = time;
            best = schedule;
        }
    }
    return best;
}

AttentionTask get_scheduled_task(const AttentionSchedule *schedule, int64_t round, int64_t slot) {
    /* The last query block is first, because a document's last queries have the most keys. */
    int64_t query_block = (schedule->slot_count - 1 - slot) / schedule->kv_heads;
    int64_t round_count = schedule->round_count, size = schedule->key_block_size;
    AttentionTask task = make_query_block_task(schedule, query_block);
    int64_t first = task.keys.first / size;
    int64_t block =
        first + (round + round_count - (query_block + first) % round_count) % round_count;
    task.keys = intersect_ranges(task.keys, (Range){block * size, size});
    task.kv_head = slot % schedule->kv_heads;
    return task;
}
