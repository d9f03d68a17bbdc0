/* Host allocations that raise a runtime error on failure. Release them with free(). */
#pragma once

#include "base/error.h"

#include <stdlib.h>

/* Returns `count` zeroed elements of `size` bytes. Never null, even if `count` is 0. */
void *heap_allocate(int64_t count, size_t size) __attribute__((returns_nonnull));
#define NEW(type, count) ((type *)heap_allocate(count, sizeof(type)))

/* As realloc: new elements are not zeroed. */
void *heap_resize(void *memory, int64_t count, size_t size) __attribute__((returns_nonnull));
