/* A dataset: tokenized documents in files that are read on demand. A document of n tokens has n - 1
 * (input, target) pairs. Local unless marked, and not thread-safe. */
#pragma once

#include "base/integers.h"
#include "data/paths.h"
#include "data/tokenizer_record.h"
#include "parallel/comm/world.h"

#define SAME_DATA_ADVICE "Give every node the same files under the same paths"

typedef struct Dataset Dataset;

typedef struct {
    int64_t file_count, document_count, token_count;
    int64_t pair_count;          /* of input and target, before the loss mask */
    int64_t max_document_length; /* in tokens */
    int64_t vocab_size;          /* 0 if no file declares one */
    const char *tokenizer;       /* the first label that a file declares, or null */
    bool has_loss_mask;
} DatasetSummary;

/* Each path is a file, a directory or a glob. `key` is the config key, for messages. */
Dataset *dataset_open(const char *key, char *const *paths, int count);

/* As dataset_open, but the ranks partition the scan of llm.c shards, or load its result from
 * `run_directory` if dataset_store_shard_index cached it there. Modifies no file. Collective. */
Dataset *dataset_open_collective(World *world, const char *run_directory, const char *key,
                                 char *const *paths, int count, PathFilter filter);

/* Caches the result of the shard scan. Does nothing on other ranks than 0, or without a scan. */
void dataset_store_shard_index(Dataset *dataset, const char *run_directory);

void dataset_close(Dataset *dataset);

DatasetSummary dataset_get_summary(const Dataset *dataset);

/* Combines the summaries of `count` datasets. The tokenizer is the first that is declared. */
DatasetSummary summarize_datasets(Dataset *const *datasets, int count);

typedef struct {
    const char *path;
    const char *format_name; /* "HDF5", "llm.c", ... */
    int64_t token_count;
    int64_t vocab_size;               /* 0 if the file declares none */
    const char *key;                  /* the dataset's */
    const TokenizerRecord *tokenizer; /* without its files */
} DatasetFile;

DatasetFile dataset_get_file(const Dataset *dataset, int64_t file);

/* The documents that start in a file, and the file in which a document with tokens starts. */
Range dataset_get_file_documents(const Dataset *dataset, int64_t file_index);
const char *dataset_get_document_path(const Dataset *dataset, int64_t document);

/* Hashes of one file's content, independent of its storage format: of its document offsets, and of
 * the ids and mask of `tokens` combined with `hash`. An invalid or unreadable id is not an error
 * here; the step that reads it reports it. */
uint64_t dataset_hash_lengths(const Dataset *dataset, int64_t file_index);
uint64_t dataset_hash_tokens(Dataset *dataset, int64_t file_index, Range tokens, uint64_t hash);

/* The tokenizer files that one file stores. Whether the files share a tokenizer is for the caller
 * to check. */
[[nodiscard]] FileSet dataset_read_tokenizer_files(Dataset *dataset, int64_t file_index);

/* Makes later reads reject an id outside [0, `vocab_size`), with its file and offset. A small
 * dataset is checked immediately. */
void dataset_set_vocab_size(Dataset *dataset, int64_t vocab_size);

/* Reads and validates every token and mask value. */
void dataset_verify(Dataset *dataset);

/* For messages: "data.train (books/a.txt, ...)". The caller frees it. */
char *format_dataset_name(const Dataset *dataset);

/* In tokens. In llm.c shards, a document's last token is the delimiter that starts the next. */
int64_t dataset_get_document_length(const Dataset *dataset, int64_t document);

/* A pair's index is the offset of its input token, counted over all files. */
Range dataset_get_document_pairs(const Dataset *dataset, int64_t document);

/* `pairs` must lie within one document. A target excluded by the loss mask is NO_TOKEN. */
void dataset_read(Dataset *dataset, Range pairs, int32_t *inputs, int32_t *targets);
bool dataset_has_target(Dataset *dataset, Range pairs);

/* Fills ids and is_target (dataset_get_document_length). A document's first token is never a
 * target. */
void dataset_read_document(Dataset *dataset, int64_t document, int32_t *ids, bool *is_target);
