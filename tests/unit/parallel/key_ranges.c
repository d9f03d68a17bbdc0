#include "tests/unit/parallel/key_ranges.h"

#include "base/heap.h"
#include "base/integers.h"
#include "base/random.h"

enum { CAUSAL, FULL, WINDOW, UNEVEN, NO_KEYS, KIND_COUNT };

RandomBlock make_random_block(uint64_t seed, int64_t query_count, int64_t max_run_length) {
    uint64_t key = random_key(seed, "block"), draw_count = 0;
    RandomBlock block = {.key_ranges = NEW(int32_t, 2 * (query_count + max_run_length))};
    int64_t lo = 0, hi = 0;
#define RANDOM_BELOW(limit) ((int64_t)(random_bits(key, draw_count++) % (uint64_t)(limit)))
    while (block.queries < query_count) {
        int64_t kind = RANDOM_BELOW(2) ? RANDOM_BELOW(WINDOW) : RANDOM_BELOW(KIND_COUNT);
        int64_t scale = 1 + (max_run_length - 1) / (1 + 3 * RANDOM_BELOW(4)),
                count = 1 + RANDOM_BELOW(scale);
        if (kind == NO_KEYS ||
            RANDOM_BELOW(4) > 0) /* otherwise it shares the previous run's keys */
            lo = hi += RANDOM_BELOW(3);
        if (kind != NO_KEYS && RANDOM_BELOW(2))
            hi += RANDOM_BELOW(scale);
        hi += kind == FULL;
        for (; count > 0; count--, block.queries++) {
            hi += kind == UNEVEN ? RANDOM_BELOW(3) : kind == CAUSAL || kind == WINDOW;
            lo += kind == WINDOW && hi - lo > scale / 2 + 1;
            block.key_ranges[2 * block.queries] = cast_to_int(lo);
            block.key_ranges[2 * block.queries + 1] = cast_to_int(hi);
        }
    }
    block.keys = hi + 1;
    return block;
}
