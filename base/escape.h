/* Escapes untrusted text for display. No function here allocates. */
#pragma once

/* One line of UTF-8 without terminal control sequences. A control character, an invisible mark or
 * an invalid byte becomes \n, \t or \xNN. Text that exceeds the buffer is truncated and ends in
 * "...". Returned by value: escape_string(path).text */
typedef struct {
    char text[4096];
} EscapedString;
EscapedString escape_string(const char *text);

bool is_utf8(const char *text);
