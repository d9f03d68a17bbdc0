/* Parses JSON files. Local. */
#pragma once

#include "io/small_file.h"

#include <jansson.h>

/* Parses a JSON object from UTF-8 `content`. Any other content raises an input error that names
 * `path`. */
json_t *json_parse(FileBuffer content, const char *path);

/* The same for a tokenizer's files. Jansson rejects U+0000 in a key, so in every string U+0000
 * becomes U+0001 "0", and U+0001 becomes U+0001 "1". Every number becomes a real, since
 * transformers writes "no limit" as an integer of 31 digits. The second returns null on failure. */
json_t *json_parse_with_null_keys(FileBuffer content, const char *path);
json_t *json_try_parse_with_null_keys(FileBuffer content);

/* Returns `content` without its byte-order mark. The caller frees it. */
char *json_decode_text(FileBuffer content);

/* Rejects `content` with so many values that parsing would use many times its size in memory. */
void json_check_value_count(FileBuffer content, const char *path);

/* Returns null if `key` is absent or is JSON null. */
json_t *json_get_optional(const json_t *object, const char *key);

/* Returns "" if `value` is not a string. */
const char *json_get_string(const json_t *value);
