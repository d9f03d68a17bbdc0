/* One bit for each index, in bytes on the heap. A null bitset has no bit set. */
#pragma once

#include "base/heap.h"
#include "base/integers.h"

static inline int64_t bitset_count_bytes(int64_t bit_count) { return ceil_div(bit_count, 8); }

/* Returns a bitset with all bits clear. The caller frees it. */
static inline uint8_t *bitset_create(int64_t bit_count) {
    return NEW(uint8_t, bitset_count_bytes(bit_count));
}

static inline bool bitset_has(const uint8_t *bits, int64_t index) {
    return bits && (bits[index / 8] >> index % 8 & 1);
}

static inline void bitset_add(uint8_t *bits, int64_t index) { bits[index / 8] |= 1U << index % 8; }
