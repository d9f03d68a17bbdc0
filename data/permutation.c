#include "data/permutation.h"

#include "base/error.h"
#include "base/random.h"

/* With halves of fewer bits, six rounds would make some permutations likelier than others. */
constexpr int ROUND_COUNT = 6;
constexpr int MIN_HALF_BITS = 4;

/* A Feistel network: a permutation of the numbers of 2 * half_bits bits. */
static uint64_t apply_feistel_network(uint64_t key, int half_bits, uint64_t value) {
    uint64_t mask = ((uint64_t)1 << half_bits) - 1;
    uint64_t high = value >> half_bits, low = value & mask;
    for (int round = 0; round < ROUND_COUNT; round++) {
        uint64_t mixed = high ^ (random_bits(key, low * ROUND_COUNT + round) & mask);
        high = low;
        low = mixed;
    }
    return high << half_bits | low;
}

int64_t permute_index(uint64_t key, int64_t count, int64_t index) {
    REQUIRE(index >= 0 && index < count);
    int half_bits = MIN_HALF_BITS;
    while ((count - 1) >> half_bits >> half_bits)
        half_bits++;
    /* Cycle walking: repeating the network until the value is below `count` permutes [0, count). */
    uint64_t value = (uint64_t)index;
    do
        value = apply_feistel_network(key, half_bits, value);
    while (value >= (uint64_t)count);
    return (int64_t)value;
}
