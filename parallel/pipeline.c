#include "parallel/pipeline.h"

#include "base/heap.h"

/* One stage's forward or backward pass on one micro-batch. */
typedef struct {
    int stage, micro_batch;
    bool is_backward;
} Pass;

/* Returns the tick at which `pass` runs. A pass runs after the pass that produces its input, and a
 * rank runs at most one pass per tick. */
static int compute_tick(PipelineShape shape, Pass pass) {
    int rank_count = shape.rank_count, rank = pass.stage % rank_count,
        virtual_stage = pass.stage / rank_count;
    int later_rank_count = rank_count - 1 - rank;
    /* Micro-batches traverse a rank's stages in groups of `rank_count`; the last may be partial. */
    int pass_index =
        pass.micro_batch / rank_count * rank_count * shape.virtual_stages +
        pass.micro_batch % rank_count +
        rank_count * (pass.is_backward ? shape.virtual_stages - 1 - virtual_stage : virtual_stage);
    if (!shape.is_training)
        return pass_index + rank;
    /* 1F1B: warm-up forward passes until the first gradient can arrive, then alternate. */
    if (shape.virtual_stages == 1)
        return pass.is_backward
                   ? 2 * pass_index + rank_count + later_rank_count
                   : (pass_index <= later_rank_count ? pass_index : 2 * pass_index) + rank;
    /* Interleaved: forward passes run on even ticks and backward passes on odd ticks, so that no
     * rank waits for a neighbor's longer pass. */
    return pass.is_backward
               ? 2 * (pass_index + rank_count * shape.virtual_stages - 1 + later_rank_count) + 1
               : 2 * (pass_index + rank);
}

/* The pass of every rank at every tick. */
typedef struct {
    PipelineShape shape;
    int stage_count, tick_count;
    struct Entry {
        bool has_pass;
        Pass pass;
        int buffer; /* a forward pass's slot, or a backward pass's gradient buffer */
    } *entries;     /* (tick_count, rank_count) */
} TickTable;

static struct Entry *get_entry(const TickTable *table, int tick, int rank) {
    return &table->entries[(int64_t)tick * table->shape.rank_count + rank];
}

static struct Entry *get_pass_entry(const TickTable *table, Pass pass) {
    return get_entry(table, compute_tick(table->shape, pass), pass.stage % table->shape.rank_count);
}

static TickTable make_tick_table(PipelineShape shape) {
    TickTable table = {.shape = shape,
                       .stage_count =
                           cast_to_int((int64_t)shape.rank_count * shape.virtual_stages)};
    table.tick_count =
        cast_to_int(2 * ((int64_t)shape.micro_batch_count + 4 * (int64_t)shape.rank_count) *
                    shape.virtual_stages);
    table.entries = NEW(struct Entry, (int64_t)table.tick_count * shape.rank_count);
    for (int micro_batch = 0; micro_batch < shape.micro_batch_count; micro_batch++)
        for (int stage = 0; stage < table.stage_count; stage++)
            for (int is_backward = 0; is_backward <= shape.is_training; is_backward++) {
                Pass pass = {stage, micro_batch, is_backward};
                REQUIRE(compute_tick(shape, pass) < table.tick_count &&
                        !get_pass_entry(&table, pass)->has_pass);
                *get_pass_entry(&table, pass) = (struct Entry){.has_pass = true, .pass = pass};
            }
    return table;
}

/* Sets `source` to the adjacent stage's pass that produces the input of `pass`. Returns false if
 * there is no such stage. */
static bool find_source(const TickTable *table, Pass pass, Pass *source) {
    *source = (Pass){pass.stage + (pass.is_backward ? 1 : -1), pass.micro_batch, pass.is_backward};
    return source->stage >= 0 && source->stage < table->stage_count;
}

/* Allocates the lowest free buffer index. `count` is the high-water mark. */
typedef struct {
    bool *is_used;
    int count;
} BufferPool;

static int acquire_buffer(BufferPool *pool) {
    int buffer = 0;
    while (pool->is_used[buffer])
        buffer++;
    pool->is_used[buffer] = true;
    pool->count = buffer < pool->count ? pool->count : buffer + 1;
    return buffer;
}

/* Builds one rank's schedule, tick by tick. */
typedef struct {
    TickTable table;
    int rank;
    BufferPool slots, gradients;
    PipelineSchedule schedule;
} ScheduleBuilder;

/* Returns the pass that `rank` runs at `tick`, or null. */
static const Pass *get_pass(const ScheduleBuilder *builder, int rank, int tick) {
    const struct Entry *entry = get_entry(&builder->table, tick, rank);
    return entry->has_pass ? &entry->pass : nullptr;
}

static int *get_pass_buffer(const ScheduleBuilder *builder, Pass pass) {
    return &get_pass_entry(&builder->table, pass)->buffer;
}

static void add_message(PipelineAction *exchange, PipelineMessage message) {
    REQUIRE(exchange->message_count < MAX_TICK_MESSAGE_COUNT);
    exchange->messages[exchange->message_count++] = message;
}

/* Acquires a buffer for this tick's pass, receives its input, and sends the inputs of other ranks'
 * passes at this tick. */
