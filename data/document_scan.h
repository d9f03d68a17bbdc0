/* One pass over all tokens of a dataset, divided among the ranks, that identifies each document by
 * its content. An id or mask that is invalid or unreadable is left to the step that reads it. */
#pragma once

#include "data/dataset.h"
#include "data/scan_cache.h"

typedef struct {
    Dataset *dataset;
    /* On rank 0: (documents) hashes of ids, and then of loss masks if the dataset has any. The
     * first is XXH3-64 of the ids as little-endian uint32, as in `longship prepare`. The second is
     * 0 unless the document is masked. Checkpoints store them, so their values never change. */
    uint64_t *hashes;
    /* On every rank: a bitset of the documents with a token, other than the first, that is not a
     * target. Null if the dataset has no loss mask. */
    uint8_t *masked_documents;
    ScanCacheKey cache_key;
    bool is_cache_stale;
} DocumentScan;

/* Reads the cache in `run_directory`, which may be null, and changes no file. Collective. */
DocumentScan scan_documents(World *world, Dataset *dataset, const char *run_directory);

/* Writes the cache, on rank 0 and for a large dataset. Local. */
void document_scan_store(const DocumentScan *scan, const char *run_directory);

/* Covers the ids and masks of the documents that start in a file. On rank 0. */
uint64_t document_scan_compute_file_digest(const DocumentScan *scan, int64_t file_index);

void document_scan_free(DocumentScan *scan);
