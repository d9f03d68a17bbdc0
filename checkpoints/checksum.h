/* The checksum of stored tensors: XXH64 with seed 0. It is part of the format. */
#pragma once

#include <stdint.h>

uint64_t compute_checksum(const void *data, int64_t bytes);
