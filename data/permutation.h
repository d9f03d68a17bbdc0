/* A stateless shuffle. Resumed runs depend on its values, so they must not change. */
#pragma once

#include <stdint.h>

/* Entry `index` of the permutation of [0, count) that `key` chooses. */
int64_t permute_index(uint64_t key, int64_t count, int64_t index);
