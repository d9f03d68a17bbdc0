/* A template (isa_kernels.h): the forward pass of one task, by online softmax. Its entry point is
 * run_forward_task, at the end. The task's query tiles stay in scratch memory while its keys stream
 * through, KEY_TILE at a time.
 *
 * A weight is exp(score - shift), with one shift for each column. FlashAttention uses the running
 * maximum as the shift, which costs a pass over the scores, but any value works that keeps the
 * weights in fp32's range. So the shift starts at 0, and only if weights overflow or underflow is
 * it updated, and those weights recomputed. */
#pragma once

#include "kernels/cpu/attention/packing_template.h"
#include "kernels/cpu/attention/softmax_template.h"

#include <float.h>

typedef struct {
    Range columns;
    Mask mask;
    ALIGNED float shift[QUERY_TILE]; /* an unscaled score, so large ones lose nothing to scaling */
    ALIGNED float row_sum[QUERY_TILE]; /* of the weights so far */
    float *q;                          /* (head_dim, QUERY_TILE) */
    Matrix out;                        /* (QUERY_TILE, head_dim), not yet normalised */
} QueryTile;

typedef struct {
    QueryTile query_tiles[MAX_BLOCK_SIZE / QUERY_TILE];
    ALIGNED float q[MAX_BLOCK_SIZE / QUERY_TILE * SMALL_HEAD_DIM * QUERY_TILE_PITCH];
    ALIGNED float out[BLOCK_WORDS];
    ALIGNED float k[KEY_TILE * MAX_PITCH], v[KEY_TILE * MAX_PITCH];
    ALIGNED float paired_v[KEY_TILE / 2 * MAX_PITCH];
    ALIGNED float weights[KEY_TILE * QUERY_TILE_PITCH];
} ForwardScratch;

static_assert(sizeof(ForwardScratch) <= SCRATCH_BYTES, "the forward pass must fit");

static TARGET void start_query_tile(ForwardScratch *scratch, const AttentionTask *task,
                                    int64_t index) {
    int64_t head_dim = task->attention.head_dim;
    Range columns = slice_range(task->columns, QUERY_TILE, index);
    QueryTile *query_tile = &scratch->query_tiles[index];
    *query_tile = (QueryTile){
        .columns = columns,
        .q = get_row_floats(make_query_tile_matrix(scratch->q), index * head_dim / PER_WORD),
        .out = offset_matrix(make_head_matrix(scratch->out, task), index * QUERY_TILE, 0),
    };
    read_mask(&query_tile->mask, task, columns);
    Matrix rows = make_operand_matrix(query_tile->out.words, task);
    pack_columns(rows, task, task->attention.q, columns);
    transpose_query_tile(query_tile->q, rows, head_dim);
    clear_rows(query_tile->out, 0, QUERY_TILE);
}

/* One column's softmax over this call's keys. Its output is values / row_sum. */
typedef struct {
    const float *values;
    double row_sum, lse;
} ColumnSoftmax;

/* Merges `softmax` into the lse and the partial output of earlier blocks. */
ISA_INLINE void merge_column(const AttentionOutput *output, const AttentionTask *task,
                             int64_t column, ColumnSoftmax softmax) {
    float *running_lse = get_column_statistic(task, output->lse, column);
    double lse = softmax.lse, block_scale = 1, old_scale = 0;
    if (*running_lse != -INFINITY) {
        double ratio = exp(-fabs(lse - *running_lse)), larger_fraction = 1 / (1 + ratio);
        block_scale = lse > *running_lse ? larger_fraction : ratio * larger_fraction;
        old_scale = lse > *running_lse ? ratio * larger_fraction : larger_fraction;
        lse = (lse < *running_lse ? *running_lse : lse) + log1p(ratio);
    }
    *running_lse = (float)lse;
    scale_and_add(get_column_head(task, output->partial, column), (float)old_scale, softmax.values,
                  (float)(block_scale / softmax.row_sum), task->attention.head_dim);
}

/* Writes one column of `output`. */
static TARGET void finish_column(const AttentionOutput *output, const AttentionTask *task,
                                 int64_t column, ColumnSoftmax softmax) {
    if (output->is_first) {
        *get_column_statistic(task, output->lse, column) = (float)softmax.lse;
        store_head(task, output->out.data ? output->out : output->partial, column, softmax.values,
                   (float)(1 / softmax.row_sum));
        return;
    }
    if (softmax.lse != -INFINITY)
        merge_column(output, task, column, softmax);
    if (output->out.data)
        store_head(task, output->out, column, get_column_head(task, output->partial, column), 1);
}

