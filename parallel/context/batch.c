#include "parallel/context/batch.h"

#include "base/heap.h"
#include "parallel/context/ring_schedule.h"

BatchShape make_batch_shape(Mesh mesh, int rank, BatchShape shape) {
    int cp = mesh_get_coordinates(mesh, rank).cp;
    shape.ring_size = mesh.cp / mesh.ulysses;
    shape.ring_rank = cp / mesh.ulysses;
    shape.block = round_up(shape.sequence_count * ceil_div(shape.seq_len, shape.ring_size),
                           (int64_t)mesh.ulysses * mesh.tp);
    shape.tokens = shape.block / mesh.ulysses;
    shape.first = cp % mesh.ulysses * shape.tokens;
    return shape;
}

static int64_t get_plan_window(const BatchShape *shape, int plan_index) {
    return plan_index == 0 ? shape->mask.window : shape->narrower_windows[plan_index - 1];
}

int find_ring_plan(const BatchShape *shape, int64_t window) {
    for (int i = 0; i < get_ring_plan_count(shape); i++)
        if (get_plan_window(shape, i) == window)
            return i;
    return -1;
}

void add_batch_window(BatchShape *shape, int64_t window) {
    if (find_ring_plan(shape, window) >= 0)
        return;
    REQUIRE(shape->narrower_window_count >= 0 &&
            shape->narrower_window_count < MAX_NARROWER_WINDOW_COUNT);
    int64_t widest = shape->mask.window;
    bool is_wider = window == 0 || (widest > 0 && window > widest);
    shape->narrower_windows[shape->narrower_window_count++] = is_wider ? widest : window;
    shape->mask.window = is_wider ? window : widest;
}

static RingArrays allocate_ring_arrays(Arena *arena, BatchShape shape) {
    int64_t plan_count = get_ring_plan_count(&shape), step_count = plan_count * shape.ring_size;
    int64_t capacity = shape.has_tile_plans ? get_tile_capacity(shape.block) : 0;
    RingArrays rings;
    rings.key_ranges =
        arena_allocate_tensor(arena, MEMORY_BATCH, INT32, step_count * shape.block, 2);
    rings.step_tiles =
        arena_allocate_tensor(arena, MEMORY_BATCH, INT32, step_count * capacity, TILE_WORD_COUNT);
    rings.half_tiles = arena_allocate_tensor(arena, MEMORY_BATCH, INT32,
                                             plan_count * HALF_COUNT * capacity, TILE_WORD_COUNT);
    rings.send_indices =
        arena_allocate_tensor(arena, MEMORY_BATCH, INT32, step_count * shape.block, 1);
    return rings;
}

RingArrays get_ring_arrays(RingArrays rings, const BatchShape *shape, int plan_index) {
    int plan_count = get_ring_plan_count(shape);
    return (RingArrays){.key_ranges = slice_tensor(rings.key_ranges, plan_count, plan_index),
                        .step_tiles = slice_tensor(rings.step_tiles, plan_count, plan_index),
                        .half_tiles = slice_tensor(rings.half_tiles, plan_count, plan_index),
                        .send_indices = slice_tensor(rings.send_indices, plan_count, plan_index)};
}

RingPlan *ring_plans_create(const BatchShape *shape) {
    RingPlan *plans = NEW(RingPlan, get_ring_plan_count(shape));
    for (int i = 0; i < get_ring_plan_count(shape); i++)
        plans[i].steps = NEW(RingStep, shape->ring_size);
    return plans;
}

void ring_plans_free(RingPlan *plans, const BatchShape *shape) {
    for (int i = 0; i < get_ring_plan_count(shape); i++)
        free(plans[i].steps);
    free(plans);
}

static BatchArrays allocate_batch_arrays(Arena *arena, BatchShape shape) {
    BatchArrays arrays;
    arrays.ids = arena_allocate_tensor(arena, MEMORY_BATCH, INT32, shape.tokens, 1);
    arrays.targets = arena_allocate_tensor(arena, MEMORY_BATCH, INT32, shape.tokens, 1);
    arrays.positions = arena_allocate_tensor(arena, MEMORY_BATCH, INT32, shape.tokens, 1);
    arrays.rows = arena_allocate_tensor(arena, MEMORY_BATCH, INT32, shape.tokens, 1);
    arrays.order = arena_allocate_tensor(arena, MEMORY_BATCH, INT32, shape.tokens, 1);
    arrays.rings = allocate_ring_arrays(arena, shape);
    return arrays;
}

