#include "io/json_parse.h"

#include "base/escape.h"
#include "base/heap.h"

#include <string.h>

constexpr int MAX_VALUE_COUNT = 1 << 22;

/* JSON is UTF-8, which Jansson validates. RFC 8259 lets a parser ignore a byte order mark. */
static FileBuffer decode_text(FileBuffer content) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    int64_t skipped_bytes = strncmp(content.data, byte_order_mark, strlen(byte_order_mark)) == 0
                                ? (int64_t)strlen(byte_order_mark)
                                : 0;
    FileBuffer text = {NEW(char, content.bytes - skipped_bytes + 1),
                       content.bytes - skipped_bytes};
    memcpy(text.data, content.data + skipped_bytes, (size_t)text.bytes);
    return text;
}

char *json_decode_text(FileBuffer content) { return decode_text(content).data; }

/* Takes ownership of `text`. JSON can hold control characters only as escapes. */
static FileBuffer escape_null_characters(FileBuffer text) {
    char *escaped = NEW(char, text.bytes + text.bytes / 6 + 1), *end = escaped;
    for (const char *cursor = text.data; cursor < text.data + text.bytes;) {
        if (*cursor == '\\' && (!strncmp(cursor, "\\u0000", 6) || !strncmp(cursor, "\\u0001", 6))) {
            end = stpcpy(end, "\\u0001");
            cursor += 5;
        } else if (*cursor == '\\' && cursor[1] == '\\') {
            *end++ = *cursor++;
        }
        *end++ = *cursor++;
    }
    free(text.data);
    return (FileBuffer){escaped, end - escaped};
}

static json_t *load_value(FileBuffer content, bool has_null_keys, json_error_t *error) {
    FileBuffer text = decode_text(content);
    if (has_null_keys)
        text = escape_null_characters(text);
    json_t *value = json_loadb(text.data, (size_t)text.bytes,
                               has_null_keys ? JSON_DECODE_INT_AS_REAL : JSON_ALLOW_NUL, error);
    free(text.data);
    return value;
}

static json_t *load_object(FileBuffer content, bool has_null_keys, const char *path) {
    if (content.bytes == 0)
        raise_input_error("%s is empty", path);
    json_error_t error;
    json_t *value = load_value(content, has_null_keys, &error);
    if (!value && json_error_code(&error) == json_error_stack_overflow)
        raise_input_error("%s:%d: lists and objects are nested more than %d deep", path, error.line,
                          JSON_PARSER_MAX_DEPTH);
    if (!value && (!is_utf8(content.data) || memchr(content.data, 0, (size_t)content.bytes)))
        raise_input_error(
            "%s is not UTF-8 text, as JSON must be: it is binary, or in an encoding such as "
            "UTF-16 or Latin-1. Save it as UTF-8",
            path);
    if (!value)
        raise_input_error("%s:%d: invalid or truncated JSON: %s", path, error.line, error.text);
    if (!json_is_object(value))
        raise_input_error("%s holds a JSON list, but must hold an object", path);
    return value;
}

json_t *json_parse(FileBuffer content, const char *path) {
    return load_object(content, false, path);
}

json_t *json_parse_with_null_keys(FileBuffer content, const char *path) {
    return load_object(content, true, path);
}

json_t *json_try_parse_with_null_keys(FileBuffer content) {
    json_t *value = content.bytes ? load_value(content, true, nullptr) : nullptr;
    if (json_is_object(value))
        return value;
    json_decref(value);
    return nullptr;
}

/* A comma, bracket or brace precedes every value but the outermost. Strings seldom contain them. */
void json_check_value_count(FileBuffer content, const char *path) {
    int64_t value_count = 0;
    for (const char *cursor = content.data; cursor < content.data + content.bytes; cursor++)
        value_count += *cursor == ',' || *cursor == '[' || *cursor == '{';
    if (value_count > MAX_VALUE_COUNT)
        raise_input_error("%s has more than %d JSON values", path, MAX_VALUE_COUNT);
}

json_t *json_get_optional(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? nullptr : value;
}

const char *json_get_string(const json_t *value) {
    return json_is_string(value) ? json_string_value(value) : "";
}
