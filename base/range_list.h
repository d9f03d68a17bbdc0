/* A growable array of ranges. */
#pragma once

#include "base/heap.h"
#include "base/integers.h"

/* A zeroed list is empty. The caller frees `items`. */
typedef struct {
    Range *items;
    int64_t count;
} RangeList;

/* Ignores a range whose count is not positive. The capacity doubles at each power of two. */
static inline void range_list_append(RangeList *list, Range range) {
    if (range.count <= 0)
        return;
    if ((list->count & (list->count - 1)) == 0)
        list->items = heap_resize(list->items, max64(1, 2 * list->count), sizeof range);
    list->items[list->count++] = range;
}
