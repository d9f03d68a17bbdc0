/* FSDP, the optimizer and checkpoints on a unit of one frozen and one trainable bf16 matrix. */
#include "base/heap.h"
#include "base/strings.h"
#include "checkpoints/checkpoint.h"
#include "kernels/kernels.h"
#include "optimizer/gradient_clipping.h"
#include "tests/ranks/checks.h"

#include <stdio.h>
#include <string.h>

enum { FROZEN, TRAINED, MATRIX_COUNT };

/* Every shard is a multiple of ARENA_ALIGNMENT bytes, so byte counts are exact. */
constexpr int64_t ROW_COUNT = 4;
constexpr int64_t COL_COUNT = 64;

typedef struct {
    ParameterTable table;
    FsdpUnit unit;
    Fsdp fsdp;
    Optimizer optimizer;
    Arena arena;
} Fixture;

/* The weights are 1. With `trains_all`, the matrix FROZEN is trainable too. */
static void open_fixture(Fixture *fixture, const Job *job, const ProcessGroup *groups,
                         bool trains_all) {
    *fixture =
        (Fixture){.unit = fsdp_unit_create(MATRIX_COUNT, true), .arena.capacity_bytes = 1 << 16};
    for (int i = 0; i < MATRIX_COUNT; i++) {
        Parameter matrix = {.dimensions = 2,
                            .trainable = trains_all || i == TRAINED,
                            .rows = ROW_COUNT,
                            .cols = COL_COUNT,
                            .local_rows = {0, ROW_COUNT},
                            .local_cols = {0, COL_COUNT},
                            .is_local = true};
        snprintf(matrix.name, NAME_BYTES, "%s", i == FROZEN ? "frozen" : "trained");
        fixture->unit.weights[i] = parameter_table_add(&fixture->table, BF16, &matrix, 1);
    }
    fixture->fsdp =
        fsdp_create(job->device, groups, &fixture->table, job->config.parallel.shard, true);
    fixture->optimizer = optimizer_create(&job->config.optimizer, &fixture->fsdp);
    fixture->arena.block = device_allocate(job->device, fixture->arena.capacity_bytes);
    fsdp_allocate_buffers(&fixture->fsdp, &fixture->arena, &fixture->unit, 1);
    optimizer_allocate_buffers(&fixture->optimizer, &fixture->arena);
    optimizer_zero_states(&fixture->optimizer);
    for (int i = 0; i < MATRIX_COUNT; i++)
        fill_tensor(job->device, fixture->table.parameters[i].master, 1);
    fsdp_cast_weights(&fixture->fsdp);
    fsdp_sync_weights(&fixture->fsdp);
}

static void close_fixture(Fixture *fixture) {
    device_release(fixture->fsdp.device, fixture->arena.block);
    optimizer_free(&fixture->optimizer);
    fsdp_free(&fixture->fsdp);
    fsdp_unit_free(&fixture->unit);
    parameter_table_free(&fixture->table);
}

static float get_last_element(Tensor tensor) {
    int64_t index = get_element_count(tensor) - 1;
    return tensor.type == BF16 ? bf16_to_float(((const uint16_t *)tensor.data)[index])
                               : ((const float *)tensor.data)[index];
}

static void check_update(Fixture *fixture, const Job *job) {
    Fsdp *fsdp = &fixture->fsdp;
    fsdp_zero_gradients(fsdp);
    UnitTensors gradients = fsdp_begin_gradients(fsdp, &fixture->unit);
    REQUIRE(!gradients.of[FROZEN].data && !fixture->table.parameters[FROZEN].gradient.data);
    fill_tensor(job->device, gradients.of[TRAINED], 1);
    fsdp_reduce_scatter_gradients(fsdp);
    fsdp_reduce_gradients(fsdp);

    int rank_count = job->world->size;
    double squared_norm = 0;
    accumulate_squared_gradients(job->device, make_tensor_view(&squared_norm, FP64, 1, 1),
                                 fsdp->table);
    world_sum(job->world, &squared_norm, 1);
    REQUIRE(squared_norm == (double)(ROW_COUNT * COL_COUNT * rank_count * rank_count));

    optimizer_step(&fixture->optimizer, (OptimizerStep){.lr = 0.5, .grad_norm = 1, .number = 1});
    UnitTensors weights = fsdp_unshard_unit(fsdp, &fixture->unit, nullptr);
    REQUIRE(get_last_element(weights.of[FROZEN]) == 1);
    REQUIRE(get_last_element(weights.of[TRAINED]) < 0.5F);
}

typedef struct {
    Fixture *fixture;
    const char *directory;
} LoadArguments;

static void load_with_optimizer(void *context) {
    const LoadArguments *arguments = context;
    const Fsdp *fsdp = &arguments->fixture->fsdp;
    REQUIRE(!load_checkpoint(fsdp->device, arguments->directory, fsdp->table, true));
}

static void check_reload(const Fixture *saved, const Job *job, const char *directory) {
    Fixture loaded;
    open_fixture(&loaded, job, saved->fsdp.groups, false);
    const Parameter *expected = saved->table.parameters, *actual = loaded.table.parameters;
    fill_tensor(job->device, actual[FROZEN].master, 0);
    load_with_optimizer(&(LoadArguments){&loaded, directory});
    for (int i = 0; i < MATRIX_COUNT; i++)
        REQUIRE(get_last_element(actual[i].master) == get_last_element(expected[i].master));
    for (int i = 0; i < expected[TRAINED].state_count; i++)
        REQUIRE(get_last_element(actual[TRAINED].states[i].shard) ==
                get_last_element(expected[TRAINED].states[i].shard));
    close_fixture(&loaded);

    open_fixture(&loaded, job, saved->fsdp.groups, true);
    Error error = {};
    error_try(&error, load_with_optimizer, &(LoadArguments){&loaded, directory});
    REQUIRE(error.status == EXIT_INPUT_ERROR);
    REQUIRE(strstr(error.message, "has no optimizer state optimizer/m/frozen"));
    close_fixture(&loaded);
}

void check_frozen_parameters(Job job) {
    Engine *engine = start_engine(&job); /* for its connected groups */
    Fixture fixture;
    open_fixture(&fixture, &job, engine->groups, false);
    int64_t shard_bytes = ROW_COUNT * COL_COUNT * get_dtype_bytes(FP32) / job.world->size;
    REQUIRE(fixture.arena.bytes_by_kind[MEMORY_OPTIMIZER] == 2 * shard_bytes);
    REQUIRE(get_checkpoint_host_bytes(&fixture.table) == (MATRIX_COUNT + 2) * shard_bytes);
    check_update(&fixture, &job);

    char *directory = format_string("%s-frozen", job.config.run.dir);
    checkpoint_save(job.world, job.device, directory, &(CheckpointInfo){.config = "run: {}"},
                    &fixture.table, nullptr);
    check_reload(&fixture, &job, directory);
    free(directory);
    close_fixture(&fixture);
    engine_free(engine);
}
