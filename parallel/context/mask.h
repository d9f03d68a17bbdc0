/* The causal attention mask of a packed sequence: each token attends to a range of keys that ends
 * at itself, limited by its document's start and by the sliding window. */
#pragma once

#include "base/integers.h"
#include "base/packed_sequence.h"

typedef struct {
    bool documents; /* each segment attends only to itself */
    int64_t window; /* maximum keys per query, including itself; 0: no limit */
} MaskRule;

typedef struct {
    int64_t length;
    int32_t *starts;       /* token t attends to [starts[t], t]; non-decreasing */
    int64_t *pairs_before; /* (length + 1): prefix sums of the queries' key counts */
} SequenceMask;

/* Reads only the length and the segment lengths of `sequence`. */
SequenceMask mask_create(const PackedSequence *sequence, MaskRule rule);
void mask_free(SequenceMask *mask);

/* Returns the unmasked pair count of the queries [first, end). */
static inline int64_t mask_count_pairs(const SequenceMask *mask, int64_t first, int64_t end) {
    return mask->pairs_before[end] - mask->pairs_before[first];
}

/* Returns the number of keys that `token` attends to. */
static inline int64_t count_visible_keys(const SequenceMask *mask, int64_t token) {
    return token + 1 - mask->starts[token];
}

/* Returns the unmasked pair count of one document of `length` tokens. */
int64_t count_document_pairs(int64_t length, int64_t window);
