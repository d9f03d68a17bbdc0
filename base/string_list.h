/* A growable array of heap-allocated strings. */
#pragma once

/* Owns its strings. A zeroed list is empty. */
typedef struct {
    char **items;
    int count;
} StringList;

/* Appends a copy of `text`. */
void string_list_append(StringList *list, const char *text);

/* Appends the heap-allocated `text`, and takes ownership of it. */
void string_list_append_owned(StringList *list, char *text);

/* Frees the strings and the array, and leaves `list` empty. */
void string_list_free(StringList *list);