/* Returns one view of all the arrays, from the start of the first to the end of the last. */
static Tensor make_flat_view(BatchArrays arrays) {
    int64_t last_offset = (int32_t *)arrays.rings.send_indices.data - (int32_t *)arrays.ids.data;
    return make_tensor_view(arrays.ids.data, INT32, last_offset + arrays.rings.send_indices.rows,
                            1);
}

int64_t get_batch_host_bytes(BatchShape shape) {
    Arena counter = {};
    allocate_batch_arrays(&counter, shape);
    arena_allocate_tensor(&counter, MEMORY_BATCH, FP32, shape.tokens, 1); /* the losses */
    /* Each of the two aligned allocations wastes up to one alignment. */
    return counter.used_bytes + 2 * ARENA_ALIGNMENT + (int64_t)sizeof(Batch) +
           get_ring_plan_count(&shape) *
               (int64_t)(sizeof(RingPlan) + shape.ring_size * sizeof(RingStep));
}

Batch batch_create(Device *device, BatchShape shape) {
    Arena counter = {};
    allocate_batch_arrays(&counter, shape);
    Arena pinned = {.block = device_allocate_pinned(device, counter.used_bytes),
                    .capacity_bytes = counter.used_bytes};
    return (Batch){.shape = shape,
                   .host = allocate_batch_arrays(&pinned, shape),
                   .ring_plans = ring_plans_create(&shape),
                   .losses = device_allocate_pinned(device, shape.tokens * (int64_t)sizeof(float))};
}

void batch_free(Device *device, Batch *batch) {
    device_release_pinned(device, batch->host.ids.data);
    device_release_pinned(device, batch->losses);
    ring_plans_free(batch->ring_plans, &batch->shape);
}

DeviceBatch batch_allocate_buffers(Arena *arena, BatchShape shape) {
    return (DeviceBatch){.arrays = allocate_batch_arrays(arena, shape)};
}

void batch_upload(Device *device, DeviceBatch *device_batch, const Batch *batch) {
    device_batch->plan = batch;
    device_upload(device, device->compute, make_flat_view(device_batch->arrays),
                  batch->host.ids.data);
}

/* `index` counts tokens across the micro-batch's sequences. The token attends to [first_key,
 * index]. */
typedef struct {
    int32_t index, first_key;
} Token;

/* Returns the first key of `query` under `window`, which must be no wider than shape.mask's. */
static int64_t get_first_key(Token query, int64_t window) {
    return window > 0 ? max64(query.first_key, query.index + 1 - window) : query.first_key;
}

/* A ring rank's non-padding tokens, in ascending order. */
typedef struct {
    Token *tokens;
    int64_t count;
} Block;

static void set_token(Batch *batch, int64_t index, int32_t id, int32_t target, int64_t position,
                      int64_t sequence_index) {
    int64_t i = index - batch->shape.first;
    if (i < 0 || i >= batch->shape.tokens)
        return;
    ((int32_t *)batch->host.ids.data)[i] = id;
    ((int32_t *)batch->host.targets.data)[i] = target;
    ((int32_t *)batch->host.positions.data)[i] = (int32_t)position;
    ((int32_t *)batch->host.rows.data)[i] = (int32_t)sequence_index;
}

/* Appends `sequence` to every ring rank's block, to this rank's arrays and to each ring plan's load
 * matrix. */
