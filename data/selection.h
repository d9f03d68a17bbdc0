/* The pairs of one epoch of a source. They are cut into units, which are numbered so that a sampler
 * can permute them: segments of at most seq_len pairs under `fit`, and single pairs under `split`.
 * Uses under a byte for each document of the dataset, or 16 for each range of a remainder. */
#pragma once

#include "data/loader.h"

typedef struct {
    const Dataset *dataset;
    Packing packing; /* `fit` if any document is masked, as `split` would cut it */
    int64_t seq_len;
    const uint8_t *masked_documents;
    uint8_t *excluded_documents;
    OverlongDocuments overlong;

    /* Its items are the dataset's documents, unless it is a remainder, which lists them here. */
    Range *ranges;
    int64_t item_count;

    int64_t unit_count, pair_count;
    int64_t *block_first_units; /* (block_count): the first unit of each block of 16 items */
    int64_t block_count;
} PairSelection;

/* May be empty. Borrows source->masked_documents. */
PairSelection selection_create(const LoaderSource *source, LoaderOptions options);

/* `selection` without the `consumed` pairs, and without masked documents that have any. */
PairSelection selection_create_remainder(const PairSelection *selection, RangeList consumed);

void selection_free(PairSelection *selection);

/* It is an input error if no target is selected, or if options.overlong rejects a document. */
void selection_check(const PairSelection *selection, const LoaderSource *source,
                     LoaderOptions options);

/* Empty for an excluded document. */
Range selection_get_item_pairs(const PairSelection *selection, int64_t item);

/* The pairs from a unit's start to the end of its item. */
Range selection_get_unit_pairs(const PairSelection *selection, int64_t unit);

/* Folds the items' lengths into `hash`. */
uint64_t selection_hash_lengths(const PairSelection *selection, uint64_t hash);
