/* Packs segments into sequences without splitting them: each sequence takes the longest remaining
 * segment that fits, until none does. */
#pragma once

#include "base/integers.h"

constexpr int NO_SEGMENT = -1;

/* Sequences are ordered by their first segments, and segments within one keep the input order. */
typedef struct {
    int64_t sequence_count;
    int32_t *first; /* index of each sequence's first segment */
    int32_t *next;  /* index of the next segment in the same sequence, or NO_SEGMENT */
} BestFitPacking;

/* Every segment has 1 to `seq_len` pairs. sequence_count does not depend on the segments' order. */
BestFitPacking pack_best_fit(const Range *segments, int32_t count, int64_t seq_len);
void best_fit_packing_free(BestFitPacking *packing);
