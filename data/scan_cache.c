#include "data/scan_cache.h"

#include "base/integers.h"
#include "base/random.h"
#include "base/strings.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

constexpr int WORD_BYTES = sizeof(uint64_t);

/* The words follow it in the file. */
typedef struct {
    int64_t word_count;
    uint64_t checksum; /* covers status_hash too, so it fails once a data file changes */
} Header;

void scan_cache_add_file(ScanCacheKey *key, const char *path) {
    struct stat status;
    if (stat(path, &status) != 0)
        raise_input_error("cannot open %s: %s", path, strerror(errno));
    /* A program that replaces a file can preserve its mtime, but not its ctime. */
    int64_t fields[] = {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                        status.st_ctim.tv_sec, status.st_ctim.tv_nsec};
    key->paths_hash = random_key(key->paths_hash, path);
    for (int i = 0; i < COUNT_OF(fields); i++)
        key->status_hash = random_bits(key->status_hash, (uint64_t)fields[i]);
}

static char *make_cache_path(ScanCacheKey key, const char *run_directory) {
    return format_string("%s/%s-%016" PRIx64 ".index", run_directory, key.kind, key.paths_hash);
}

static uint64_t compute_checksum(ScanCacheKey key, const uint64_t *words, int64_t word_count) {
    uint64_t hash = key.status_hash;
    for (int64_t i = 0; i < word_count; i++)
        hash = random_bits(hash, words[i]);
    return hash;
}

static uint64_t *read_words(FILE *file, ScanCacheKey key, int64_t *word_count) {
    Header header;
    struct stat status;
    if (fstat(fileno(file), &status) != 0 || fread(&header, sizeof header, 1, file) != 1 ||
        header.word_count != (status.st_size - (int64_t)sizeof header) / WORD_BYTES)
        return nullptr;
    uint64_t *words = NEW(uint64_t, header.word_count);
    if (fread(words, WORD_BYTES, (size_t)header.word_count, file) == (size_t)header.word_count &&
        compute_checksum(key, words, header.word_count) == header.checksum) {
        *word_count = header.word_count;
        return words;
    }
    free(words);
    return nullptr;
}

void *scan_cache_load(ScanCacheKey key, const char *run_directory, int64_t *word_count) {
    char *path = make_cache_path(key, run_directory);
    FILE *file = fopen(path, "rbe");
    free(path);
    if (!file)
        return nullptr;
    uint64_t *words = read_words(file, key, word_count);
    (void)fclose(file);
    return words;
}

void scan_cache_store(ScanCacheKey key, const char *run_directory, const void *words,
                      int64_t word_count) {
    char *path = make_cache_path(key, run_directory);
    Header header = {word_count, compute_checksum(key, words, word_count)};
    /* Removed first, so that no link is written through. A partial file fails its checksum. */
    FILE *file = remove(path) == 0 || errno == ENOENT ? fopen(path, "wbxe") : nullptr;
    bool is_written = file && fwrite(&header, sizeof header, 1, file) == 1 &&
                      fwrite(words, WORD_BYTES, (size_t)word_count, file) == (size_t)word_count;
    if (!file || fclose(file) != 0 || !is_written)
        warn("cannot write %s, so a resume will scan the %s again: %s", path, key.kind,
             strerror(errno));
    free(path);
}
