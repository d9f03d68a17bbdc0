/* Assigns a step's sequences to micro-batches, as a pure function of their costs. */
#pragma once

#include <stdint.h>

/* Partitions batch_count * batch_size sequences into micro-batches of nearly equal total cost.
 * Returns the sequence indices, (batch_count, batch_size), which the caller frees. Micro-batches
 * are in descending order of cost, so that adjacent ones, which run concurrently, differ least. */
int64_t *assign_micro_batches(const int64_t *costs, int64_t batch_count, int64_t batch_size);
