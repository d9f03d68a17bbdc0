/* A template (isa_kernels.h): copies heads between the caller's tensors and a thread's scratch
 * memory. The rows of a strided tensor would crowd into a few sets of the cache, so GEMMs read only
 * these copies. */
#pragma once

#include "kernels/cpu/attention/gemm_template.h"

#include <string.h>

/* In words: the capacity for one head, and for all the heads of a task's resident block. */
constexpr int MAX_PITCH = MAX_HEAD_DIM + LINE_WORDS;
constexpr int BLOCK_WORDS = MAX_BLOCK_SIZE * (SMALL_HEAD_DIM + LINE_WORDS);

/* Rows that are wider than a panel take an odd number of cache lines, so that a panel of them
 * spreads over all sets. */
ISA_INLINE int64_t get_pitch(int64_t words) {
    return round_up(words, LINE_WORDS) | (words > PANEL ? LINE_WORDS : 0);
}

/* A matrix with a head in each row, and a word for each element. */
ISA_INLINE Matrix make_head_matrix(float *words, const AttentionTask *task) {
    return (Matrix){words, get_pitch(round_up(task->attention.head_dim, NARROW_PANEL))};
}

/* A matrix with a head in each row, and PER_WORD elements in a word: paired in rows. */
ISA_INLINE Matrix make_operand_matrix(float *words, const AttentionTask *task) {
    return (Matrix){words, get_pitch(round_up(task->attention.head_dim, NARROW_PANEL) / PER_WORD)};
}

/* Where a column's head starts in a tensor that has `width` elements for each query head. */
ISA_INLINE int64_t get_column_offset(const AttentionTask *task, Tensor tensor, int64_t width,
                                     int64_t column) {
    int64_t head = task->kv_head * task->group_size + column % task->group_size;
    return column / task->group_size * tensor.stride + head * width;
}

ISA_INLINE float *get_column_statistic(const AttentionTask *task, Tensor statistics,
                                       int64_t column) {
    return (float *)statistics.data + get_column_offset(task, statistics, 1, column);
}

ISA_INLINE float *get_column_head(const AttentionTask *task, Tensor fp32, int64_t column) {
    return (float *)fp32.data + get_column_offset(task, fp32, task->attention.head_dim, column);
}

ISA_INLINE int64_t get_key_offset(const AttentionTask *task, Tensor tensor, int64_t key) {
    return key * tensor.stride + task->kv_head * task->attention.head_dim;
}

/* A call of memcpy would take longer than the few vectors of a head. */
ISA_INLINE void copy_words(float *to, const void *from, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        Vector vector;
        memcpy(&vector, (const char *)from + i * sizeof(float), sizeof vector);
        *(Vector *)(to + i) = vector;
    }
    if (i < count)
        memcpy(to + i, (const char *)from + i * sizeof(float), (count - i) * sizeof(float));
}

/* bf16 is converted to fp32 unless the instruction set multiplies bf16. */
ISA_INLINE void pack_head(float *restrict to, Tensor from, int64_t offset, int64_t count) {
    const uint16_t *restrict bf16_values = (const uint16_t *)from.data + offset;
    if (from.type == FP32)
        copy_words(to, (const float *)from.data + offset, count);
    else if (PER_WORD > 1)
        copy_words(to, bf16_values, count / 2);
    else
        for (int64_t i = 0; i < count; i++)
            to[i] = bf16_to_float(bf16_values[i]);
}

ISA_INLINE void clear_rows(Matrix matrix, int64_t first, int64_t end) {
    memset(get_row_vectors(matrix, first), 0, (end - first) * matrix.pitch * sizeof(float));
}

/* Rounds the count up to even. The padding has no effect: a padding key is masked for every column
 * of the task, and a padding column is all zeros. */
ISA_INLINE Range round_up_to_pairs(Range range) {
    return (Range){range.first, round_up(range.count, 2)};
}