/* For a column that attends to no key of this block. */
ISA_INLINE void finish_masked_column(const AttentionOutput *output, const AttentionTask *task,
                                     int64_t column) {
    static const float zeros[MAX_HEAD_DIM] = {};
    finish_column(output, task, column, (ColumnSoftmax){zeros, 1, -INFINITY});
}

static TARGET void finish_query_tile(const AttentionOutput *output, const QueryTile *query_tile,
                                     const AttentionTask *task) {
    for (int64_t i = 0; i < query_tile->columns.count; i++) {
        int64_t column = query_tile->columns.first + i;
        if (is_fully_masked(&query_tile->mask, i)) {
            finish_masked_column(output, task, column);
            continue;
        }
        double row_sum = query_tile->row_sum[i];
        double lse = (double)query_tile->shift[i] * task->attention.scale + log(row_sum);
        finish_column(output, task, column,
                      (ColumnSoftmax){get_row_floats(query_tile->out, i), row_sum, lse});
    }
}

/* For the query tiles that see no key of this block, which forward_key_tile skips. */
static TARGET void finish_masked_query_tiles(const AttentionOutput *output,
                                             const AttentionTask *task) {
    for (int64_t index = 0; index * QUERY_TILE < task->columns.count; index++) {
        Range columns = slice_range(task->columns, QUERY_TILE, index);
        if (get_visible_keys(task, columns).count > 0)
            continue;
        for (int64_t column = columns.first; column < get_range_end(columns); column++)
            finish_masked_column(output, task, column);
    }
}

/* The state of one query tile's weights for at most KEY_TILE keys. */
typedef struct {
    QueryTile *query_tile;
    Range keys;
    Matrix k;
    GemmSizes sizes;
    float scale;
    ALIGNED float row_sum[QUERY_TILE]; /* of these keys' weights */
} SoftmaxState;

/* An Epilogue: converts scores to weights, and adds them to row_sum. */
ISA_INLINE void softmax_epilogue(Matrix weights, Tile tile, AccumulatorRow *scores, void *state) {
    SoftmaxState *softmax = state;
    if (is_partly_masked(&softmax->query_tile->mask, tile, softmax->keys.first))
        apply_mask(scores, &softmax->query_tile->mask, tile, softmax->keys.first, -INFINITY);
    AccumulatorRow shift, row_sum;
    UNROLLED_FOR(j, tile.vectors) {
        shift[j] = load_tile_columns(softmax->query_tile->shift, tile, j);
        row_sum[j] = load_tile_columns(softmax->row_sum, tile, j);
    }
    float scale = softmax->scale;
    UNROLLED_FOR(i, tile.rows) {
        UNROLLED_FOR(j, tile.vectors) {
            scores[i][j] = vector_exp2((scores[i][j] - shift[j]) * scale, false);
            row_sum[j] += scores[i][j];
        }
        if (i % 2)
            store_paired_in_columns(weights, tile, i - 1, &scores[i - 1]);
    }
    UNROLLED_FOR(j, tile.vectors) { ((Vector *)&softmax->row_sum[tile.column])[j] = row_sum[j]; }
}

ISA_NOINLINE void compute_weights(float *weights, SoftmaxState *softmax) {
    memset(softmax->row_sum, 0, sizeof softmax->row_sum);
    run_tiled_gemm(make_score_gemm(make_query_tile_matrix(weights), softmax->k,
                                   softmax->query_tile->q, softmax->sizes, softmax),
                   softmax_epilogue);
}

/* Whether a column's shift must be updated. The limits leave fp32 headroom for the GEMMs with v. It
 * is branchless, so that the loop over columns vectorises. */
ISA_INLINE bool is_out_of_range(const SoftmaxState *softmax, int64_t column) {
    int32_t lo = softmax->query_tile->mask.lo[column], hi = softmax->query_tile->mask.hi[column];
    bool has_visible_keys = (lo < hi) & (lo < (int32_t)get_range_end(softmax->keys)) &
                            (hi > (int32_t)softmax->keys.first);
    bool underflows = softmax->query_tile->row_sum[column] + softmax->row_sum[column] < 0x1p-32F;
    return (softmax->row_sum[column] > 0x1p32F) | (has_visible_keys & underflows);
}

/* Sets a column's shift to about its maximum score, and rescales its row_sum and output. The
 * weights change by an integer power of 2, so their significands, and their rounding to bf16, do
 * not depend on how the keys are split between ranks. */
