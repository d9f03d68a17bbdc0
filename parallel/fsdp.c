#include "parallel/fsdp.h"

#include "base/heap.h"
#include "kernels/kernels.h"

static const Axis SHARD_AXES[] = {AXIS_SHARD, AXIS_EXPERT_SHARD};

FsdpUnit fsdp_unit_create(int weight_count, bool is_local) {
    FsdpUnit unit = {NEW(int, weight_count), weight_count, is_local};
    for (int i = 0; i < weight_count; i++)
        unit.weights[i] = NO_WEIGHT;
    return unit;
}

void fsdp_unit_free(FsdpUnit *unit) { free(unit->weights); }

static const ProcessGroup *get_shard_group(const Fsdp *fsdp, int weight) {
    return &fsdp->groups[fsdp->table->fused[weight].shard_axis];
}

static bool is_resident(const Fsdp *fsdp, int weight) {
    return fsdp->sharding == SHARD_OPTIMIZER || get_shard_group(fsdp, weight)->size == 1;
}

static bool has_gradient(const Fsdp *fsdp, int weight) {
    return fsdp->training && fsdp->table->fused[weight].trainable;
}

/* Whether UnitTensors has a tensor for this entry of a unit. */
static bool is_present(const Fsdp *fsdp, const UnitBuffer *buffer, int weight) {
    return weight != NO_WEIGHT && (!buffer->stores_gradients || has_gradient(fsdp, weight));
}

static bool is_buffered(const Fsdp *fsdp, const UnitBuffer *buffer, int weight) {
    return is_present(fsdp, buffer, weight) && !is_resident(fsdp, weight);
}

static int64_t count_padded_rows(const Fsdp *fsdp, int weight) {
    return round_up(fsdp->table->fused[weight].rows, get_shard_group(fsdp, weight)->size);
}

static Tensor slice_local_shard(const Fsdp *fsdp, int weight, Tensor padded) {
    const ProcessGroup *group = get_shard_group(fsdp, weight);
    return slice_tensor(padded, group->size, group->index);
}

Fsdp fsdp_create(Device *device, const ProcessGroup groups[AXIS_COUNT], ParameterTable *table,
                 Sharding sharding, bool training) {
    return (Fsdp){.device = device,
                  .groups = groups,
                  .table = table,
                  .sharding = sharding,
                  .training = training,
                  .shards = NEW(Shard, table->fused_count),
                  .gradient_buffers = {{.stores_gradients = true}, {.stores_gradients = true}}};
}

static void free_unit_buffer(UnitBuffer *buffer) {
    free(buffer->padded);
    free(buffer->views);
}

void fsdp_free(Fsdp *fsdp) {
    for (int i = 0; i < 2; i++) {
        free_unit_buffer(&fsdp->weight_buffers[i]);
        free_unit_buffer(&fsdp->gradient_buffers[i]);
    }
    free(fsdp->shards);
}

static Shard allocate_shard(const Fsdp *fsdp, Arena *arena, int weight) {
    FusedParameter fused = fsdp->table->fused[weight];
    bool resident = is_resident(fsdp, weight);
    int64_t padded_rows = count_padded_rows(fsdp, weight);
    int64_t shard_rows = padded_rows / get_shard_group(fsdp, weight)->size;
    int64_t stored_rows = resident ? padded_rows : shard_rows;
    Shard shard = {};
    shard.stored_weight =
        arena_allocate_tensor(arena, MEMORY_WEIGHTS, fused.type, stored_rows, fused.cols);
    shard.weight =
        resident ? slice_local_shard(fsdp, weight, shard.stored_weight) : shard.stored_weight;
    shard.master = fused.type == FP32
                       ? shard.weight
                       : arena_allocate_tensor(arena, MEMORY_WEIGHTS, FP32, shard_rows, fused.cols);
    if (has_gradient(fsdp, weight)) {
        shard.stored_gradient =
            arena_allocate_tensor(arena, MEMORY_GRADIENTS, FP32, stored_rows, fused.cols);
        shard.gradient = resident ? slice_local_shard(fsdp, weight, shard.stored_gradient)
                                  : shard.stored_gradient;
    }
    return shard;
}

