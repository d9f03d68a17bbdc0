/* Caches the result of a pass over data files in the run directory, for as long as the files are
 * unchanged. A result is an array of 64-bit words. Local. */
#pragma once

#include <stdint.h>

typedef struct {
    const char *kind;     /* a string literal, which starts the cache file's name */
    uint64_t paths_hash;  /* completes that name */
    uint64_t status_hash; /* of the data files' sizes and times */
} ScanCacheKey;

void scan_cache_add_file(ScanCacheKey *key, const char *path);

/* Returns null if the cache file is absent, stale or corrupt. The caller frees the words. */
[[nodiscard]] void *scan_cache_load(ScanCacheKey key, const char *run_directory,
                                    int64_t *word_count);

/* A failure is only a warning, since the next job can scan again. */
void scan_cache_store(ScanCacheKey key, const char *run_directory, const void *words,
                      int64_t word_count);
