/* HF assets are the small files next to a Hugging Face model's weights: its configs, tokenizer and
 * chat templates. Checkpoints store them, so an export needs no other input. Local. */
#pragma once

#include "data/tokenizer_record.h"
#include "io/small_file.h"

/* Reads the non-empty assets in `directory`. */
[[nodiscard]] FileSet hf_assets_read(const char *directory);

/* The record of the tokenizer `name`: `bytes`, a directory, one of its files, or a name in the
 * hub's cache. It has only its label if no tokenizer is there. */
[[nodiscard]] TokenizerRecord tokenizer_record_load(const char *name);

/* Creates and syncs `files` in `directory`, which must exist. */
void hf_assets_write(const char *directory, const FileSet *files);

/* Deletes the assets in `directory`, config.json first. Links are not followed. */
void hf_assets_remove(const char *directory);
