/* Checkpoints store these digests, so their definition must not change. */
#include "train/start/data_files.h"

#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/strings.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A file's sampled digest covers its document lengths and either all tokens (a small file) or
 * evenly spaced samples. Its full digest covers all tokens, and is 0 in a large corpus. */
constexpr int SMALL_FILE_TOKENS = 1 << 16;
constexpr int SAMPLE_COUNT = 8;
constexpr int SAMPLE_TOKENS = 1 << 10;
constexpr int SMALL_CORPUS_TOKENS = 1 << 24;

constexpr int DIGEST_WIDTH = 17;      /* 16 hexadecimal digits and a space */
constexpr int MAX_REPORTED_FILES = 8; /* per message */

static uint64_t compute_sampled_digest(Dataset *dataset, int64_t file) {
    int64_t token_count = dataset_get_file(dataset, file).token_count;
    uint64_t hash = dataset_hash_lengths(dataset, file);
    if (token_count <= SMALL_FILE_TOKENS)
        return dataset_hash_tokens(dataset, file, (Range){0, token_count}, hash);
    for (int64_t i = 0; i < SAMPLE_COUNT; i++) {
        Range sample = {(token_count - SAMPLE_TOKENS) * i / (SAMPLE_COUNT - 1), SAMPLE_TOKENS};
        hash = dataset_hash_tokens(dataset, file, sample, hash);
    }
    return hash;
}

static void write_file_entry(FILE *stream, Dataset *dataset, int64_t file, bool needs_full_digest) {
    DatasetFile metadata = dataset_get_file(dataset, file);
    uint64_t sampled_digest = compute_sampled_digest(dataset, file),
             full_digest = needs_full_digest ? sampled_digest : 0;
    if (needs_full_digest && metadata.token_count > SMALL_FILE_TOKENS)
        full_digest =
            dataset_hash_tokens(dataset, file, (Range){0, metadata.token_count}, sampled_digest);
    fprintf(stream, "%016" PRIx64 " %016" PRIx64 " ", sampled_digest, full_digest);
    for (const char *cursor = metadata.path; *cursor; cursor++)
        fputc(*cursor == '\n' ? '?' : *cursor, stream);
    fputc('\n', stream);
    record_heartbeat();
}

char *format_data_file_list(Dataset *const *datasets, int count) {
    char *text = nullptr;
    size_t bytes = 0;
    FILE *stream = open_memstream(&text, &bytes);
    bool needs_full_digest = summarize_datasets(datasets, count).token_count <= SMALL_CORPUS_TOKENS;
    for (int i = 0; stream && i < count; i++)
        for (int64_t file = 0; file < dataset_get_summary(datasets[i]).file_count; file++)
            write_file_entry(stream, datasets[i], file, needs_full_digest);
    if (!stream || ferror(stream) || fclose(stream) != 0)
        raise_runtime_error("cannot list the data files: %s", strerror(errno));
    return text;
}

typedef struct {
    uint64_t digest;
    const char *path;
} FileEntry;

typedef struct {
    char *text;
    FileEntry *entries;
    uint64_t *sorted_digests; /* the entries' digests, ascending */
    int64_t count;
} FileList;

/* Either all lines have a full digest or none has, so the first line decides. */
static bool has_full_digests(const char *text) {
    return strnlen(text, DIGEST_WIDTH) == DIGEST_WIDTH &&
           strtoull(text + DIGEST_WIDTH, nullptr, 16);
}

