/* A template: c = a b in AVX-512, instantiated for fp32 and for bf16. Each instance defines TARGET
 * (../compiler.h) and PER_WORD, the operands in 32 bits, and then includes this file. Its entry
 * point is multiply_parts, at the end.
 *
 * A block of b is packed into panels that stay in the L2 cache. A few rows of a at a time are
 * multiplied by all of them, accumulating in a register tile. Each block is prefetched while the
 * previous one is multiplied, so repacking a weight for every GEMM costs little. */
#pragma once

#include "base/heartbeat.h"
#include "kernels/cpu/matmul/packing_template.h"

constexpr int BLOCK_K = 768;          /* in words */
constexpr int BLOCK_WORDS = 96 << 10; /* of a block of b, packed */
constexpr int BLOCK_ROWS = 32 * A_PANEL;
constexpr int BLOCK_COLS = 1024;
constexpr int PARTIAL_COLS = 256; /* instead of BLOCK_COLS, where `partial` is needed */
constexpr int PREFETCH_BYTES = 1024;

typedef struct {
    alignas(LINE_BYTES) float panels[BLOCK_WORDS];
    float a_panel[BLOCK_K * A_PANEL];
    float partial[BLOCK_ROWS * PARTIAL_COLS]; /* the sums so far, for a bf16 result */
} PackedOperands;
static_assert(sizeof(PackedOperands) <= SCRATCH_BYTES,
              "the packed operands must fit in a thread's scratch memory");

/* c + the dot GEMM of each word of a and of b. */
ISA_INLINE Vector vector_dot(Vector a, Vector b, Vector c) {
#if PER_WORD == 2
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#else
    return _mm512_fmadd_ps(a, b, c);
#endif
}

/* to = from + a x panels. `from` is fp32, and may be absent or the same as `to`. */
typedef struct {
    Tensor to, from;
    const char *a;
    int64_t a_pitch, a_step; /* bytes to the next row, and to the next word */
    const float *panels;
    int64_t words;
    Tensor next; /* what will be packed after this block; it may have no rows */
} Block;

/* Only the lanes in `mask` are read and written. */
ISA_INLINE void store_sum(const Block *block, int64_t row, int64_t col, Vector sum,
                          __mmask16 mask) {
    if (block->from.data)
        sum +=
            _mm512_maskz_loadu_ps(mask, (float *)block->from.data + row * block->from.stride + col);
    int64_t index = row * block->to.stride + col;
#if PER_WORD == 2
    if (block->to.type == BF16) {
        _mm256_mask_storeu_epi16((uint16_t *)block->to.data + index, mask,
                                 (__m256i)_mm512_cvtneps_pbh(sum));
        return;
    }
#endif
    _mm512_mask_storeu_ps((float *)block->to.data + index, mask, sum);
}

/* `rows` is a constant wherever this is inlined. A tile is summed from zero and added to `from`
 * once, which keeps long sums accurate. */
ISA_INLINE void multiply_tile(const Block *block, int64_t row, int rows, int64_t col) {
    Block b = *block;
    int64_t size = b.to.type == BF16 ? 2 : WORD_BYTES;
    UNROLLED_FOR(i, rows) {
        for (int64_t at = 0; at < PANEL * size; at += LINE_BYTES)
            __builtin_prefetch((char *)b.to.data + ((row + i) * b.to.stride + col) * size + at, 1,
                               2);
    }
    const Vector *panel = (const Vector *)(b.panels + col * b.words);
    const char *a = b.a + row * b.a_pitch;
    Vector accumulator[TILE_ROWS][TILE_VECTORS];
    UNROLLED_FOR(i, rows) {
        UNROLLED_FOR(j, TILE_VECTORS) { accumulator[i][j] = _mm512_setzero_ps(); }
    }
    for (int64_t word = 0; word < b.words; word++, a += b.a_step, panel += TILE_VECTORS) {
        Vector b_row[TILE_VECTORS];
        UNROLLED_FOR(j, TILE_VECTORS) {
            b_row[j] = panel[j];
            __builtin_prefetch((const char *)&panel[j] + PREFETCH_BYTES);
        }
        UNROLLED_FOR(i, rows) {
            float value;
            memcpy(&value, a + i * b.a_pitch, WORD_BYTES);
            UNROLLED_FOR(j, TILE_VECTORS) {
                accumulator[i][j] = vector_dot(_mm512_set1_ps(value), b_row[j], accumulator[i][j]);
            }
        }
    }
    uint64_t columns = ~UINT64_C(0) >> max64(0, col + PANEL - b.to.cols);
    UNROLLED_FOR(i, rows) {
        UNROLLED_FOR(j, TILE_VECTORS) {
            store_sum(&b, row + i, col + (int64_t)j * LANES, accumulator[i][j],
                      (__mmask16)(columns >> (j * LANES)));
        }
    }
}

