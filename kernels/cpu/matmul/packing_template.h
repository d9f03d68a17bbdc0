/* Included by gemm_template.h: packs a GEMM's operands in the order in which a tile reads them. A
 * word is 32 bits: one fp32 operand, or two bf16 operands that are adjacent in k. */
#pragma once

#include "kernels/cpu/matmul/matmul.h"

#include <immintrin.h>
#include <string.h>

typedef __m512 Vector;

constexpr int LANES = 16;
constexpr int TILE_ROWS = 6; /* by TILE_VECTORS: 24 of the 32 registers */
constexpr int TILE_VECTORS = 4;
constexpr int PANEL = TILE_VECTORS * LANES; /* the columns of a tile */
/* The rows of a transposed `a` that are packed at a time: a multiple of TILE_ROWS and LANES. */
constexpr int A_PANEL = 48;
constexpr int WORD_BYTES = 4;
constexpr int OPERAND_BYTES = WORD_BYTES / PER_WORD;

/* Interleaves the words of the first (0) or second (1) halves of a and b. */
ISA_INLINE Vector vector_zip(Vector a, Vector b, int half) {
    __m512i order = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    return _mm512_permutex2var_ps(a, _mm512_add_epi32(order, _mm512_set1_epi32(8 * half)), b);
}

/* LANES words of a (k, columns) matrix. In bf16, each pairs an element of `row` with the one below
 * it. */
ISA_INLINE Vector load_k_words(const char *row, int64_t pitch) {
    if (PER_WORD == 1)
        return _mm512_loadu_ps(row);
    __m512i low = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)row));
    __m512i high = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(row + pitch)));
    return (Vector)_mm512_or_si512(low, _mm512_slli_epi32(high, 16));
}

ISA_INLINE const char *get_operand_address(Tensor tensor, int64_t row, int64_t col) {
    return (const char *)tensor.data + (row * tensor.stride + col) * OPERAND_BYTES;
}

/* The scalar fallback for edges: one word of `from`, whose rows index k if k_is_row, and whose
 * columns do otherwise. Elements outside `from` are zero. */
ISA_INLINE void pack_word(float *to, Tensor from, bool k_is_row, int64_t word, int64_t lane) {
    memset(to, 0, WORD_BYTES);
    for (int64_t i = 0; i < PER_WORD; i++) {
        int64_t row = k_is_row ? word * PER_WORD + i : lane;
        int64_t col = k_is_row ? lane : word * PER_WORD + i;
        if (row < from.rows && col < from.cols)
            memcpy((char *)to + i * OPERAND_BYTES, get_operand_address(from, row, col),
                   OPERAND_BYTES);
    }
}

/* Consecutive panels (words, width), from `from` (k, columns). */
ISA_INLINE void pack_k_rows(float *panels, int64_t width, Tensor from) {
    constexpr int PREFETCH_ROWS = 8;
    int64_t words = ceil_div(from.rows, PER_WORD), pitch = from.stride * OPERAND_BYTES;
    for (int64_t word = 0; word < words; word++) {
        bool is_complete_word = (word + 1) * PER_WORD <= from.rows;
        for (int64_t first = 0; first < from.cols; first += width)
            for (int64_t col = first; col < first + width; col += LANES) {
                float *to = panels + first * words + word * width + col - first;
                if (!is_complete_word || col + LANES > from.cols) {
                    for (int lane = 0; lane < LANES; lane++)
                        pack_word(to + lane, from, true, word, col + lane);
                    continue;
                }
                const char *at = get_operand_address(from, word * PER_WORD, col);
                UNROLLED_FOR(i, PER_WORD) { __builtin_prefetch(at + (PREFETCH_ROWS + i) * pitch); }
                *(Vector *)to = load_k_words(at, pitch);
            }
    }
}

/* Transposes LANES x LANES words into a panel. Each round of zipping moves one bit of the index
 * from row to column. */
ISA_INLINE void transpose_words(float *to, const char *from, int64_t pitch) {
    Vector rows[LANES], zipped[LANES];
    UNROLLED_FOR(i, LANES) {
        rows[i] = _mm512_loadu_ps(from + i * pitch);
        __builtin_prefetch(from + (i + LANES) * pitch);
    }
    UNROLLED_FOR(round, __builtin_ctz(LANES)) {
        UNROLLED_FOR(i, LANES) {
            zipped[i] = vector_zip(rows[i / 2], rows[(i + LANES) / 2], i % 2);
        }
        UNROLLED_FOR(i, LANES) { rows[i] = zipped[i]; }
    }
    UNROLLED_FOR(i, LANES) { *(Vector *)(to + (int64_t)i * PANEL) = rows[i]; }
}

/* The same panels, from `from` (columns, k). */
ISA_NOINLINE void pack_k_columns(float *panels, Tensor from) {
    int64_t words = ceil_div(from.cols, PER_WORD);
    for (int64_t row = 0; row < round_up(from.rows, PANEL); row += LANES) {
        float *to = panels + row / PANEL * PANEL * words + row % PANEL;
        int64_t word = 0;
        for (; row + LANES <= from.rows && (word + LANES) * PER_WORD <= from.cols; word += LANES)
            transpose_words(to + word * PANEL, get_operand_address(from, row, word * PER_WORD),
                            from.stride * OPERAND_BYTES);
        for (; word < words; word++)
            for (int lane = 0; lane < LANES; lane++)
                pack_word(to + word * PANEL + lane, from, false, word, row + lane);
    }
}

ISA_NOINLINE void pack_panels(float *panels, Tensor from) { pack_k_rows(panels, PANEL, from); }
ISA_NOINLINE void pack_a_panel(float *a_panel, Tensor from) { pack_k_rows(a_panel, A_PANEL, from); }

/* Prefetches the first `count` rows into the L2 cache, and returns the rest. */
ISA_INLINE Tensor prefetch_rows(Tensor rows, int64_t count) {
    for (; count > 0 && rows.rows > 0; count--) {
        for (int64_t col = 0; col < rows.cols; col += LINE_BYTES / OPERAND_BYTES)
            __builtin_prefetch(get_operand_address(rows, 0, col), 0, 2);
        __builtin_prefetch(get_operand_address(rows, 0, rows.cols - 1), 0, 2);
        if (--rows.rows > 0)
            rows.data = (char *)rows.data + rows.stride * OPERAND_BYTES;
    }
    return rows;
}
