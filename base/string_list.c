#include "base/string_list.h"

#include "base/strings.h"

void string_list_append(StringList *list, const char *text) {
    string_list_append_owned(list, duplicate_string(text));
}

/* The capacity is a power of two, so most calls reallocate to the same size and copy nothing. */
void string_list_append_owned(StringList *list, char *text) {
    int64_t capacity = 1;
    while (capacity <= list->count)
        capacity *= 2;
    list->items = (char **)heap_resize((void *)list->items, capacity, sizeof(char *));
    list->items[list->count++] = text;
}

void string_list_free(StringList *list) {
    for (int i = 0; i < list->count; i++)
        free(list->items[i]);
    free((void *)list->items);
    *list = (StringList){};
}
