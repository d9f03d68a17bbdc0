#include "engine/engine.h"

#include "base/heap.h"
#include "options/mesh_choice.h"

#include <math.h>

/* Returns the heads per rank after tensor parallelism and Ulysses. */
static int64_t count_local_heads(Mesh mesh, int64_t head_count) {
    return ceil_div(head_count, (int64_t)mesh.tp * mesh.ulysses);
}

AttentionShape engine_get_attention_shape(const Engine *engine) {
    const ModelOptions *options = &engine->model->options;
    return (AttentionShape){.tokens = options->batch.block,
                            .heads = count_local_heads(engine->mesh, options->config.head_count),
                            .kv_heads =
                                count_local_heads(engine->mesh, options->config.kv_head_count),
                            .head_dim = options->config.head_dim,
                            .type = options->type};
}

static void allocate_buffers(Engine *engine) {
    Arena *arena = &engine->arena;
    Device *device = engine->device;
    if (engine->cudnn != CUDNN_NEVER)
        gpu_reserve_attention(device, engine_get_attention_shape(engine));
    if (engine->model->options.batch.has_tile_plans)
        gpu_reserve_hopper_attention(device, engine_get_attention_shape(engine));
    int64_t workspace_length = ceil_div(device->workspace_bytes, sizeof(float));
    device->workspace =
        arena_allocate_tensor(arena, MEMORY_WORKSPACE, FP32, workspace_length, 1).data;
    engine->totals = arena_allocate_tensor(arena, MEMORY_WORKSPACE, FP64, TOTAL_COUNT, 1);
    model_allocate_buffers(engine->model, arena);
    optimizer_allocate_buffers(&engine->optimizer, arena);
    for (int i = 0; i < engine->slot_count; i++)
        micro_batch_state_allocate_buffers(&engine->slots[i], engine->model, arena);
    Tensor residual = engine->slots[0].output;
    for (int i = 0; i < engine->training.gradient_buffer_count; i++)
        engine->gradients[i] =
            arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, residual.rows, residual.cols);
}

static PipelineShape get_pipeline_shape(const Config *config, Mesh mesh) {
    int64_t concurrent_sequence_count = config->train.micro_rows * mesh.dp;
    return (PipelineShape){
        .rank_count = mesh.pp,
        .virtual_stages = cast_to_int(config->parallel.virtual_stages),
        .micro_batch_count = cast_to_int(ceil_div(config->train.rows, concurrent_sequence_count))};
}

static DType get_operand_type(const Config *config) {
    return config->train.precision == PRECISION_BF16 ? BF16 : FP32;
}

static void make_schedules(Engine *engine, const Config *config, bool is_training) {
    PipelineShape shape = get_pipeline_shape(config, engine->mesh);
    engine->micro_batch_count = shape.micro_batch_count;
    engine->evaluation = make_pipeline_schedule(shape, engine->coordinates.pp);
    shape.is_training = true;
    if (is_training)
        engine->training = make_pipeline_schedule(shape, engine->coordinates.pp);
}

static BatchShape get_batch_shape(const Config *config, const Device *device, Mesh mesh, int rank) {
    const ModelConfig *model = &config->model.shape;
    DType type = get_operand_type(config);
    /* Independent of the GPU model, so that a run's planned memory is the same on every GPU. */
    bool has_tile_plans = device->kind == DEVICE_CUDA && config->run.hopper_kernels &&
                          !get_hopper_attention_unsupported_reason(
                              (AttentionShape){.head_dim = model->head_dim, .type = type});
    CostModel cost = make_cost_model(count_local_heads(mesh, model->head_count),
                                     count_local_heads(mesh, model->kv_head_count), type,
                                     config->parallel.cp_method == CP_ALLGATHER);
    BatchShape shape = {.sequence_count = min64(config->train.micro_rows, config->train.rows),
                        .seq_len = config->data.seq_len,
                        .mask.documents = config->data.document_mask,
                        .layout = config->parallel.cp_layout,
                        .cost = cost,
                        .has_tile_plans = has_tile_plans};
    set_batch_windows(&shape, model);
    return make_batch_shape(mesh, rank, shape);
}

