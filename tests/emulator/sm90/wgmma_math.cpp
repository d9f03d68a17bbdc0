#include "tests/emulator/sm90/wgmma_math.h"

#include <cstring>

#if defined(__x86_64__)
#define CLONED_FOR_AVX2 [[gnu::target_clones("arch=x86-64-v3", "default")]]
#else
#define CLONED_FOR_AVX2
#endif

namespace emulator {
namespace {

using Bf16x8 [[gnu::vector_size(16)]] = uint16_t;
using Uint32x8 [[gnu::vector_size(32)]] = uint32_t;
using Float8 [[gnu::vector_size(32)]] = float;

/* Three perfect shuffles transpose an 8 x 8 matrix. */
[[gnu::always_inline]] inline void transpose_core_matrix(Bf16x8 (&rows)[8]) {
#pragma GCC unroll 3
    for (int round = 0; round < 3; round++) {
        Bf16x8 shuffled[8];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            Bf16x8 x = rows[i], y = rows[i + 4];
            shuffled[2 * i] = __builtin_shufflevector(x, y, 0, 8, 1, 9, 2, 10, 3, 11);
            shuffled[2 * i + 1] = __builtin_shufflevector(x, y, 4, 12, 5, 13, 6, 14, 7, 15);
        }
        memcpy(rows, shuffled, sizeof rows);
    }
}

} // namespace

/* The rows of an 8 x 8 core matrix are swizzle_bytes apart, in either major. */
CLONED_FOR_AVX2 void unpack_operand(float *values, const char *shared, const OperandLayout &layout,
                                    Major major, int first, int count) {
    const uint32_t span = layout.swizzle_bytes;
    for (int mn = 0; mn < count; mn += 8)
        for (int k = 0; k < WGMMA_K; k += 8) {
            uint32_t address = compute_linear_address(layout, major, first + mn, k);
            Bf16x8 rows[8];
            for (int i = 0; i < 8; i++)
                memcpy(&rows[i], shared + swizzle_address(address + i * span, span),
                       sizeof rows[i]);
            if (major == K_MAJOR)
                transpose_core_matrix(rows);
            for (int i = 0; i < 8; i++) {
                Uint32x8 widened = __builtin_convertvector(rows[i], Uint32x8) << 16;
                memcpy(values + (k + i) * count + mn, &widened, sizeof widened);
            }
        }
}

/* Not instrumented: its arrays are the emulator's own, and it is most of a Hopper kernel's time. */
CLONED_FOR_AVX2 [[gnu::no_sanitize("address", "undefined")]] void
multiply_accumulate(float *d, const float *a, const float *b, int column_count) {
    using Unaligned [[gnu::aligned(4), gnu::may_alias]] = Float8;
    for (int column = 0; column < column_count; column += 16)
        for (int row = 0; row < WARP_ROWS; row += 4) {
            Float8 sums[4][2] = {};
#pragma GCC unroll 16
            for (int k = 0; k < WGMMA_K; k++) {
                auto *b_row = reinterpret_cast<const Unaligned *>(b + k * column_count + column);
#pragma GCC unroll 8
                for (int i = 0; i < 8; i++)
                    sums[i / 2][i % 2] += a[k * WARP_ROWS + row + i / 2] * b_row[i % 2];
            }
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++)
                reinterpret_cast<Unaligned *>(d + (row + i / 2) * column_count + column)[i % 2] +=
                    sums[i / 2][i % 2];
        }
}

} // namespace emulator
