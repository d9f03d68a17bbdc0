#include "checkpoints/stored_shard.h"

#include "base/heap.h"
#include "checkpoints/checksum.h"

#include <math.h>
#include <pthread.h>
#include <string.h>

constexpr int MAX_THREAD_COUNT = 4;
constexpr int MIN_BLOCKS_PER_THREAD = 8;

typedef struct {
    const StoredShard *stored;
    float *destination;
    TensorRegion requested;
    Range blocks;
    ReadError error;
    pthread_t thread;
} ReadTask;

bool are_all_finite(const float *values, int64_t count) {
    int non_finite_flags = 0;
    for (int64_t i = 0; i < count; i++)
        non_finite_flags |= !isfinite(values[i]);
    return non_finite_flags == 0;
}

/* Copies the intersection of two regions of one tensor, each stored contiguously. */
static void copy_overlap(float *destination, TensorRegion destination_region, const float *source,
                         TensorRegion source_region) {
    TensorRegion overlap = intersect_regions(destination_region, source_region);
    destination += overlap.cols.first - destination_region.cols.first;
    source += overlap.cols.first - source_region.cols.first;
    for (int64_t row = overlap.rows.first; row < overlap.rows.first + overlap.rows.count; row++)
        memcpy(destination + (row - destination_region.rows.first) * destination_region.cols.count,
               source + (row - source_region.rows.first) * source_region.cols.count,
               (size_t)overlap.cols.count * sizeof(float));
}

/* A block that is entirely inside `requested` is read directly into `destination`. */
static void *run_read_task(void *context) {
    ReadTask *task = context;
    const StoredShard *stored = task->stored;
    TensorRegion region = stored->shard->region, requested = task->requested;
    int64_t block_rows = stored->shard->block_rows, cols = region.cols.count,
            row_bytes = cols * get_dtype_bytes(FP32);
    float *scratch =
        heap_resize(nullptr, min64(block_rows, region.rows.count) * cols, sizeof(float));
    for (int64_t i = 0; i < task->blocks.count && !task->error.text[0]; i++) {
        int64_t block = task->blocks.first + i;
        Range rows = intersect_ranges((Range){block * block_rows, block_rows},
                                      (Range){0, region.rows.count});
        Range bytes = {stored->offset + rows.first * row_bytes, rows.count * row_bytes};
        TensorRegion block_region = {{region.rows.first + rows.first, rows.count}, region.cols};
        bool is_direct = task->destination && cols == requested.cols.count &&
                         count_region_elements(intersect_regions(block_region, requested)) ==
                             count_region_elements(block_region);
        float *values =
            is_direct ? task->destination + (block_region.rows.first - requested.rows.first) * cols
                      : scratch;
        if (!raw_read_bytes(stored->file, bytes, values))
            task->error = make_read_error();
        else if (compute_checksum(values, bytes.count) != stored->checksums[block])
            task->error = (ReadError){.text = "its values do not match their checksum"};
        else if (stored->requires_finite_values && !are_all_finite(values, rows.count * cols))
            task->error = (ReadError){.text = "it has weights or moments that are not finite"};
        else if (task->destination && !is_direct)
            copy_overlap(task->destination, requested, values, block_region);
    }
    free(scratch);
    return nullptr;
}

ReadError stored_shard_read(float *destination, TensorRegion requested, const StoredShard *stored) {
    const ShardRecord *shard = stored->shard;
    Range rows = intersect_ranges(requested.rows, shard->region.rows);
    int64_t first_row = rows.first - shard->region.rows.first,
            first = first_row / shard->block_rows;
    int64_t block_count = ceil_div(first_row + rows.count, shard->block_rows) - first;
    int64_t thread_count = max64(1, min64(MAX_THREAD_COUNT, block_count / MIN_BLOCKS_PER_THREAD));
    ReadTask tasks[MAX_THREAD_COUNT];
    for (int64_t i = 0; i < thread_count; i++) {
        tasks[i] = (ReadTask){.stored = stored,
                              .destination = destination,
                              .requested = requested,
                              .blocks = partition_range(block_count, thread_count, i)};
        tasks[i].blocks.first += first;
        if (i > 0 && pthread_create(&tasks[i].thread, nullptr, run_read_task, &tasks[i]) != 0)
            raise_runtime_error("cannot start a thread to read a checkpoint");
    }
    run_read_task(&tasks[0]);
    ReadError error = tasks[0].error;
    for (int64_t i = 1; i < thread_count; i++) {
        REQUIRE(pthread_join(tasks[i].thread, nullptr) == 0);
        error = error.text[0] ? error : tasks[i].error;
    }
    return error;
}
