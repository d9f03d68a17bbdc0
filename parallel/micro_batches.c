#include "parallel/micro_batches.h"

#include "base/heap.h"

/* A sequence or a micro-batch. */
typedef struct {
    int64_t cost, index;
} WorkItem;

static int compare_descending_cost(const void *left, const void *right) {
    const WorkItem *a = left, *b = right;
    if (a->cost != b->cost)
        return a->cost < b->cost ? 1 : -1;
    return (a->index > b->index) - (a->index < b->index);
}

static void sort_by_descending_cost(WorkItem *items, int64_t count) {
    qsort(items, (size_t)count, sizeof *items, compare_descending_cost);
}

/* Each round adds one sequence to every micro-batch: the costliest to the cheapest, and so on. */
int64_t *assign_micro_batches(const int64_t *costs, int64_t batch_count, int64_t batch_size) {
    int64_t sequence_count = batch_count * batch_size;
    WorkItem *sequences = NEW(WorkItem, sequence_count), *batches = NEW(WorkItem, batch_count);
    for (int64_t i = 0; i < sequence_count; i++)
        sequences[i] = (WorkItem){costs[i], i};
    sort_by_descending_cost(sequences, sequence_count);
    /* With equal costs, the first sequence is assigned to the first micro-batch. */
    for (int64_t i = 0; i < batch_count; i++)
        batches[i].index = batch_count - 1 - i;

    int64_t *unsorted = NEW(int64_t, sequence_count), *indices = NEW(int64_t, sequence_count);
    for (int64_t round = 0; round < batch_size; round++) {
        for (int64_t i = 0; i < batch_count; i++) {
            WorkItem sequence = sequences[round * batch_count + i];
            WorkItem *batch = &batches[batch_count - 1 - i];
            unsorted[batch->index * batch_size + round] = sequence.index;
            batch->cost += sequence.cost;
        }
        sort_by_descending_cost(batches, batch_count);
    }
    for (int64_t i = 0; i < sequence_count; i++)
        indices[i] = unsorted[batches[i / batch_size].index * batch_size + i % batch_size];
    free(unsorted);
    free(batches);
    free(sequences);
    return indices;
}
