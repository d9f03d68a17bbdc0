/* The dataset names, record types and attributes that the writer and reader of index.h5 share. */
#pragma once

#include "checkpoints/index.h"

#define VERSION "format_version"
#define TENSORS "manifest/tensors"
#define SHARDS "manifest/pieces"
#define CHECKSUMS "manifest/checksums"
#define CONFIG "manifest/config"
#define SOURCES "manifest/sources"
#define HF_ASSETS_GROUP "hugging_face"
#define TOKENIZER_DIGEST "manifest/tokenizer_digest"
#define STOP_TOKENS "manifest/stop_token_ids"
/* This attribute is present exactly when the index stores a tokenizer record. */
#define HAS_CONVERSATIONS "has_conversations"

/* The caller closes these. */
hid_t create_string_type(const Hdf5File *file, size_t bytes);
hid_t create_tensor_record_type(const Hdf5File *file);
hid_t create_shard_record_type(const Hdf5File *file);
hid_t create_source_record_type(const Hdf5File *file);

/* Writes the numeric attributes if `file->is_writing`, and otherwise reads them. */
void read_or_write_attributes(const Hdf5File *file, CheckpointInfo *info);

/* Rejects a format version above FORMAT_VERSION. */
Hdf5File index_open_file(const char *directory, bool is_header_checked);
bool index_has(const Hdf5File *file, const char *name);

/* `count` is at least 1. */
void index_write_list(const Hdf5File *file, const char *name, hid_t type, const void *records,
                      int64_t count);

/* Rejects a list of more than `max_count` records. The caller frees these. */
void *index_read_list(const Hdf5File *file, const char *name, hid_t type, int64_t max_count,
                      int64_t *count);
char *index_read_text(const Hdf5File *file, const char *name);

void index_write_corpus(const Hdf5File *file, const CorpusRecord *record);