static void append_exchange(ScheduleBuilder *builder, int tick) {
    const TickTable *table = &builder->table;
    int rank_count = table->shape.rank_count;
    PipelineAction exchange = {.kind = ACTION_EXCHANGE, .tick = tick};
    Pass source;
    for (int peer = 0; peer < rank_count; peer++) {
        const Pass *peer_pass = get_pass(builder, peer, tick);
        if (peer_pass && find_source(table, *peer_pass, &source) &&
            source.stage % rank_count == builder->rank)
            add_message(&exchange, (PipelineMessage){true, source.is_backward, peer,
                                                     *get_pass_buffer(builder, source)});
    }
    int send_count = exchange.message_count;

    /* A slot has separate input and output tensors, so it can be sent from and received into at
     * once. */
    for (int i = 0; i < send_count && !table->shape.is_training; i++)
        builder->slots.is_used[exchange.messages[i].buffer] = false;
    const Pass *local_pass = get_pass(builder, builder->rank, tick);
    if (local_pass) {
        int buffer =
            acquire_buffer(local_pass->is_backward ? &builder->gradients : &builder->slots);
        *get_pass_buffer(builder, *local_pass) = buffer;
        if (find_source(table, *local_pass, &source))
            add_message(&exchange, (PipelineMessage){false, local_pass->is_backward,
                                                     source.stage % rank_count, buffer});
    }
    for (int i = 0; i < send_count; i++)
        if (exchange.messages[i].is_gradient)
            builder->gradients.is_used[exchange.messages[i].buffer] = false;

    if (exchange.message_count > 0)
        builder->schedule.actions[builder->schedule.count++] = exchange;
}

static void append_action(ScheduleBuilder *builder, PipelineAction action, ActionKind kind) {
    action.kind = kind;
    builder->schedule.actions[builder->schedule.count++] = action;
}

static void append_pass(ScheduleBuilder *builder, Pass pass, int tick) {
    PipelineShape shape = builder->table.shape;
    bool is_last_stage = pass.stage == builder->table.stage_count - 1;
    PipelineAction action = {
        .tick = tick,
        .virtual_stage = pass.stage / shape.rank_count,
        .micro_batch = pass.micro_batch,
        .slot = *get_pass_buffer(builder, (Pass){pass.stage, pass.micro_batch, false}),
        .gradient = pass.is_backward ? *get_pass_buffer(builder, pass) : 0};
    if (!pass.is_backward)
        append_action(builder, action, ACTION_FORWARD);
    if (is_last_stage && pass.is_backward == shape.is_training)
        append_action(builder, action, ACTION_LOSS);
    if (pass.is_backward)
        append_action(builder, action, ACTION_BACKWARD);

    if (pass.is_backward || (is_last_stage && !shape.is_training))
        builder->slots.is_used[action.slot] = false;
    if (pass.is_backward && pass.stage == 0)
        builder->gradients.is_used[action.gradient] = false;
}

int64_t get_schedule_bytes_per_micro_batch(PipelineShape shape) {
    /* Each of a stage's two ticks has a pass and, with several ranks, an exchange. One has the
     * loss. */
    int64_t action_count = shape.rank_count > 1 ? 5 : 3;
    return shape.virtual_stages * (action_count * (int64_t)sizeof(PipelineAction) +
                                   2 * (int64_t)shape.rank_count * (int64_t)sizeof(struct Entry));
}

PipelineSchedule make_pipeline_schedule(PipelineShape shape, int rank) {
    REQUIRE(shape.rank_count > 1 || shape.virtual_stages == 1);
    TickTable table = make_tick_table(shape);
    ScheduleBuilder builder = {.table = table,
                               .rank = rank,
                               .slots.is_used = NEW(bool, table.tick_count),
                               .gradients.is_used = NEW(bool, table.tick_count),
                               .schedule.actions =
                                   NEW(PipelineAction, 3 * (int64_t)table.tick_count)};
    for (int tick = 0; tick < table.tick_count; tick++) {
        append_exchange(&builder, tick);
        const Pass *local_pass = get_pass(&builder, rank, tick);
        if (local_pass)
            append_pass(&builder, *local_pass, tick);
    }
    builder.schedule.slot_count = builder.slots.count;
    builder.schedule.gradient_buffer_count = builder.gradients.count;
    free(table.entries);
    free(builder.slots.is_used);
    free(builder.gradients.is_used);
    return builder.schedule;
}

void pipeline_schedule_free(PipelineSchedule *schedule) { free(schedule->actions); }

Range *split_layers(int64_t layer_count, int rank_count, int virtual_stages, double head_cost) {
    int stage_count = rank_count * virtual_stages;
    Range *split = NEW(Range, stage_count);
    double *stage_costs = NEW(double, stage_count), *rank_costs = NEW(double, rank_count);
    stage_costs[stage_count - 1] = rank_costs[rank_count - 1] = head_cost;
    for (int64_t layer = 0; layer < layer_count; layer++) {
        /* The least loaded stage, then the least loaded rank. Ties go to the later stage, because
         * early ranks store the activations of more micro-batches. */
        int best = stage_count - 1;
        for (int stage = stage_count - 2; stage >= 0; stage--)
            if (stage_costs[stage] < stage_costs[best] ||
                (stage_costs[stage] == stage_costs[best] &&
                 rank_costs[stage % rank_count] < rank_costs[best % rank_count]))
                best = stage;
        split[best].count++;
        stage_costs[best]++;
        rank_costs[best % rank_count]++;
    }
    for (int stage = 1; stage < stage_count; stage++)
        split[stage].first = split[stage - 1].first + split[stage - 1].count;
    free(stage_costs);
    free(rank_costs);
    return split;
}
