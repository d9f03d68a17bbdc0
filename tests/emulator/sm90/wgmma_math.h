/* The arithmetic of one wgmma instruction for one warp: 16 rows of the result. */
#pragma once

#include "tests/emulator/sm90/layouts.h"

namespace emulator {

constexpr int WARP_ROWS = 16;
constexpr int MAX_WGMMA_N = 256;

/* values (WGMMA_K, count) = the operand's elements from `first` along M or N. Both are multiples
 * of 8. */
void unpack_operand(float *values, const char *shared, const OperandLayout &layout, Major major,
                    int first, int count);

/* d (WARP_ROWS, column_count) += a^T b, for a (WGMMA_K, WARP_ROWS) and b (WGMMA_K, column_count).
 * Products of bf16 are exact in fp32, so the result is the same with and without FMA. */
void multiply_accumulate(float *d, const float *a, const float *b, int column_count);

} // namespace emulator
