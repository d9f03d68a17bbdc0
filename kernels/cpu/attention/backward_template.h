/* A template (isa_kernels.h): the backward pass of one task. Its entry point is run_backward_task,
 * at the end. The task's keys and their gradients stay in scratch memory while its query tiles
 * stream through.
 *
 * With a row for each key and a column for each query, and omitting the score scale:
 *   dweights = v dout^T     weights = exp(k q^T - lse)
 *   dscores = weights * (dweights - softmax_delta)
 *   dq += dscores^T k       dk += dscores q        dv += weights dout */
#pragma once

#include "kernels/cpu/attention/packing_template.h"
#include "kernels/cpu/attention/softmax_template.h"

constexpr int WEIGHT_PITCH = PER_WORD > 1 ? QUERY_TILE / 2 : QUERY_TILE_PITCH;

/* In bf16 the GEMMs need k, q, dout and dscores paired both in rows and in columns. In fp32 one
 * copy serves both, and the arrays called "paired" are never touched. */
typedef struct {
    /* The task's keys: (keys, head_dim). */
    ALIGNED float k[BLOCK_WORDS], v[BLOCK_WORDS], dk[BLOCK_WORDS], dv[BLOCK_WORDS];
    ALIGNED float paired_k[BLOCK_WORDS / 2];
    /* One query tile: (columns, head_dim), and the transposes. */
    ALIGNED float q[QUERY_TILE * MAX_PITCH], dout[QUERY_TILE * MAX_PITCH],
        dq[QUERY_TILE * MAX_PITCH];
    ALIGNED float paired_q[QUERY_TILE / 2 * MAX_PITCH], paired_dout[QUERY_TILE / 2 * MAX_PITCH];
    ALIGNED float q_transposed[MAX_HEAD_DIM * QUERY_TILE_PITCH],
        dout_transposed[MAX_HEAD_DIM * QUERY_TILE_PITCH];
    Mask mask;
    ALIGNED float lse[QUERY_TILE]; /* as an exponent of 2 */
    ALIGNED float softmax_delta[QUERY_TILE];
    /* One GEMM of the two: (keys, columns). */
    ALIGNED float weights[KEY_TILE * WEIGHT_PITCH], dweights[KEY_TILE * QUERY_TILE_PITCH];
    ALIGNED float paired_dscores[KEY_TILE * WEIGHT_PITCH];
} BackwardScratch;

static_assert(sizeof(BackwardScratch) <= SCRATCH_BYTES, "the backward pass must fit");

typedef struct {
    const AttentionGradients *gradients;
    const AttentionTask *task;
    BackwardScratch *scratch;
    Matrix k, v, dk, dv, dq;
    Matrix k_for_dq, q_for_dk, dout_for_dv; /* summed over their rows, not over the head */
} BackwardState;

/* Packs a query tile of `from` into `rows`, and its transpose into `transposed`. Returns the tile
 * as an operand that is summed over its rows. */
static TARGET Matrix pack_with_transpose(float *rows, float *transposed, float *paired,
                                         const AttentionTask *task, Tensor from, Range columns) {
    Matrix packed = make_operand_matrix(rows, task);
    pack_columns(packed, task, from, columns);
    transpose_query_tile(transposed, packed, task->attention.head_dim);
    return pair_in_columns(make_head_matrix(paired, task), packed, QUERY_TILE,
                           task->attention.head_dim);
}

static TARGET void start_columns(BackwardState *b, Range columns) {
    BackwardScratch *s = b->scratch;
    const AttentionTask *task = b->task;
    b->q_for_dk =
        pack_with_transpose(s->q, s->q_transposed, s->paired_q, task, task->attention.q, columns);
    b->dout_for_dv = pack_with_transpose(s->dout, s->dout_transposed, s->paired_dout, task,
                                         b->gradients->dout, columns);
    clear_rows(b->dq, 0, QUERY_TILE);
    read_mask(&s->mask, task, columns);
    for (int64_t i = 0; i < QUERY_TILE; i++) {
        /* A fully masked column may have an lse of -infinity, and gets zeros instead. */
        bool has_visible_keys = i < columns.count && !is_fully_masked(&s->mask, i);
        int64_t column = columns.first + i;
        s->lse[i] = has_visible_keys
                        ? (float)(*get_column_statistic(task, b->gradients->lse, column) * M_LOG2E)
                        : 0;
        s->softmax_delta[i] =
            has_visible_keys ? *get_column_statistic(task, b->gradients->softmax_delta, column) : 0;
    }
}

typedef struct {
    BackwardScratch *scratch;
    int64_t first_key;
    float scale;
} SoftmaxBackwardState;

/* An Epilogue: converts scores to weights, and dweights to dscores, which overwrite the rows of
 * dweights that were already read. */
