/* Builds and serializes JSON with Jansson. An allocation failure raises a runtime error. */
#pragma once

#include "base/file_set.h"

#include <jansson.h>

/* Returns JSON null if `value` is not finite. */
json_t *json_make_number(double value);

/* Returns JSON null if `text` is null. If `text` is not UTF-8, as a path may not be, its non-ASCII
 * bytes become question marks. */
json_t *json_make_string(const char *text);

/* These take ownership of `value`. */
void json_put(json_t *object, const char *key, json_t *value);
void json_push(json_t *array, json_t *value);

/* Sets keys of `object` from a json_pack format and its arguments: "{sI}", "size", size. */
void json_set(json_t *object, const char *format, ...);

/* Returns indented text with sorted keys and numbers that round-trip. Takes ownership of
 * `value`. */
FileBuffer json_serialize(json_t *value);

/* One line with no newline, in which numbers round-trip. Takes ownership of `value`; the caller
 * frees the result. */
char *json_format_line(json_t *value);

/* Prints that line to standard output. Takes ownership of `value`. */
void json_print(json_t *value);