ISA_NOINLINE void multiply_block(const Block *block) {
    int64_t row = 0, rows = block->to.rows, cols = block->to.cols;
    Tensor next = block->next;
    /* Each full tile prefetches an equal part of the next block. */
    int64_t prefetch_row_count =
        ceil_div(next.rows, max64(1, rows / TILE_ROWS * ceil_div(cols, PANEL)));
    for (; row + TILE_ROWS <= rows; row += TILE_ROWS)
        for (int64_t col = 0; col < cols; col += PANEL) {
            next = prefetch_rows(next, prefetch_row_count);
            multiply_tile(block, row, TILE_ROWS, col);
        }
    for (; row + 2 <= rows; row += 2)
        for (int64_t col = 0; col < cols; col += PANEL)
            multiply_tile(block, row, 2, col);
    for (int64_t col = 0; row < rows && col < cols; col += PANEL)
        multiply_tile(block, row, 1, col);
}

/* One block of b, against all rows of a. */
ISA_INLINE void multiply_packed(Gemm part, Tensor from, Tensor next, PackedOperands *packed) {
    (part.transpose_b ? pack_k_columns : pack_panels)(packed->panels, part.b);
    Block block = {.to = part.c,
                   .from = from,
                   .a = part.a.data,
                   .a_pitch = part.a.stride * OPERAND_BYTES,
                   .a_step = WORD_BYTES,
                   .next = next,
                   .panels = packed->panels,
                   .words = ceil_div(get_gemm_k(part), PER_WORD)};
    if (!part.transpose_a) {
        multiply_block(&block);
        return;
    }
    block.a = (const char *)packed->a_panel;
    block.a_pitch = WORD_BYTES;
    block.a_step = (int64_t)A_PANEL * WORD_BYTES;
    for (int64_t row = 0; row < part.c.rows; row += A_PANEL) {
        int64_t count = min64(A_PANEL, part.c.rows - row);
        pack_a_panel(packed->a_panel, slice_columns(part.a, row, count));
        block.next =
            row + count == part.c.rows
                ? next
                : slice_columns(part.a, row + count, min64(A_PANEL, part.c.rows - row - count));
        block.to = slice_rows(part.c, row, count);
        block.from = from.data ? slice_rows(from, row, count) : from;
        multiply_block(&block);
    }
}

/* A thread's part of a GEMM, in `count` blocks: `grid` partitions its result, and k has step_count
 * steps. The step index is fastest. */
typedef struct {
    Partition grid;
    int64_t step_count, count;
} Blocks;

ISA_INLINE Blocks partition_blocks(Gemm part) {
    int64_t words = ceil_div(get_gemm_k(part), PER_WORD), step_count = ceil_div(words, BLOCK_K);
    int64_t max_cols =
        min64(BLOCK_WORDS / round_up(ceil_div(words, step_count), LANES) / PANEL * PANEL,
              step_count > 1 && part.c.type == BF16 ? PARTIAL_COLS : BLOCK_COLS);
    Partition grid = {part, ceil_div(part.c.rows, BLOCK_ROWS), ceil_div(part.c.cols, max_cols),
                      A_PANEL, PANEL};
    return (Blocks){grid, step_count, grid.grid_rows * grid.grid_cols * step_count};
}

ISA_INLINE Gemm get_block(const Blocks *blocks, int64_t index) {
    Gemm part = get_partition_part(&blocks->grid, index / blocks->step_count);
    Range k_range = partition_range_in_units(get_gemm_k(part), (int64_t)LANES * PER_WORD,
                                             blocks->step_count, index % blocks->step_count);
    return slice_gemm(part, (Range){0, part.c.rows}, (Range){0, part.c.cols}, k_range);
}

ISA_INLINE void multiply_part(Gemm part, PackedOperands *packed) {
    Blocks blocks = partition_blocks(part);
    for (int64_t i = 0; i < blocks.count; i++) {
        Gemm block = get_block(&blocks, i);
        Tensor c = block.c, absent = {};
        Tensor accumulator =
            c.type == FP32 ? c : make_tensor_view(packed->partial, FP32, c.rows, c.cols);
        block.c = (i + 1) % blocks.step_count == 0 ? c : accumulator;
        multiply_packed(block, i % blocks.step_count > 0 || part.accumulate ? accumulator : absent,
                        i + 1 < blocks.count ? get_block(&blocks, i + 1).b : absent, packed);
        record_heartbeat();
    }
}

static TARGET void multiply_parts(const void *partition, ThreadRange range) {
    for (int64_t index = range.first; index < range.end; index++)
        multiply_part(get_partition_part(partition, index), range.scratch);
}