/* Returns the rows of its FusedParameter that this rank's shard of `parameter` covers. */
static Range get_fused_rows(const Fsdp *fsdp, const Parameter *parameter) {
    int64_t row_count = fsdp->shards[parameter->fused_index].master.rows;
    Range shard = {get_shard_group(fsdp, parameter->fused_index)->index * row_count, row_count};
    return intersect_ranges(shard, (Range){parameter->fused_row, parameter->local_rows.count});
}

Tensor fsdp_slice_parameter(const Fsdp *fsdp, const Parameter *parameter, Tensor fused_shard) {
    Range rows = get_fused_rows(fsdp, parameter);
    return slice_rows(fused_shard, rows.count > 0 ? rows.first % fused_shard.rows : 0, rows.count);
}

static void set_parameter_shard(const Fsdp *fsdp, Parameter *parameter) {
    const Shard *shard = &fsdp->shards[parameter->fused_index];
    Range rows = get_fused_rows(fsdp, parameter);
    int64_t offset = rows.count > 0 ? rows.first - parameter->fused_row : 0;
    parameter->shard_rows = (Range){parameter->local_rows.first + offset, rows.count};
    parameter->is_primary =
        fsdp->groups[AXIS_REPLICA].index == 0 &&
        (!parameter->is_replicated || fsdp->groups[parameter->replication_axis].index == 0);
    parameter->master = fsdp_slice_parameter(fsdp, parameter, shard->master);
    if (has_gradient(fsdp, parameter->fused_index))
        parameter->gradient = fsdp_slice_parameter(fsdp, parameter, shard->gradient);
}

/* Fills buffer->padded with tensors from `arena` for the weights of `unit`. */
static void allocate_unit_tensors(const Fsdp *fsdp, UnitBuffer *buffer, Arena *arena,
                                  const FsdpUnit *unit) {
    for (int i = 0; i < unit->weight_count; i++) {
        int weight = unit->weights[i];
        buffer->padded[i] = (Tensor){};
        if (!is_buffered(fsdp, buffer, weight))
            continue;
        FusedParameter fused = fsdp->table->fused[weight];
        buffer->padded[i] = arena_allocate_tensor(arena, MEMORY_GATHERED,
                                                  buffer->stores_gradients ? FP32 : fused.type,
                                                  count_padded_rows(fsdp, weight), fused.cols);
    }
}

/* Sizes `buffer` for the largest local unit. */
static void allocate_unit_buffer(const Fsdp *fsdp, UnitBuffer *buffer, Arena *arena,
                                 const FsdpUnit *units, int64_t unit_count) {
    int64_t max_weight_count = 0, max_bytes = 0;
    for (int64_t i = 0; i < unit_count; i++)
        max_weight_count = max64(max_weight_count, units[i].weight_count);
    free_unit_buffer(buffer);
    *buffer = (UnitBuffer){.stores_gradients = buffer->stores_gradients,
                           .padded = NEW(Tensor, max_weight_count),
                           .views = NEW(Tensor, max_weight_count)};
    for (int64_t i = 0; i < unit_count; i++) {
        Arena counter = {};
        if (units[i].is_local)
            allocate_unit_tensors(fsdp, buffer, &counter, &units[i]);
        max_bytes = max64(max_bytes, counter.used_bytes);
    }
    buffer->memory = arena_allocate_tensor(arena, MEMORY_GATHERED, FP32, max_bytes / 4, 1);
}

void fsdp_allocate_buffers(Fsdp *fsdp, Arena *arena, const FsdpUnit *units, int64_t unit_count) {
    ParameterTable *table = fsdp->table;
    for (int i = 0; i < table->fused_count; i++)
        if (table->fused[i].is_local)
            fsdp->shards[i] = allocate_shard(fsdp, arena, i);
    for (int i = 0; i < table->parameter_count; i++)
        if (table->parameters[i].is_local)
            set_parameter_shard(fsdp, &table->parameters[i]);
    for (int i = 0; i < 2; i++) {
        allocate_unit_buffer(fsdp, &fsdp->weight_buffers[i], arena, units, unit_count);
        allocate_unit_buffer(fsdp, &fsdp->gradient_buffers[i], arena, units, unit_count);
    }
}

static void assign_unit(const Fsdp *fsdp, UnitBuffer *buffer, const FsdpUnit *unit) {
    Arena arena = {.block = buffer->memory.data,
                   .capacity_bytes = get_tensor_bytes(buffer->memory)};
    buffer->unit = unit;
    allocate_unit_tensors(fsdp, buffer, &arena, unit);
}

