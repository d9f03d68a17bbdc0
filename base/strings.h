/* String formatting. Results are heap-allocated and the caller frees them, unless they are returned
 * by value. */
#pragma once

#include "base/heap.h"

char *format_string(const char *format, ...) PRINTF_LIKE(1, 2) __attribute__((returns_nonnull));

/* Appends formatted text to the heap-allocated `*text`, which may be null. */
void append_string(char **text, const char *format, ...) PRINTF_LIKE(2, 3);

/* Returns a copy of `text`, or null if `text` is null. */
char *duplicate_string(const char *text);

/* "1.5 GiB", by value, for use inside a message: format_bytes(n).text */
typedef struct {
    char text[24];
} FormattedBytes;
FormattedBytes format_bytes(int64_t bytes);