static int compare_digests(const void *left, const void *right) {
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static FileList file_list_parse(const char *text, bool uses_full_digests) {
    const size_t digests_width = (size_t)2 * DIGEST_WIDTH;
    int64_t capacity = (int64_t)(strlen(text) / digests_width);
    FileList list = {duplicate_string(text), NEW(FileEntry, capacity), NEW(uint64_t, capacity), 0};
    for (char *rest = list.text, *line; (line = strsep(&rest, "\n"));)
        if (strlen(line) > digests_width) {
            uint64_t digest = strtoull(uses_full_digests ? line + DIGEST_WIDTH : line, nullptr, 16);
            list.entries[list.count] = (FileEntry){digest, line + digests_width};
            list.sorted_digests[list.count++] = digest;
        }
    qsort(list.sorted_digests, (size_t)list.count, sizeof(uint64_t), compare_digests);
    return list;
}

static void file_list_free(FileList list) {
    free(list.text);
    free(list.entries);
    free(list.sorted_digests);
}

static bool has_content(FileList list, uint64_t digest) {
    return bsearch(&digest, list.sorted_digests, (size_t)list.count, sizeof digest,
                   compare_digests) != nullptr;
}

static bool has_path(FileList list, const char *path) {
    for (int64_t i = 0; i < list.count; i++)
        if (strcmp(list.entries[i].path, path) == 0)
            return true;
    return false;
}

static void append_change(char **changes, int *change_count, const char *path,
                          const char *description) {
    if (++*change_count <= MAX_REPORTED_FILES)
        append_string(changes, "%s%s %s", *changes ? ", " : "", path, description);
    else
        append_string(changes, ", and more");
}

static char *find_content_changes(FileList previous, FileList current) {
    char *changes = nullptr;
    int change_count = 0;
    for (FileEntry *entry = current.entries;
         entry < current.entries + current.count && change_count <= MAX_REPORTED_FILES; entry++)
        if (!has_content(previous, entry->digest))
            append_change(&changes, &change_count, entry->path,
                          has_path(previous, entry->path) ? "has changed" : "is new");
    for (FileEntry *entry = previous.entries;
         entry < previous.entries + previous.count && change_count <= MAX_REPORTED_FILES; entry++)
        if (!has_content(current, entry->digest) && !has_path(current, entry->path))
            append_change(&changes, &change_count, entry->path, "is missing");
    return changes;
}

static char *find_order_change(FileList previous, FileList current) {
    int64_t i = 0;
    while (i < previous.count && i < current.count &&
           previous.entries[i].digest == current.entries[i].digest)
        i++;
    if (i < current.count)
        return format_string("%s is out of order, or a copy of another file",
                             current.entries[i].path);
    return i < previous.count ? format_string("%s is missing", previous.entries[i].path) : nullptr;
}

/* Finds edits that the sampled digests miss. The file lists of `previous` and `current` match. */
static char *find_edited_files(const CorpusRecord *previous, const CorpusRecord *current,
                               FileList files) {
    char *changes = nullptr;
    int change_count = 0;
    for (int64_t i = 0; i < min64(previous->file_count, min64(current->file_count, files.count)) &&
                        change_count <= MAX_REPORTED_FILES;
         i++)
        if (previous->file_digests[i] != current->file_digests[i])
            append_change(&changes, &change_count, files.entries[i].path, "has changed");
    return changes;
}

char *find_corpus_changes(const CorpusRecord *previous, const CorpusRecord *current) {
    if (!previous->files)
        return nullptr;
    bool uses_full_digests = has_full_digests(previous->files) && has_full_digests(current->files);
    FileList previous_list = file_list_parse(previous->files, uses_full_digests),
             current_list = file_list_parse(current->files, uses_full_digests);
    char *changes = find_content_changes(previous_list, current_list);
    changes = changes ? changes : find_order_change(previous_list, current_list);
    changes = changes ? changes : find_edited_files(previous, current, current_list);
    file_list_free(previous_list);
    file_list_free(current_list);
    return changes;
}

char *find_common_data_file(const char *files, const char *other_files) {
    bool uses_full_digests = has_full_digests(files) && has_full_digests(other_files);
    FileList list = file_list_parse(files, uses_full_digests),
             other_list = file_list_parse(other_files, uses_full_digests);
    char *path = nullptr;
    for (int64_t i = 0; i < list.count && !path; i++)
        if (has_content(other_list, list.entries[i].digest))
            path = duplicate_string(list.entries[i].path);
    file_list_free(list);
    file_list_free(other_list);
    return path;
}

static int compare_paths(const void *left, const void *right) {
    return strcmp(((const FileEntry *)left)->path, ((const FileEntry *)right)->path);
}

FileMatch *match_data_files(const char *listed_files, const char *files) {
    bool uses_full_digests = has_full_digests(listed_files) && has_full_digests(files);
    FileList listed = file_list_parse(listed_files, uses_full_digests),
             list = file_list_parse(files, uses_full_digests);
    int64_t next = 0;
    while (next < listed.count && !has_content(list, listed.entries[next].digest))
        next++;
    FileMatch *matches = NEW(FileMatch, list.count);
    for (int64_t i = 0; i < list.count; i++) {
        uint64_t digest = list.entries[i].digest;
        if (next < listed.count && listed.entries[next].digest == digest) {
            matches[i] = FILE_IN_ORDER;
            next++;
        } else if (has_content(listed, digest)) {
            matches[i] = FILE_LISTED;
        }
    }
    qsort(listed.entries, (size_t)listed.count, sizeof(FileEntry), compare_paths);
    for (int64_t i = 0; i < list.count; i++)
        if (matches[i] == FILE_UNLISTED &&
            bsearch(&list.entries[i], listed.entries, (size_t)listed.count, sizeof(FileEntry),
                    compare_paths))
            matches[i] = FILE_EDITED;
    file_list_free(listed);
    file_list_free(list);
    return matches;
}