/* Returns the resident and the buffered tensors of buffer->unit, without their padding. */
static UnitTensors make_unit_views(const Fsdp *fsdp, UnitBuffer *buffer) {
    for (int i = 0; i < buffer->unit->weight_count; i++) {
        int weight = buffer->unit->weights[i];
        buffer->views[i] = (Tensor){};
        if (!is_present(fsdp, buffer, weight))
            continue;
        const Shard *shard = &fsdp->shards[weight];
        Tensor stored = buffer->stores_gradients ? shard->stored_gradient : shard->stored_weight;
        buffer->views[i] = slice_rows(is_resident(fsdp, weight) ? stored : buffer->padded[i], 0,
                                      fsdp->table->fused[weight].rows);
    }
    return (UnitTensors){buffer->views};
}

static void start_unit_collective(const Fsdp *fsdp, UnitBuffer *buffer, TransferKind operation) {
    const FsdpUnit *unit = buffer->unit;
    Transfer *transfers = NEW(Transfer, unit->weight_count);
    for (int axis = 0; axis < COUNT_OF(SHARD_AXES); axis++) {
        const ProcessGroup *group = &fsdp->groups[SHARD_AXES[axis]];
        int count = 0;
        for (int i = 0; i < unit->weight_count; i++) {
            int weight = unit->weights[i];
            if (is_buffered(fsdp, buffer, weight) && get_shard_group(fsdp, weight) == group)
                transfers[count++] =
                    (Transfer){.operation = operation, .tensor = buffer->padded[i]};
        }
        buffer->requests[axis] = transfer_start(group, transfers, count);
    }
    free(transfers);
}

static void wait_for_buffer(UnitBuffer *buffer) {
    for (int axis = 0; axis < COUNT_OF(buffer->requests); axis++) {
        transfer_wait(buffer->requests[axis]);
        buffer->requests[axis] = (TransferRequest){};
    }
}

/* Starts the all-gather of `unit` into `buffer`, unless it has already been started. */
static void prefetch_unit(const Fsdp *fsdp, UnitBuffer *buffer, const FsdpUnit *unit) {
    if (buffer->unit == unit)
        return;
    wait_for_buffer(buffer);
    assign_unit(fsdp, buffer, unit);
    for (int i = 0; i < unit->weight_count; i++) {
        int weight = unit->weights[i];
        if (is_buffered(fsdp, buffer, weight))
            copy_tensor(fsdp->device, slice_local_shard(fsdp, weight, buffer->padded[i]),
                        fsdp->shards[weight].weight);
    }
    start_unit_collective(fsdp, buffer, ALL_GATHER);
}

UnitTensors fsdp_unshard_unit(Fsdp *fsdp, const FsdpUnit *unit, const FsdpUnit *next) {
    if (fsdp->weight_buffers[fsdp->weight_buffer_index].unit != unit)
        fsdp->weight_buffer_index ^= 1;
    UnitBuffer *buffer = &fsdp->weight_buffers[fsdp->weight_buffer_index];
    prefetch_unit(fsdp, buffer, unit);
    if (next && next != unit)
        prefetch_unit(fsdp, &fsdp->weight_buffers[fsdp->weight_buffer_index ^ 1], next);
    wait_for_buffer(buffer);
    return make_unit_views(fsdp, buffer);
}

/* The collectives that run once per step: on resident weights and gradients along their shard axis,
 * and on gradient shards along AXIS_REPLICA. */
static void run_step_collective(const Fsdp *fsdp, Axis axis, TransferKind operation) {
    Transfer *transfers = NEW(Transfer, fsdp->table->fused_count);
    int count = 0;
    for (int i = 0; i < fsdp->table->fused_count; i++) {
        if (operation != ALL_GATHER && !has_gradient(fsdp, i))
            continue;
        const Shard *shard = &fsdp->shards[i];
        Tensor tensor = operation == ALL_GATHER       ? shard->stored_weight
                        : operation == REDUCE_SCATTER ? shard->stored_gradient
                                                      : shard->gradient;
        if (axis == AXIS_REPLICA ||
            (get_shard_group(fsdp, i)->axis == axis && is_resident(fsdp, i)))
            transfers[count++] = (Transfer){.operation = operation, .tensor = tensor};
    }
    transfer_wait(transfer_start(&fsdp->groups[axis], transfers, count));
    free(transfers);
}

