/* Seeded random key ranges, with every kind of boundary that a mask and a token partition
 * produce. */
#pragma once

#include <stdint.h>

typedef struct {
    int32_t *key_ranges; /* (queries, 2); the caller frees it */
    int64_t queries, keys;
} RandomBlock;

/* Returns about `query_count` queries, in runs of at most `max_run_length`. */
RandomBlock make_random_block(uint64_t seed, int64_t query_count, int64_t max_run_length);
