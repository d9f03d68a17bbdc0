/* The common interface of the data file formats, and format detection. */
#pragma once

#include "base/integers.h"
#include "data/tokenizer_record.h"

/* The maximum number of tokens in one read. */
constexpr int READ_TOKENS = 1 << 16;

#define MEGATRON_MAGIC "MMIDIDX\0\0"

typedef struct {
    int64_t document_count, token_count;
    int64_t vocab_size;        /* 0 if the file declares none */
    TokenizerRecord tokenizer; /* without its files; the caller frees it */
    bool has_loss_mask;
    int64_t delimiter; /* the id that starts a document in an llm.c shard, which has no offsets */
} FileMetadata;

/* Offsets count tokens from the file's start. Reads return the stored values unchecked, or false on
 * failure; the dataset validates them in the same way for every format. */
typedef struct {
    const char *name;
    /* A malformed file is an input error. `path` must outlive the reader. */
    void *(*open)(const char *path);
    void (*close)(void *reader);
    FileMetadata (*describe)(void *reader);
    bool (*read_offsets)(void *reader, int64_t *offsets); /* (documents + 1); null for llm.c */
    bool (*read_tokens)(void *reader, Range token_count, int64_t *ids);
    bool (*read_mask)(void *reader, Range token_count, double *mask); /* only with a loss mask */
    FileSet (*read_tokenizer_files)(void *reader); /* null if the format stores none */
} FileFormat;

extern const FileFormat TEXT_FORMAT, TOKEN_FILE_FORMAT, MEGATRON_FORMAT, LLM_C_FORMAT;

/* Rejects counts far larger than any real file's. */
void check_file_counts(const char *path, int64_t document_count, int64_t token_count);

/* Detects the format from the content. An unsupported format is an input error that names `key`. */
const FileFormat *detect_file_format(const char *key, const char *path);

/* The same for files of token ids. Returns null for any other file, readable or not. */
const FileFormat *detect_token_file_format(const char *path);
