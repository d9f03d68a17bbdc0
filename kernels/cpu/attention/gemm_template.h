/* A template (isa_kernels.h): attention's GEMMs, on matrices in scratch memory.
 *
 * A GEMM accumulates one register tile at a time. An Epilogue then stores the tile, adds it to a
 * result, or computes its softmax while it is still in registers. */
#pragma once

#include "kernels/cpu/attention/isa_kernels.h"

#define ALIGNED alignas(LINE_BYTES)

constexpr int PANEL = TILE_VECTORS * LANES; /* the columns of a tile */
constexpr int NARROW_PANEL = 2 * LANES;     /* those of the tile that may finish a row */
constexpr int KEY_TILE =
    TILE_ROWS == 6 ? 96 : 128; /* the most keys in one GEMM with a query tile */
constexpr int QUERY_TILE_PITCH =
    QUERY_TILE + (PANEL < QUERY_TILE ? LINE_WORDS : 0); /* get_pitch(QUERY_TILE), as a constant */

/* Aligned rows of 32-bit words in scratch memory: floats, or pairs of bf16. A GEMM sums over whole
 * words, so a bf16 operand is paired along the direction of the sum: "paired in rows" with its
 * neighbour in the row, or "paired in columns" with the one in the next row. */
typedef struct {
    float *words;
    int64_t pitch; /* words from one row to the next */
} Matrix;

ISA_INLINE Matrix offset_matrix(Matrix matrix, int64_t row, int64_t column) {
    return (Matrix){matrix.words + row * matrix.pitch + column, matrix.pitch};
}

ISA_INLINE Matrix make_query_tile_matrix(float *words) { return (Matrix){words, QUERY_TILE_PITCH}; }
ISA_INLINE float *get_row_floats(Matrix matrix, int64_t row) {
    return matrix.words + row * matrix.pitch;
}
ISA_INLINE Vector *get_row_vectors(Matrix matrix, int64_t row) {
    return (Vector *)get_row_floats(matrix, row);
}

/* Where a tile lies in a GEMM's result. `rows` and `vectors` are even, and are constants wherever a
 * tile's functions are inlined. */
typedef struct {
    int64_t row, column;
    int rows, vectors;
} Tile;

typedef Vector AccumulatorRow[TILE_VECTORS]; /* one row of a tile */

/* Consumes an accumulated tile. It is inlined, so it operates on registers. */
typedef void Epilogue(Matrix c, Tile tile, AccumulatorRow *accumulators, void *state);

/* op(a) (rows, k) b (k, columns), passed to the epilogue one tile at a time. `rows` and `k` are
 * even. `columns` is rounded up to NARROW_PANEL. */
typedef struct {
    Matrix c, a, b;
    int64_t rows, columns, k;
    bool transpose_a;
    bool accumulates; /* the epilogue reads c, so it is prefetched */
    void *state;      /* for the epilogue */
} TiledGemm;

ISA_INLINE Vector *get_tile_row(Matrix matrix, Tile tile, int row) {
    return get_row_vectors(offset_matrix(matrix, tile.row, tile.column), row);
}

#if PER_WORD == 1
ISA_INLINE Vector vector_dot(Vector a, Vector b, Vector c) { return vector_fma(a, b, c); }
#endif

ISA_INLINE void multiply_tile(TiledGemm gemm, Epilogue *epilogue, Tile tile) {
    AccumulatorRow accumulators[TILE_ROWS];
    UNROLLED_FOR(i, tile.rows) {
        UNROLLED_FOR(j, tile.vectors) { accumulators[i][j] = vector_broadcast(0); }
    }
    if (gemm.accumulates)
        UNROLLED_FOR(i, tile.rows) {
            UNROLLED_FOR(j, tile.vectors * LANES / LINE_WORDS) {
                __builtin_prefetch(get_tile_row(gemm.c, tile, i) + (int64_t)j * LINE_WORDS / LANES);
            }
        }
    int64_t step = 0;
    do {
        AccumulatorRow b_row;
        UNROLLED_FOR(j, tile.vectors) {
            b_row[j] = get_row_vectors(offset_matrix(gemm.b, 0, tile.column), step)[j];
        }
        UNROLLED_FOR(i, tile.rows) {
            Vector word =
                vector_broadcast(gemm.transpose_a ? get_row_floats(gemm.a, step)[tile.row + i]
                                                  : get_row_floats(gemm.a, tile.row + i)[step]);
            UNROLLED_FOR(j, tile.vectors) {
                accumulators[i][j] = vector_dot(word, b_row[j], accumulators[i][j]);
            }
        }
    } while (++step < gemm.k / PER_WORD);
    epilogue(gemm.c, tile, accumulators, gemm.state);
}

/* A tile of two rows cannot hide the latency of its multiply-adds. So with tiles of six, the last
 * eight rows go as four and four. */
