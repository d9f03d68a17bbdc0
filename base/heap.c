#include "base/heap.h"

#include <inttypes.h>
#include <stdckdint.h>

static size_t compute_allocation_bytes(int64_t count, size_t size) {
    size_t bytes = 0;
    if (count < 0 || ckd_mul(&bytes, count, size))
        raise_runtime_error("cannot allocate %" PRId64 " elements of %zu bytes", count, size);
    return bytes ? bytes : 1;
}

static void *check_allocation(void *memory, size_t bytes) {
    if (!memory)
        raise_runtime_error("out of host memory: cannot allocate %zu bytes", bytes);
    return memory;
}

void *heap_allocate(int64_t count, size_t size) {
    size_t bytes = compute_allocation_bytes(count, size);
    return check_allocation(calloc(bytes, 1), bytes);
}

void *heap_resize(void *memory, int64_t count, size_t size) {
    size_t bytes = compute_allocation_bytes(count, size);
    return check_allocation(realloc(memory, bytes), bytes);
}