static void append_sequence(Batch *batch, Block *blocks, const AttentionLoadMatrix *loads,
                            const PackedSequence *sequence, int64_t sequence_index) {
    BatchShape shape = batch->shape;
    SequenceMask mask = mask_create(sequence, shape.mask);
    TokenPartition partition = partition_tokens(shape.layout, &mask, shape.ring_size, shape.cost);
    int32_t first_token = (int32_t)batch->counts.tokens;
    batch->counts.tokens = cast_to_int(first_token + sequence->length);
    for (int32_t segment = 0, i = 0; segment < sequence->segment_count; segment++) {
        int32_t position_offset = shape.mask.documents ? i : 0;
        for (int32_t end = i + sequence->segment_lengths[segment]; i < end; i++) {
            Block *block = &blocks[partition.token_ranks[i]];
            if (partition.token_ranks[i] == shape.ring_rank)
                set_token(batch, block->count, sequence->tokens[i], sequence->targets[i],
                          i - position_offset, sequence_index);
            block->tokens[block->count++] = (Token){first_token + i, first_token + mask.starts[i]};
            batch->counts.targets += sequence->targets[i] != NO_TOKEN;
        }
    }
    load_matrix_add(loads[0], partition.load);
    for (int i = 1; i < get_ring_plan_count(&shape); i++) {
        SequenceMask narrower_mask =
            mask_create(sequence, (MaskRule){shape.mask.documents, get_plan_window(&shape, i)});
        AttentionLoadMatrix load =
            compute_partition_load(&partition, &narrower_mask, shape.ring_size);
        load_matrix_add(loads[i], load);
        load_matrix_free(&load);
        mask_free(&narrower_mask);
    }
    layout_free(&partition);
    mask_free(&mask);
}

static int compare_token_ids(const void *left, const void *right, void *ids) {
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    int32_t id_a = ((const int32_t *)ids)[a], id_b = ((const int32_t *)ids)[b];
    return id_a != id_b ? (id_a > id_b) - (id_a < id_b) : (a > b) - (a < b);
}

static void pad_and_sort(Batch *batch, int64_t unpadded_count) {
    for (int64_t index = unpadded_count; index < batch->shape.block; index++)
        set_token(batch, index, NO_TOKEN, NO_TOKEN, 0, -1);
    int32_t *order = batch->host.order.data;
    for (int32_t i = 0; i < batch->shape.tokens; i++)
        order[i] = i;
    qsort_r(order, (size_t)batch->shape.tokens, sizeof *order, compare_token_ids,
            batch->host.ids.data);
}

/* Writes to `rows` the indices in `kv_block` that any query of `query_block` attends to, and
 * returns their count. Of the queries at or after a key, the first has the lowest first key. */
static int64_t find_attended_keys(int32_t *rows, Block kv_block, Block query_block,
                                  int64_t window) {
    int64_t count = 0, query = 0;
    for (int32_t row = 0; row < kv_block.count; row++) {
        int32_t key = kv_block.tokens[row].index;
        while (query < query_block.count && query_block.tokens[query].index < key)
            query++;
        if (query < query_block.count && get_first_key(query_block.tokens[query], window) <= key)
            rows[count++] = row;
    }
    return count;
}

/* Writes, for each of `padded_count` queries, the range of `key_indices` that it attends to. */
static void compute_key_ranges(int32_t *key_ranges, int64_t padded_count, Block queries, Block keys,
                               const int32_t *key_indices, int64_t key_count, int64_t window) {
    int32_t lo = 0, hi = 0;
    for (int64_t i = 0; i < padded_count; i++) {
        if (i >= queries.count)
            lo = hi = (int32_t)key_count;
        while (lo < key_count &&
               keys.tokens[key_indices[lo]].index < get_first_key(queries.tokens[i], window))
            lo++;
        while (hi < key_count && keys.tokens[key_indices[hi]].index <= queries.tokens[i].index)
            hi++;
        key_ranges[2 * i] = lo;
        key_ranges[2 * i + 1] = hi;
    }
}

static void plan_ring_steps(Batch *batch, int plan_index, const Block *blocks,
                            AttentionLoadMatrix load) {
    BatchShape shape = batch->shape;
    RingArrays host = get_ring_arrays(batch->host.rings, &shape, plan_index);
    int64_t window = get_plan_window(&shape, plan_index);
    Block local_block = blocks[shape.ring_rank];
    RingSchedule schedule = make_ring_schedule(shape.cost, load);
    int32_t *recv_indices = NEW(int32_t, shape.block);
    for (int step_index = 0; step_index < shape.ring_size; step_index++) {
        const int *sources = schedule.sources + (int64_t)step_index * shape.ring_size;
        RingStep *step = &batch->ring_plans[plan_index].steps[step_index];
        *step = (RingStep){.source_rank = sources[shape.ring_rank]};
        while (sources[step->destination_rank] != shape.ring_rank)
            step->destination_rank++;
        step->recv_count =
            find_attended_keys(recv_indices, blocks[step->source_rank], local_block, window);
        step->send_count =
            find_attended_keys(slice_tensor(host.send_indices, shape.ring_size, step_index).data,
                               local_block, blocks[step->destination_rank], window);
        compute_key_ranges(slice_tensor(host.key_ranges, shape.ring_size, step_index).data,
                           shape.block, local_block, blocks[step->source_rank], recv_indices,
                           step->recv_count, window);
    }
    free(recv_indices);
    free(schedule.sources);
}

