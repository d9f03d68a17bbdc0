/* The definition of Dataset, shared by dataset.c, dataset_read.c and document_scan.c. */
#pragma once

#include "data/dataset.h"
#include "data/delimiters.h"
#include "data/file_format.h"
#include "data/paths.h"

constexpr int MAX_OPEN_FILES = 16;

typedef struct {
    const char *path;
    const FileFormat *format;
    FileMetadata metadata;
    int64_t bytes;
    int64_t first_token;
    void *reader; /* null while it is closed */
} DataFile;

struct Dataset {
    char *key;
    StringList paths;
    DataFile *files;
    /* (document_count + 1): each document's offset in tokens over all files, then the end. */
    int64_t *starts;
    /* (document_count + 1): whether the token at starts[i] is an llm.c delimiter, and so also the
     * last token of the previous document. */
    bool *overlaps;
    Delimiters delimiters; /* of the llm.c shards; kept only until they are cached */
    DatasetSummary summary;
    int64_t expected_vocab_size; /* 0 until dataset_set_vocab_size */

    DataFile *open_files[MAX_OPEN_FILES]; /* a ring buffer: the oldest is closed first */
    int64_t open_count;                   /* cumulative */

    int64_t ids[READ_TOKENS]; /* the result of the last read */
    double mask[READ_TOKENS];
};

/* Returns the file's size on disk. */
int64_t get_data_file_bytes(const char *path);

/* Opens `file` if it is closed, which may close another. */
void *data_file_get_reader(Dataset *dataset, DataFile *file);
void data_file_close(DataFile *file);

/* Raises an input error if the read of `name` at `offset` failed, or if `file` changed size. */
void data_file_check_read(const DataFile *file, bool is_read, const char *name, int64_t offset);

/* Returns the last file that starts at or before `token`, which skips empty files. */
DataFile *dataset_find_file(const Dataset *dataset, int64_t token);

/* Returns the first document that starts after `token`, or document_count. */
int64_t dataset_find_document_after(const Dataset *dataset, int64_t token);