ISA_INLINE void softmax_backward_epilogue(Matrix weights, Tile tile, AccumulatorRow *scores,
                                          void *state) {
    SoftmaxBackwardState d = *(SoftmaxBackwardState *)state;
    BackwardScratch *s = d.scratch;
    Matrix dweights = make_query_tile_matrix(s->dweights);
    if (is_partly_masked(&s->mask, tile, d.first_key)) {
        apply_mask(scores, &s->mask, tile, d.first_key, -INFINITY);
        /* A masked dweight may have overflowed, and zero times infinity is NaN. */
        AccumulatorRow visible[TILE_ROWS];
        UNROLLED_FOR(i, tile.rows) {
            UNROLLED_FOR(j, tile.vectors) { visible[i][j] = get_tile_row(dweights, tile, i)[j]; }
        }
        apply_mask(visible, &s->mask, tile, d.first_key, 0);
        store_tile(dweights, tile, visible, nullptr);
    }
    UNROLLED_FOR(pair, tile.rows / 2) {
        AccumulatorRow *weight = &scores[2 * pair], dscores[2];
        UNROLLED_FOR(i, 2) {
            UNROLLED_FOR(j, tile.vectors) {
                Vector exponent = weight[i][j] * d.scale - load_tile_columns(s->lse, tile, j);
                weight[i][j] = vector_exp2(exponent, PER_WORD > 1);
                dscores[i][j] = weight[i][j] * (get_tile_row(dweights, tile, 2 * pair + i)[j] -
                                                load_tile_columns(s->softmax_delta, tile, j));
            }
        }
        store_paired_in_rows(weights, tile, 2 * pair, weight);
        store_paired_in_columns(dweights, tile, 2 * pair, dscores);
        if (PER_WORD > 1)
            store_paired_in_rows((Matrix){s->paired_dscores, WEIGHT_PITCH}, tile, 2 * pair,
                                 dscores);
    }
}

ISA_NOINLINE void softmax_backward(SoftmaxBackwardState d, Matrix k, GemmSizes sizes) {
    Matrix weights = {d.scratch->weights, WEIGHT_PITCH};
    run_tiled_gemm(make_score_gemm(weights, k, d.scratch->q_transposed, sizes, &d),
                   softmax_backward_epilogue);
}

/* The five GEMMs of the query tile and at most KEY_TILE keys. */
static TARGET void backward_key_tile(const BackwardState *b, Range keys, int64_t columns) {
    BackwardScratch *s = b->scratch;
    GemmSizes sizes = {keys.count, columns, b->task->attention.head_dim};
    int64_t row = keys.first - b->task->keys.first;
    Matrix weights = {s->weights, WEIGHT_PITCH};
    Matrix dscores = {PER_WORD > 1 ? s->paired_dscores : s->dweights, WEIGHT_PITCH};
    compute_scores(s->dweights, offset_matrix(b->v, row, 0), s->dout_transposed, sizes);
    softmax_backward((SoftmaxBackwardState){s, keys.first, get_exp2_scale(b->task)},
                     offset_matrix(b->k, row, 0), sizes);
    add_to_columns(b->dq, s->dweights, offset_matrix(b->k_for_dq, row / PER_WORD, 0), sizes);
    add_to_keys(offset_matrix(b->dk, row, 0), dscores, b->q_for_dk, sizes);
    add_to_keys(offset_matrix(b->dv, row, 0), weights, b->dout_for_dv, sizes);
}

static TARGET void finish_columns(const BackwardState *b, Range columns) {
    float scale = b->task->attention.scale;
    for (int64_t i = 0; i < columns.count; i++)
        scale_and_add(get_column_head(b->task, b->gradients->dq, columns.first + i), 1,
                      get_row_floats(b->dq, i), scale, b->task->attention.head_dim);
}

static TARGET void start_keys(BackwardState *b) {
    const AttentionTask *task = b->task;
    int64_t rows = round_up_to_pairs(task->keys).count;
    REQUIRE(rows * b->dk.pitch <= BLOCK_WORDS);
    pack_keys(b->k, task, task->attention.k, task->keys);
    pack_keys(b->v, task, task->attention.v, task->keys);
    b->k_for_dq = pair_in_columns(make_head_matrix(b->scratch->paired_k, task), b->k, rows,
                                  task->attention.head_dim);
    clear_rows(b->dk, 0, rows);
    clear_rows(b->dv, 0, rows);
}

static TARGET void finish_keys(Tensor to, Matrix from, float scale, const AttentionTask *task) {
    for (int64_t i = 0; i < task->keys.count; i++)
        scale_and_add((float *)to.data + get_key_offset(task, to, task->keys.first + i), 1,
                      get_row_floats(from, i), scale, task->attention.head_dim);
}

static TARGET void run_backward_task(const void *gradients, const AttentionTask *task,
                                     void *memory) {
    BackwardScratch *scratch = memory;
    BackwardState b = {.gradients = gradients,
                       .task = task,
                       .scratch = scratch,
                       .k = make_operand_matrix(scratch->k, task),
                       .v = make_operand_matrix(scratch->v, task),
                       .dk = make_head_matrix(scratch->dk, task),
                       .dv = make_head_matrix(scratch->dv, task),
                       .dq = make_head_matrix(scratch->dq, task)};
    start_keys(&b);
    for (int64_t index = 0; index * QUERY_TILE < task->columns.count; index++) {
        Range columns = slice_range(task->columns, QUERY_TILE, index);
        Range keys =
            round_up_to_pairs(intersect_ranges(task->keys, get_visible_keys(task, columns)));
        if (keys.count == 0)
            continue;
        start_columns(&b, columns);
        for (int64_t i = 0; i * KEY_TILE < keys.count; i++)
            backward_key_tile(&b, slice_range(keys, KEY_TILE, i), round_up_to_pairs(columns).count);
        finish_columns(&b, columns);
    }
    finish_keys(b.gradients->dk, b.dk, task->attention.scale, task);
    finish_keys(b.gradients->dv, b.dv, 1, task);
}