static int64_t find_query_split_index(const int32_t *key_ranges, int64_t query_count) {
    int64_t remaining_pairs = 0, query = 0;
    for (int64_t i = 0; i < query_count; i++)
        remaining_pairs += key_ranges[2 * i + 1] - key_ranges[2 * i];
    for (int64_t half = remaining_pairs / 2; remaining_pairs > half; query++)
        remaining_pairs -= key_ranges[2 * query + 1] - key_ranges[2 * query];
    return query;
}

Range get_half_queries(const Batch *batch, int plan_index, QueryHalf half) {
    int64_t split_index = batch->ring_plans[plan_index].query_split_index;
    return half == FIRST_HALF ? (Range){0, split_index}
                              : (Range){split_index, batch->shape.block - split_index};
}

static void plan_tiles(Batch *batch, int plan_index) {
    RingPlan *plan = &batch->ring_plans[plan_index];
    RingArrays host = get_ring_arrays(batch->host.rings, &batch->shape, plan_index);
    int step_count = batch->shape.ring_size;
    for (int step = 0; step < step_count; step++)
        plan->steps[step].tile_counts = plan_attention_tiles(
            slice_tensor(host.step_tiles, step_count, step),
            slice_tensor(host.key_ranges, step_count, step).data, batch->shape.block);
    for (QueryHalf half = FIRST_HALF; half < HALF_COUNT; half++) {
        Range queries = get_half_queries(batch, plan_index, half);
        plan->half_tile_counts[half] = plan_attention_tiles(
            slice_tensor(host.half_tiles, HALF_COUNT, half),
            slice_rows(host.key_ranges, queries.first, queries.count).data, queries.count);
    }
}

static void build_ring_plan(Batch *batch, int plan_index, const Block *blocks,
                            AttentionLoadMatrix load) {
    const BatchShape *shape = &batch->shape;
    plan_ring_steps(batch, plan_index, blocks, load);
    const int32_t *key_ranges =
        get_ring_arrays(batch->host.rings, shape, plan_index).key_ranges.data;
    batch->ring_plans[plan_index].query_split_index =
        shape->ring_size > 1 ? find_query_split_index(key_ranges, shape->block) : shape->block;
    if (shape->has_tile_plans)
        plan_tiles(batch, plan_index);
}

void batch_build(Batch *batch, const PackedSequence *sequences) {
    BatchShape shape = batch->shape;
    int plan_count = get_ring_plan_count(&shape);
    Block *blocks = NEW(Block, shape.ring_size);
    for (int ring_rank = 0; ring_rank < shape.ring_size; ring_rank++)
        blocks[ring_rank].tokens = NEW(Token, shape.block);
    AttentionLoadMatrix *loads = NEW(AttentionLoadMatrix, plan_count);
    for (int i = 0; i < plan_count; i++)
        loads[i] = load_matrix_create(shape.ring_size);
    batch->counts = (BatchCounts){};
    for (int64_t index = 0; index < shape.sequence_count; index++)
        append_sequence(batch, blocks, loads, &sequences[index], index);
    pad_and_sort(batch, blocks[shape.ring_rank].count);

    AttentionLoadTotals totals = load_matrix_sum(loads[0]);
    batch->counts.pairs = totals.pairs;
    batch->counts.max_rank_pairs = totals.max_rank_pairs;
    batch->counts.sent_keys = totals.sent_keys;
    for (int i = 0; i < plan_count; i++) {
        build_ring_plan(batch, i, blocks, loads[i]);
        load_matrix_free(&loads[i]);
    }

    free(loads);
    for (int ring_rank = 0; ring_rank < shape.ring_size; ring_rank++)
        free(blocks[ring_rank].tokens);
    free(blocks);
}
