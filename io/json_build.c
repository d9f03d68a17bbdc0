#include "io/json_build.h"

#include "base/strings.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

json_t *json_make_number(double value) { return isfinite(value) ? json_real(value) : json_null(); }

json_t *json_make_string(const char *text) {
    json_t *value = text ? json_string(text) : json_null();
    if (value)
        return value;
    char *ascii = duplicate_string(text);
    for (char *cursor = ascii; *cursor; cursor++)
        if ((unsigned char)*cursor > 127)
            *cursor = '?';
    value = json_string(ascii);
    free(ascii);
    return value;
}

void json_put(json_t *object, const char *key, json_t *value) {
    if (json_object_set_new(object, key, value) != 0)
        raise_runtime_error("out of host memory");
}

void json_push(json_t *array, json_t *value) {
    if (json_array_append_new(array, value) != 0)
        raise_runtime_error("out of host memory");
}

char *json_format_line(json_t *value) {
    char *line = json_dumps(value, JSON_REAL_PRECISION(17));
    if (!line)
        raise_runtime_error("out of host memory");
    json_decref(value);
    return line;
}

void json_print(json_t *value) {
    char *line = json_format_line(value);
    /* A failed write of a long line leaves the buffer empty, so the flush at exit would succeed. */
    if (puts(line) == EOF && errno != EPIPE)
        raise_runtime_error("cannot write to standard output: %s", strerror(errno));
    free(line);
}

/* Uses 15 digits if they round-trip, so that 0.1 is not written as 0.10000000000000001. */
FileBuffer json_serialize(json_t *value) {
    FileBuffer content = {};
    for (int digits = 15; !content.data; digits++) {
        char *text =
            json_dumps(value, JSON_INDENT(2) | JSON_SORT_KEYS | JSON_REAL_PRECISION(digits));
        json_t *parsed = text ? json_loads(text, JSON_ALLOW_NUL, nullptr) : nullptr;
        if (!parsed)
            raise_runtime_error("out of host memory");
        if (json_equal(value, parsed))
            content = (FileBuffer){format_string("%s\n", text), (int64_t)strlen(text) + 1};
        json_decref(parsed);
        free(text);
    }
    json_decref(value);
    return content;
}

void json_set(json_t *object, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    json_error_t error;
    json_t *members = json_vpack_ex(&error, 0, format, arguments);
    va_end(arguments);
    if (!members || json_object_update_new(object, members) != 0)
        raise_runtime_error("cannot build JSON: %s", members ? "out of host memory" : error.text);
}
