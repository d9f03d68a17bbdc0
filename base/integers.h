/* Arithmetic on sizes, which are int64_t everywhere. */
#pragma once

#include "base/error.h"

#include <limits.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* The indices [first, first + count). */
typedef struct {
    int64_t first, count;
} Range;

static inline int64_t get_range_end(Range range) { return range.first + range.count; }

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

static inline int cast_to_int(int64_t value) {
    REQUIRE(value >= INT_MIN && value <= INT_MAX);
    return (int)value;
}

/* Returns part `index` of [0, total) split into `part_count` ranges whose lengths differ by at most
 * one, the longer ones first. */
static inline Range partition_range(int64_t total, int64_t part_count, int64_t index) {
    int64_t base_count = total / part_count, remainder = total % part_count;
    Range part = {index * base_count + min64(index, remainder),
                  base_count + (index < remainder ? 1 : 0)};
    return part;
}

/* As partition_range, with boundaries only at multiples of `unit`. */
static inline Range partition_range_in_units(int64_t total, int64_t unit, int64_t part_count,
                                             int64_t index) {
    Range units = partition_range(ceil_div(total, unit), part_count, index);
    int64_t first = min64(units.first * unit, total);
    Range part = {first, min64(units.count * unit, total - first)};
    return part;
}

static inline Range intersect_ranges(Range a, Range b) {
    int64_t first = max64(a.first, b.first);
    Range overlap = {first, max64(0, min64(get_range_end(a), get_range_end(b)) - first)};
    return overlap;
}

/* For qsort: orders Ranges by `first`. */
static inline int compare_range_starts(const void *left, const void *right) {
    int64_t a = ((const Range *)left)->first, b = ((const Range *)right)->first;
    return (a > b) - (a < b);
}