ISA_INLINE void multiply_panel(TiledGemm gemm, Epilogue *epilogue, int64_t column, int vectors) {
    int64_t row = 0;
    for (; TILE_ROWS == 6 && gemm.rows - row >= 6 && gemm.rows - row != 8; row += 6)
        multiply_tile(gemm, epilogue, (Tile){row, column, TILE_ROWS, vectors});
    for (; gemm.rows - row >= 4; row += 4)
        multiply_tile(gemm, epilogue, (Tile){row, column, 4, vectors});
    if (row < gemm.rows)
        multiply_tile(gemm, epilogue, (Tile){row, column, 2, vectors});
}

ISA_INLINE void run_tiled_gemm(TiledGemm gemm, Epilogue *epilogue) {
    for (int64_t column = 0; column < gemm.columns; column += PANEL) {
        if (PANEL > NARROW_PANEL && gemm.columns - column <= NARROW_PANEL)
            multiply_panel(gemm, epilogue, column, 2);
        else
            multiply_panel(gemm, epilogue, column, TILE_VECTORS);
    }
}

ISA_INLINE void store_tile(Matrix c, Tile tile, AccumulatorRow *accumulators, void *state) {
    (void)state;
    UNROLLED_FOR(i, tile.rows) {
        UNROLLED_FOR(j, tile.vectors) { get_tile_row(c, tile, i)[j] = accumulators[i][j]; }
    }
}

/* A tile is summed from zero and added to c once, which keeps long sums accurate. */
ISA_INLINE void add_tile(Matrix c, Tile tile, AccumulatorRow *accumulators, void *state) {
    (void)state;
    UNROLLED_FOR(i, tile.rows) {
        UNROLLED_FOR(j, tile.vectors) { get_tile_row(c, tile, i)[j] += accumulators[i][j]; }
    }
}

/* Stores `pair`, rows i and i + 1 of a tile, as an operand that is summed over its rows. */
ISA_INLINE void store_paired_in_columns(Matrix to, Tile tile, int i, AccumulatorRow *pair) {
    UNROLLED_FOR(j, tile.vectors) {
#if PER_WORD == 1
        UNROLLED_FOR(k, 2) { get_tile_row(to, tile, i + k)[j] = pair[k][j]; }
#else
        get_row_vectors(offset_matrix(to, tile.row >> 1, tile.column), i / 2)[j] =
            vector_interleave(pair[0][j], pair[1][j]);
#endif
    }
}

/* The same, as an operand that is summed over its columns. */
ISA_INLINE void store_paired_in_rows(Matrix to, Tile tile, int i, AccumulatorRow *pair) {
#if PER_WORD == 1
    store_paired_in_columns(to, tile, i, pair);
#else
    UNROLLED_FOR(k, 2) {
        UNROLLED_FOR(j, tile.vectors / 2) {
            get_row_vectors(offset_matrix(to, tile.row, tile.column >> 1), i + k)[j] =
                vector_join(pair[k][2 * j], pair[k][2 * j + 1]);
        }
    }
#endif
}

/* Of a query tile's GEMM with at most KEY_TILE keys. All three are even. */
typedef struct {
    int64_t keys, columns, head_dim;
} GemmSizes;

/* to (keys, columns) = rows (keys, head_dim) query tile (head_dim, columns). */
ISA_INLINE TiledGemm make_score_gemm(Matrix to, Matrix rows, float *query_tile, GemmSizes sizes,
                                     void *state) {
    return (TiledGemm){.c = to,
                       .a = rows,
                       .b = make_query_tile_matrix(query_tile),
                       .rows = sizes.keys,
                       .columns = sizes.columns,
                       .k = sizes.head_dim,
                       .state = state};
}

/* Computes that GEMM, and stores it as it is. */
ISA_NOINLINE void compute_scores(float *to, Matrix rows, float *query_tile, GemmSizes sizes) {
    run_tiled_gemm(make_score_gemm(make_query_tile_matrix(to), rows, query_tile, sizes, nullptr),
                   store_tile);
}

/* to (columns, head_dim) += weights (keys, columns)^T rows (keys, head_dim). */
ISA_NOINLINE void add_to_columns(Matrix to, float *weights, Matrix rows, GemmSizes sizes) {
    run_tiled_gemm((TiledGemm){.c = to,
                               .a = make_query_tile_matrix(weights),
                               .b = rows,
                               .rows = sizes.columns,
                               .columns = sizes.head_dim,
                               .k = sizes.keys,
                               .transpose_a = true,
                               .accumulates = true},
                   add_tile);
}

/* to (keys, head_dim) += weights (keys, columns) rows (columns, head_dim). */
ISA_NOINLINE void add_to_keys(Matrix to, Matrix weights, Matrix rows, GemmSizes sizes) {
    run_tiled_gemm((TiledGemm){.c = to,
                               .a = weights,
                               .b = rows,
                               .rows = sizes.keys,
                               .columns = sizes.head_dim,
                               .k = sizes.columns,
                               .accumulates = true},
                   add_tile);
}
