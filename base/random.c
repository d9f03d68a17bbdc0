#include "base/random.h"

#include <math.h>

/* SplitMix64's output function. */
static uint64_t mix_bits(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

uint64_t random_bits(uint64_t key, uint64_t index) {
    return mix_bits(key ^ mix_bits((index + 1) * 0x9e3779b97f4a7c15U));
}

uint64_t random_key(uint64_t seed, const char *name) {
    uint64_t key = random_bits(seed, 0);
    for (; *name; name++)
        key = random_bits(key, (unsigned char)*name);
    return key;
}

double random_uniform(uint64_t key, uint64_t index) {
    return ((double)(random_bits(key, index) >> 12) + 0.5) * 0x1p-52;
}

/* Box-Muller on the two halves of one draw. */
float random_normal(uint64_t key, uint64_t index) {
    uint64_t bits = random_bits(key, index);
    double radius = ((double)(bits >> 32) + 0.5) * 0x1p-32;
    double angle_fraction = (double)(bits & 0xffffffffU) * 0x1p-32;
    return (float)(sqrt(-2 * log(radius)) * cos(2 * M_PI * angle_fraction));
}