void fsdp_cast_weights(Fsdp *fsdp) {
    for (int i = 0; i < fsdp->table->fused_count; i++)
        if (fsdp->shards[i].weight.type != FP32)
            copy_tensor(fsdp->device, fsdp->shards[i].weight, fsdp->shards[i].master);
}

void fsdp_sync_weights(Fsdp *fsdp) {
    for (int axis = 0; axis < COUNT_OF(SHARD_AXES); axis++)
        run_step_collective(fsdp, SHARD_AXES[axis], ALL_GATHER);
    for (int i = 0; i < 2; i++) {
        wait_for_buffer(&fsdp->weight_buffers[i]);
        fsdp->weight_buffers[i].unit = nullptr;
    }
}

void fsdp_zero_gradients(Fsdp *fsdp) {
    for (int i = 0; i < fsdp->table->fused_count; i++)
        fill_tensor(fsdp->device, fsdp->shards[i].stored_gradient, 0);
}

/* Shard.gradient += the reduce-scattered gradients in `buffer`, which is then unoccupied. */
static void flush_gradient_buffer(const Fsdp *fsdp, UnitBuffer *buffer) {
    if (!buffer->unit)
        return;
    wait_for_buffer(buffer);
    for (int i = 0; i < buffer->unit->weight_count; i++) {
        int weight = buffer->unit->weights[i];
        if (is_buffered(fsdp, buffer, weight))
            add_tensors(fsdp->device, fsdp->shards[weight].gradient, fsdp->shards[weight].gradient,
                        slice_local_shard(fsdp, weight, buffer->padded[i]));
    }
    buffer->unit = nullptr;
}

UnitTensors fsdp_begin_gradients(Fsdp *fsdp, const FsdpUnit *unit) {
    UnitBuffer *buffer = &fsdp->gradient_buffers[fsdp->gradient_buffer_index];
    flush_gradient_buffer(fsdp, buffer);
    assign_unit(fsdp, buffer, unit);
    for (int i = 0; i < unit->weight_count; i++)
        fill_tensor(fsdp->device, buffer->padded[i], 0);
    return make_unit_views(fsdp, buffer);
}

/* The gradient reduce-scatter of one unit. Resident gradients wait for fsdp_reduce_gradients. */
void fsdp_reduce_scatter_gradients(Fsdp *fsdp) {
    start_unit_collective(fsdp, &fsdp->gradient_buffers[fsdp->gradient_buffer_index],
                          REDUCE_SCATTER);
    fsdp->gradient_buffer_index ^= 1;
}

/* Sums the partial gradients of the parameters that are replicated along `axis`, such as the norm
 * weights under tensor parallelism. */
static void reduce_replicated_gradients(const Fsdp *fsdp, Axis axis) {
    const ParameterTable *table = fsdp->table;
    Transfer *transfers = NEW(Transfer, table->parameter_count);
    int count = 0;
    for (int i = 0; i < table->parameter_count; i++) {
        const Parameter *parameter = &table->parameters[i];
        if (parameter->is_local && parameter->trainable && parameter->is_replicated &&
            parameter->replication_axis == axis)
            transfers[count++] = (Transfer){.operation = ALL_REDUCE, .tensor = parameter->gradient};
    }
    transfer_wait(transfer_start(&fsdp->groups[axis], transfers, count));
    free(transfers);
}

void fsdp_reduce_gradients(Fsdp *fsdp) {
    for (int axis = 0; axis < COUNT_OF(SHARD_AXES); axis++)
        run_step_collective(fsdp, SHARD_AXES[axis], REDUCE_SCATTER);
    /* The older buffer first, so that the summation order does not depend on earlier steps. */
    flush_gradient_buffer(fsdp, &fsdp->gradient_buffers[fsdp->gradient_buffer_index]);
    flush_gradient_buffer(fsdp, &fsdp->gradient_buffers[fsdp->gradient_buffer_index ^ 1]);
    run_step_collective(fsdp, AXIS_REPLICA, ALL_REDUCE);
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        reduce_replicated_gradients(fsdp, (Axis)axis);
}
