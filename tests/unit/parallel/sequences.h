/* Seeded packed sequences for the tests of token partitions and ring plans. */
#pragma once

#include "base/packed_sequence.h"

typedef enum {
    ONE_DOCUMENT,
    TINY_DOCUMENTS,
    UNIFORM_LENGTHS,
    HEAVY_TAIL,
    ONE_LONG_OUTLIER,
    DISTRIBUTION_COUNT
} Distribution;

/* Token i has id i and target i + 1. */
PackedSequence make_sequence_from_segments(const int32_t *segment_lengths, int64_t count);
PackedSequence make_random_sequence(Distribution distribution, int64_t length, uint64_t seed);
