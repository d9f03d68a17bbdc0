/* Counter-based random numbers: a value is a function of a key and an index, so any rank can draw
 * any part of a sequence. Stored runs depend on these functions: their values never change. */
#pragma once

#include <stdint.h>

/* Returns the key of the sequence `name`. */
uint64_t random_key(uint64_t seed, const char *name);

uint64_t random_bits(uint64_t key, uint64_t index);

/* In (0, 1). */
double random_uniform(uint64_t key, uint64_t index);

/* Mean 0, standard deviation 1. */
float random_normal(uint64_t key, uint64_t index);