static TARGET void update_shift(const SoftmaxState *softmax, Matrix scores, int64_t column) {
    QueryTile *query_tile = softmax->query_tile;
    float max_value = -FLT_MAX;
    int64_t end = min64(query_tile->mask.hi[column], get_range_end(softmax->keys));
    for (int64_t key = max64(query_tile->mask.lo[column], softmax->keys.first); key < end; key++) {
        float next = get_row_floats(scores, key - softmax->keys.first)[column];
        max_value = next > max_value ? next : max_value;
    }
    if (fabsf(max_value * softmax->scale) < 0x1p12F)
        max_value = rintf(max_value * softmax->scale) / softmax->scale;
    if (query_tile->row_sum[column] > 0) { /* with earlier weights, the shift only increases */
        float factor = exp2f((query_tile->shift[column] - max_value) * softmax->scale);
        query_tile->row_sum[column] *= factor;
        for (int64_t i = 0; i < softmax->sizes.head_dim; i++)
            get_row_floats(query_tile->out, column)[i] *= factor;
    }
    query_tile->shift[column] = max_value;
}

/* The query tile's output += its weights for these keys, times their values. */
static TARGET void add_weighted_values(ForwardScratch *scratch, SoftmaxState *softmax, Matrix v) {
    compute_weights(scratch->weights, softmax);
    int out_of_range_count = 0;
    for (int64_t i = 0; i < softmax->sizes.columns; i++)
        out_of_range_count += is_out_of_range(softmax, i);
    if (out_of_range_count > 0) {
        compute_scores(scratch->weights, softmax->k, softmax->query_tile->q, softmax->sizes);
        for (int64_t i = 0; i < softmax->sizes.columns; i++)
            if (is_out_of_range(softmax, i))
                update_shift(softmax, make_query_tile_matrix(scratch->weights), i);
        compute_weights(scratch->weights, softmax);
    }
    for (int64_t i = 0; i < QUERY_TILE; i++)
        softmax->query_tile->row_sum[i] += softmax->row_sum[i];
    add_to_columns(softmax->query_tile->out, scratch->weights, v, softmax->sizes);
}

/* Each query tile attends to its visible part of `keys`, at most KEY_TILE. A query tile is packed
 * at its first key and stored at its last, so a short document passes through the cache once. */
static TARGET void forward_key_tile(const AttentionOutput *output, ForwardScratch *scratch,
                                    const AttentionTask *task, Range keys) {
    int64_t head_dim = task->attention.head_dim;
    Matrix k = make_operand_matrix(scratch->k, task), v = make_operand_matrix(scratch->v, task);
    pack_keys(k, task, task->attention.k, keys);
    pack_keys(v, task, task->attention.v, keys);
    v = pair_in_columns(make_head_matrix(scratch->paired_v, task), v, round_up_to_pairs(keys).count,
                        head_dim);

    for (int64_t index = 0; index * QUERY_TILE < task->columns.count; index++) {
        Range columns = slice_range(task->columns, QUERY_TILE, index);
        Range all_visible = get_visible_keys(task, columns);
        Range visible = round_up_to_pairs(intersect_ranges(all_visible, keys));
        if (visible.count == 0)
            continue;
        if (visible.first == all_visible.first)
            start_query_tile(scratch, task, index);
        int64_t row = visible.first - keys.first;
        SoftmaxState softmax = {
            .query_tile = &scratch->query_tiles[index],
            .keys = visible,
            .k = offset_matrix(k, row, 0),
            .sizes = {visible.count, round_up_to_pairs(columns).count, head_dim},
            .scale = get_exp2_scale(task)};
        add_weighted_values(scratch, &softmax, offset_matrix(v, row / PER_WORD, 0));
        if (get_range_end(visible) >= get_range_end(all_visible))
            finish_query_tile(output, softmax.query_tile, task);
    }
}

static TARGET void run_forward_task(const void *output, const AttentionTask *task, void *scratch) {
    finish_masked_query_tiles(output, task);
    if (task->keys.count == 0)
        return;
    /* Key tiles are aligned to key 0, so the result does not depend on the task partition. */
    for (int64_t i = task->keys.first / KEY_TILE; i * KEY_TILE < get_range_end(task->keys); i++)
        forward_key_tile(output, scratch, task,
                         intersect_ranges(task->keys, (Range){i * KEY_TILE, KEY_TILE}));
}
