#include "base/strings.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static char *format_arguments(const char *format, va_list arguments) {
    char *result = nullptr;
    if (vasprintf(&result, format, arguments) < 0)
        raise_runtime_error("out of host memory");
    return result;
}

char *format_string(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *result = format_arguments(format, arguments);
    va_end(arguments);
    return result;
}

void append_string(char **text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *tail = format_arguments(format, arguments);
    va_end(arguments);
    size_t length = *text ? strlen(*text) : 0, tail_bytes = strlen(tail) + 1;
    *text = heap_resize(*text, (int64_t)(length + tail_bytes), 1);
    memcpy(*text + length, tail, tail_bytes);
    free(tail);
}

char *duplicate_string(const char *text) { return text ? format_string("%s", text) : nullptr; }

FormattedBytes format_bytes(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    int unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    FormattedBytes size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit ? 1 : 0, value, units[unit]);
    return size;
}
