/* Starts a planned engine: selects kernels, opens the transport, allocates memory and sets the
 * weights. */
#include "base/strings.h"
#include "checkpoints/hugging_face/weights.h"
#include "engine/engine.h"
#include "engine/kernel_choice.h"
#include "model/initialization.h"

#include <inttypes.h>
#include <math.h>
#include <unistd.h>

[[noreturn]] static void raise_out_of_memory(const Engine *engine, int64_t free_bytes) {
    const int64_t *bytes = engine->arena.bytes_by_kind;
    int64_t state_bytes = bytes[MEMORY_WEIGHTS] + bytes[MEMORY_GRADIENTS] +
                          bytes[MEMORY_OPTIMIZER] + bytes[MEMORY_GATHERED];
    raise_input_error(
        "out of memory: rank %d needs %s (%" PRId64
        " bytes), and its device has %s free. Weights and "
        "their state take %s: use more ranks, parallel.tp or parallel.pp, with parallel.shard: "
        "full and fewer parallel.replicas. The rest takes %s: set memory.recompute or "
        "memory.offload, raise parallel.cp or parallel.tp, lower train.micro_rows or "
        "data.seq_len, or set train.precision to bf16",
        engine->world->rank, format_bytes(engine->arena.used_bytes).text, engine->arena.used_bytes,
        format_bytes(free_bytes).text, format_bytes(state_bytes).text,
        format_bytes(engine->arena.used_bytes - state_bytes).text);
}

static void check_host_memory(const Engine *engine) {
    int64_t required_bytes = engine_get_offloaded_bytes(engine),
            local_rank_count = engine->world->local_size;
    int64_t available_bytes =
        (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / local_rank_count;
    available_bytes = max64(0, available_bytes - engine->batch_host_bytes);
    if (required_bytes > available_bytes)
        raise_input_error(
            "out of host memory: memory.offload needs %s on rank %d, whose share of its node is "
            "%s after its micro-batches. Set memory.recompute to full, raise parallel.cp, or lower "
            "train.micro_rows",
            format_bytes(required_bytes).text, engine->world->rank,
            format_bytes(available_bytes).text);
}

static void allocate_arena(Engine *engine) {
    check_host_memory(engine);
    int64_t bytes = engine->arena.used_bytes, free_bytes = device_get_free_bytes(engine->device);
    if (engine->device->has_host_memory)
        free_bytes = max64(0, free_bytes - engine->batch_host_bytes);
    /* Ranks may share a device, so this also ensures that all read free_bytes before any
     * allocates. */
    double max_bytes = (double)bytes;
    world_max(engine->world, &max_bytes, 1);
    engine->peak_bytes = (int64_t)max_bytes;

    char *block = bytes <= free_bytes ? device_allocate(engine->device, bytes) : nullptr;
    if (!block)
        raise_out_of_memory(engine, free_bytes);
    engine_bind_memory(engine, block);
    /* Fill the block with NaN, so that reading an unwritten tensor fails deterministically. Two
     * bf16 NaNs are also an fp32 NaN. The kernel workspace at the start of the block is skipped. */
    Tensor block_view = make_tensor_view(block, BF16, bytes / ARENA_ALIGNMENT, ARENA_ALIGNMENT / 2);
    int64_t first_row = engine->device->workspace_bytes / ARENA_ALIGNMENT;
    fill_tensor(engine->device, slice_rows(block_view, first_row, block_view.rows - first_row),
                NAN);
}

char *engine_set_weights(Engine *engine, const Config *config, WeightSource source) {
    const ParameterTable *table = &engine->model->weights.table;
    for (int i = 0; i < table->fused_count; i++)
        fill_tensor(engine->device, engine->model->fsdp.shards[i].master,
                    0); /* including padding */
    optimizer_zero_states(&engine->optimizer);
    char *corruption_error = nullptr;
    if (source.directory && source.is_hugging_face)
        hf_import(engine->device, source.directory, table);
    else if (source.directory)
        corruption_error =
            load_checkpoint(engine->device, source.directory, table,
                            source.loads_optimizer && engine->model->options.training);
    else
        weights_initialize(engine->device, table, (uint64_t)config->train.seed,
                           config->model.init_std);
    fsdp_cast_weights(&engine->model->fsdp);
    fsdp_sync_weights(&engine->model->fsdp);
    stream_synchronize(engine->device, engine->device->compute);
    return corruption_error;
}

void engine_connect(Engine *engine, World *world, const Config *config) {
    engine->world = world;
    /* First, so that what cuDNN loads is no longer counted as free. */
    engine->kernel_choices = choose_gpu_kernels(engine, config->run.hopper_kernels);
    engine->transport =
        transport_open(config->parallel.transport, world, engine->device, engine->groups);
    allocate_arena(engine);
    model_prepare(engine->model);
    for (int i = 0; i < engine->slot_count; i++)
        allocate_host_activations(&engine->slots[i], engine->model);
}

void engine_start(Engine *engine, World *world, const Config *config, WeightSource source) {
    engine_connect(engine, world, config);
    char *corruption_error = engine_set_weights(engine, config, source);
    if (corruption_error)
        reject_corrupt_checkpoint(corruption_error);
    world_barrier(world);
}
