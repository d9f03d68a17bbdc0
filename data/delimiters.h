/* Finds where the documents of llm.c shards start. This reads every token, so the ranks partition
 * the scan, and the result is cached for as long as the shards are unchanged. */
#pragma once

#include "data/scan_cache.h"
#include "parallel/comm/world.h"

typedef struct {
    const char *path;
    int64_t token_count, delimiter;
} LlmCShard;

typedef struct {
    ScanCacheKey cache_key;
    int64_t count;
    int64_t *offsets; /* ascending, in tokens over all the shards; the caller frees them */
    bool was_scanned; /* false if loaded from the cache */
} Delimiters;

/* Uses the cache in `run_directory`, which may be null, and modifies no file. Collective. */
Delimiters find_delimiters_in_shards(World *world, const char *run_directory,
                                     const LlmCShard *shards, int64_t count);

/* Writes the cache. On rank 0. */
void store_delimiters(const Delimiters *delimiters, const char *run_directory);
