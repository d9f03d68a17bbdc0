/* Reads and edits what surrounds a tokenizer's vocabulary: its class, its rules for text, its chat
 * templates and its special tokens, as transformers interprets them. Local. */
#pragma once

#include "data/tokenizer_record.h"
#include "io/json_parse.h"

/* The JSON object in the file `name`, with every number as a real. Null if the file is absent or
 * is not valid JSON. */
[[nodiscard]] json_t *parse_settings(const FileSet *files, const char *name);

/* Sets a key of the outermost object in the file `name`, which is created if it is absent. No other
 * byte changes: Jansson would not write every number back as it was. Takes ownership of `value`. */
void set_setting(FileSet *files, const char *name, const char *key, json_t *value);

/* The name of a rule that splits text differently in two tokenizers, or null. Each is given by its
 * tokenizer.json and its tokenizer_config.json. */
const char *find_different_text_rule(const json_t *first, const json_t *first_settings,
                                     const json_t *second, const json_t *second_settings);

/* An object of each chat template's text by name. The unnamed one is "default". */
[[nodiscard]] json_t *get_chat_templates(const FileSet *files);

/* Adds as stop tokens those of `candidates` that the record's tokenizer marks as special. */
void add_special_stop_tokens(TokenizerRecord *record, const int32_t *candidates, int64_t count);

/* Adds the eos_token_id of the record's config.json and generation_config.json to `destination`. */
void add_configured_stop_tokens(TokenizerRecord *destination, const TokenizerRecord *record);
