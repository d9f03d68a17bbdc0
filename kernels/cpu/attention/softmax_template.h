/* A template (isa_kernels.h): the mask and the exponential, for a tile of scores in registers. */
#pragma once

#include "kernels/cpu/attention/gemm_template.h"

#include <math.h>

typedef int32_t IntVector __attribute__((vector_size(sizeof(Vector))));

/* Each column of a query tile attends to the keys [lo, hi). */
typedef struct {
    ALIGNED int32_t lo[QUERY_TILE], hi[QUERY_TILE];
} Mask;

/* Columns past the last repeat it. */
static TARGET void read_mask(Mask *mask, const AttentionTask *task, Range columns) {
    for (int64_t i = 0; i < QUERY_TILE; i++) {
        const int32_t *key_range =
            get_column_key_range(task, columns.first + min64(i, columns.count - 1));
        mask->lo[i] = key_range[0];
        mask->hi[i] = key_range[1];
    }
}

ISA_INLINE bool is_fully_masked(const Mask *mask, int64_t column) {
    return mask->lo[column] == mask->hi[column];
}

/* Vector j of a tile, from an array with a value for each column of the query tile. */
ISA_INLINE Vector load_tile_columns(const void *values, Tile tile, int j) {
    return ((const Vector *)((const float *)values + tile.column))[j];
}

/* Whether any of the tile is masked. Its GEMM starts at key `first`. */
ISA_INLINE bool is_partly_masked(const Mask *mask, Tile tile, int64_t first) {
    int64_t key = first + tile.row;
    return key < mask->lo[tile.column + (int64_t)tile.vectors * LANES - 1] ||
           key + tile.rows > mask->hi[tile.column];
}

/* Sets the masked accumulators to `masked_value`. Only tiles on the mask's boundary need it. */
ISA_INLINE void apply_mask(AccumulatorRow *accumulators, const Mask *mask, Tile tile, int64_t first,
                           float masked_value) {
    UNROLLED_FOR(i, tile.rows) {
        int32_t key = (int32_t)(first + tile.row + i);
        UNROLLED_FOR(j, tile.vectors) {
            IntVector visible = ((IntVector)load_tile_columns(mask->lo, tile, j) <= key) &
                                ((IntVector)load_tile_columns(mask->hi, tile, j) > key);
            accumulators[i][j] = (Vector)((visible & (IntVector)accumulators[i][j]) |
                                          (~visible & (IntVector)vector_broadcast(masked_value)));
        }
    }
}

/* 2^x within 2e-7, or with is_approximate within 1e-4, which suffices for a result that bf16 then
 * rounds by up to 4e-3. Exact at integers, 0 from -127 down, and infinite from 128 up. */
ISA_INLINE Vector vector_exp2(Vector x, bool is_approximate) {
    Vector exponent, fraction = vector_split(x, &exponent), power;
    if (is_approximate) {
        power =
            vector_fma(fraction, vector_broadcast(7.8267968e-2F), vector_broadcast(2.2630769e-1F));
        power = vector_fma(fraction, power, vector_broadcast(6.9542435e-1F));
    } else {
        power =
            vector_fma(fraction, vector_broadcast(1.8793186e-3F), vector_broadcast(8.9909952e-3F));
        power = vector_fma(fraction, power, vector_broadcast(5.5818676e-2F));
        power = vector_fma(fraction, power, vector_broadcast(2.4015927e-1F));
        power = vector_fma(fraction, power, vector_broadcast(6.9315174e-1F));
    }
    return vector_scale(vector_fma(fraction, power, vector_broadcast(1)), exponent);
}

/* From an unscaled score to an exponent of 2. */
ISA_INLINE float get_exp2_scale(const AttentionTask *task) {
    return (float)(task->attention.scale * M_LOG2E);
}