/* A row for each key, and one of zeros if that makes their number even. */
static TARGET void pack_keys(Matrix to, const AttentionTask *task, Tensor from, Range keys) {
    for (int64_t i = 0; i < keys.count; i++)
        pack_head(get_row_floats(to, i), from, get_key_offset(task, from, keys.first + i),
                  task->attention.head_dim);
    clear_rows(to, keys.count, round_up_to_pairs(keys).count);
}

/* A row for each column, and rows of zeros up to a full query tile. */
static TARGET void pack_columns(Matrix to, const AttentionTask *task, Tensor from, Range columns) {
    int64_t head_dim = task->attention.head_dim;
    for (int64_t i = 0; i < columns.count; i++)
        pack_head(get_row_floats(to, i), from,
                  get_column_offset(task, from, head_dim, columns.first + i), head_dim);
    clear_rows(to, columns.count, QUERY_TILE);
}

/* `heads` as an operand that is summed over its rows. bf16 is repacked into `buffer`. */
ISA_INLINE Matrix pair_in_columns(Matrix buffer, Matrix heads, int64_t rows, int64_t head_dim) {
    typedef uint16_t Half __attribute__((may_alias));
    if (PER_WORD == 1)
        return heads;
    for (int64_t row = 0; row < rows; row += 2) {
        const Half *restrict even = (Half *)get_row_floats(heads, row);
        const Half *restrict odd = (Half *)get_row_floats(heads, row + 1);
        Half *restrict to = (Half *)get_row_floats(buffer, row / 2);
        for (int64_t i = 0; i < head_dim; i++) {
            to[2 * i] = even[i];
            to[2 * i + 1] = odd[i];
        }
    }
    return buffer;
}

typedef float Float4 __attribute__((vector_size(16)));

ISA_INLINE Float4 interleave_low(Float4 a, Float4 b) { return (Float4){a[0], b[0], a[1], b[1]}; }
ISA_INLINE Float4 interleave_high(Float4 a, Float4 b) { return (Float4){a[2], b[2], a[3], b[3]}; }

/* transposed (head_dim, QUERY_TILE) = from^T. Up to three rows past its end are also written. */
static TARGET void transpose_query_tile(float *transposed, Matrix from, int64_t head_dim) {
    Matrix to = make_query_tile_matrix(transposed);
    for (int64_t row = 0; row < QUERY_TILE; row += 4)
        for (int64_t column = 0; column < head_dim / PER_WORD; column += 4) {
            Float4 in[4];
            UNROLLED_FOR(i, 4) {
                in[i] = *(const Float4 *)offset_matrix(from, row + i, column).words;
            }
            Float4 a = interleave_low(in[0], in[2]), b = interleave_low(in[1], in[3]);
            Float4 c = interleave_high(in[0], in[2]), d = interleave_high(in[1], in[3]);
            Float4 out[4] = {interleave_low(a, b), interleave_high(a, b), interleave_low(c, d),
                             interleave_high(c, d)};
            UNROLLED_FOR(i, 4) { *(Float4 *)offset_matrix(to, column + i, row).words = out[i]; }
        }
}

/* A column's head in `to`, which is fp32 or bf16, = weight * from. */
ISA_INLINE void store_head(const AttentionTask *task, Tensor to, int64_t column,
                           const float *restrict from, float weight) {
    int64_t head_dim = task->attention.head_dim;
    int64_t offset = get_column_offset(task, to, head_dim, column);
    if (to.type == FP32)
        for (int64_t i = 0; i < head_dim; i++)
            ((float *)to.data)[offset + i] = weight * from[i];
    else
        for (int64_t i = 0; i < head_dim; i++)
            ((uint16_t *)to.data)[offset + i] = float_to_bf16(weight * from[i]);
}

/* to = to_scale * to + weight * from. */
ISA_INLINE void scale_and_add(float *restrict to, float to_scale, const float *restrict from,
                              float weight, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = to_scale * to[i] + weight * from[i];
}