int64_t estimate_batch_host_bytes(const Config *config, const Device *device, int rank_count) {
    /* The prefetcher's memory to sample a one-segment sequence and assign it to a micro-batch. */
    constexpr int SAMPLED_SEQUENCE_BYTES = 112;
    Mesh mesh = choose_mesh(&config->parallel, config->model.shape, rank_count);
    PipelineShape pipeline = get_pipeline_shape(config, mesh);
    BatchShape shape = get_batch_shape(config, device, mesh, 0);
    /* Training and validation each have a double-buffered prefetcher and a schedule. */
    int buffer_count = config->data.valid.count > 0 || config->data.valid_fraction > 0 ? 4 : 2;
    double micro_batch_bytes = buffer_count * (double)get_batch_host_bytes(shape) +
                               2 * (double)get_schedule_bytes_per_micro_batch(pipeline) +
                               (double)(mesh.dp * shape.sequence_count * SAMPLED_SEQUENCE_BYTES);
    double probe_bytes = (double)get_batch_host_bytes(shape);
    return (int64_t)fmin(pipeline.micro_batch_count * micro_batch_bytes + probe_bytes, 0x1p61);
}

Engine *engine_plan(const Config *config, Device *device, int rank, int rank_count,
                    bool is_training) {
    Engine *engine = NEW(Engine, 1);
    engine->device = device;
    engine->cudnn = config->run.cudnn ? CUDNN_IF_FASTER : CUDNN_NEVER;
    engine->mesh = choose_mesh(&config->parallel, config->model.shape, rank_count);
    engine->coordinates = mesh_get_coordinates(engine->mesh, rank);
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        engine->groups[axis] = mesh_create_group(engine->mesh, rank, (Axis)axis);
    make_schedules(engine, config, is_training);
    engine->batch_host_bytes = estimate_batch_host_bytes(config, device, rank_count);

    engine->model = model_create(
        device, engine->groups,
        (ModelOptions){.config = config->model.shape,
                       .tensor_names = DEFAULT_TENSOR_NAMES,
                       .type = get_operand_type(config),
                       .batch = get_batch_shape(config, device, engine->mesh, rank),
                       .method = config->parallel.cp_method,
                       .sharding = config->parallel.shard,
                       .virtual_stage_count = cast_to_int(config->parallel.virtual_stages),
                       .recompute = config->memory.recompute,
                       .offload = is_training && config->memory.offload,
                       .training = is_training});
    engine->optimizer = optimizer_create(&config->optimizer, &engine->model->fsdp);

    engine->slot_count =
        cast_to_int(max64(engine->training.slot_count, engine->evaluation.slot_count));
    engine->slots = NEW(MicroBatchState, engine->slot_count);
    for (int i = 0; i < engine->slot_count; i++)
        engine->slots[i] = micro_batch_state_create(engine->model);
    engine->gradients = NEW(Tensor, engine->training.gradient_buffer_count);
    allocate_buffers(engine);
    return engine;
}

void engine_bind_memory(Engine *engine, char *block) {
    engine->arena = (Arena){.block = block, .capacity_bytes = engine->arena.used_bytes};
    allocate_buffers(engine);
}

void engine_free(Engine *engine) {
    if (engine->transport) {
        stream_synchronize(engine->device, engine->device->compute);
        transport_close(engine->transport);
    }
    for (int i = 0; i < engine->slot_count; i++)
        micro_batch_state_free(&engine->slots[i], engine->model);
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        process_group_free(&engine->groups[axis]);
    optimizer_free(&engine->optimizer);
    model_free(engine->model);
    device_release(engine->device, engine->arena.block);
    pipeline_schedule_free(&engine->training);
    pipeline_schedule_free(&engine->evaluation);
    free(engine->kernel_choices);
    free(engine->slots);
    free(engine->gradients);
    free(engine);
}

int64_t engine_get_offloaded_bytes(const Engine *engine) {
    return engine->slot_count * get_host_activation_bytes(engine->model);
}

bool engine_computes_loss(const Engine *engine) {
    return engine->model->has_head && engine->coordinates.tp == 0;
}
