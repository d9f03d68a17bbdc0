#include "model/stage.h"

#include "base/heap.h"

MicroBatchState micro_batch_state_create(const Model *model) {
    const ActivationTable *table = &model->workspace.activations;
    MicroBatchState state = {.activations = NEW(LayerActivations, table->depth_count)};
    for (int64_t depth = 0; depth < table->depth_count; depth++)
        state.activations[depth] = layer_activations_create(table);
    return state;
}

void micro_batch_state_allocate_buffers(MicroBatchState *state, const Model *model, Arena *arena) {
    const ModelOptions *options = &model->options;
    const ActivationTable *table = &model->workspace.activations;
    state->batch = batch_allocate_buffers(arena, options->batch);
    for (int64_t depth = 0; !options->offload && depth < table->depth_count; depth++)
        allocate_layer_activations(&state->activations[depth], table, arena, depth);
    int64_t row_count = options->batch.tokens / model->tensor_group->size,
            dim = options->config.dim;
    state->output = arena_allocate_tensor(arena, MEMORY_ACTIVATIONS, options->type, row_count, dim);
    if (options->training && !options->offload)
        state->input = get_layer_input(model->first_local_layer, &state->activations[0]);
    else if (model->workspace.groups[AXIS_PIPELINE].size > 1)
        state->input =
            arena_allocate_tensor(arena, MEMORY_ACTIVATIONS, options->type, row_count, dim);
}

void micro_batch_state_free(MicroBatchState *state, const Model *model) {
    device_release_pinned(model->device, state->host_activations);
    for (int64_t depth = 0; depth < model->workspace.activations.depth_count; depth++)
        layer_activations_free(&state->activations[depth]);
    free(state->activations);
}

int64_t get_host_activation_bytes(const Model *model) {
    return model->workspace.activations.depth_count * get_offload_layer_bytes(&model->offload);
}

void allocate_host_activations(MicroBatchState *state, const Model *model) {
    if (model->options.offload)
        state->host_activations =
            device_allocate_pinned(model->device, get_host_activation_bytes(model));
}

static char *get_host_activations(const Model *model, const MicroBatchState *state, int64_t depth) {
    return state->host_activations + depth * get_offload_layer_bytes(&model->offload);
}

/* Returns `fallback` if the stage has no layer at `depth`. */
static const FsdpUnit *get_unit_at_depth(const Model *model, Stage stage, int64_t depth,
                                         const FsdpUnit *fallback) {
    return depth >= 0 && depth < stage.layers.count
               ? get_layer_unit(model, stage.layers.first + depth)
               : fallback;
}

const FsdpUnit *get_first_forward_unit(const Model *model, Stage stage) {
    return stage.has_embedding ? get_embedding_unit(model)
                               : get_unit_at_depth(model, stage, 0, nullptr);
}

const FsdpUnit *get_first_backward_unit(const Model *model, Stage stage) {
    return get_unit_at_depth(model, stage, stage.layers.count - 1, nullptr);
}

/* Unshards the layer's weights, and starts prefetching those of `next_unit`. */
static LayerCall begin_layer_call(Model *model, Stage stage, const MicroBatchState *state,
                                  int64_t depth, const FsdpUnit *next_unit) {
    int64_t layer_index = stage.layers.first + depth;
    LayerCall call = {.layer = model->layers[layer_index], .batch = &state->batch};
    call.saved = state->host_activations ? offload_acquire(&model->offload, depth)
                                         : &state->activations[depth];
    call.weights.values =
        fsdp_unshard_unit(&model->fsdp, get_layer_unit(model, layer_index), next_unit);
    return call;
}

/* Fetches the activations at `depth`, and prefetches those of the previous layer. */
static void fetch_offloaded(Model *model, const MicroBatchState *state, int64_t depth) {
    offload_fetch(&model->offload, depth, get_host_activations(model, state, depth));
    if (depth > 0)
        offload_fetch(&model->offload, depth - 1, get_host_activations(model, state, depth - 1));
}

void stage_forward(Model *model, Stage stage, MicroBatchState *state, bool has_backward,
                   const FsdpUnit *next_unit) {
    Device *device = model->device;
    update_rope_tables(&model->workspace, state->batch.arrays.positions);
    Residual residual = {};
    if (stage.has_embedding) {
        UnitWeights weights = {
            .values = fsdp_unshard_unit(&model->fsdp, get_embedding_unit(model),
                                        get_unit_at_depth(model, stage, 0, next_unit))};
        residual = embed_forward(&model->embedding, &state->batch, weights);
    }
    for (int64_t depth = 0; depth < stage.layers.count; depth++) {
        span_begin(device,
                   (SpanInfo){"layer forward", .details = {{"layer", stage.layers.first + depth}}});
        LayerCall call = begin_layer_call(model, stage, state, depth,
                                          get_unit_at_depth(model, stage, depth + 1, next_unit));
        Tensor input = get_layer_input(call.layer, call.saved);
        if (depth == 0 && !stage.has_embedding && input.data != state->input.data)
            copy_tensor(device, input, state->input);
        residual = layer_forward(&call, residual);
        if (has_backward && state->host_activations)
            offload_store(&model->offload, depth, get_host_activations(model, state, depth));
        span_end(device);
    }
    if (stage.layers.count > 0)
        add_tensors(device, state->output, residual.base, residual.delta);
    else
        copy_tensor(device, state->output, stage.has_embedding ? residual.delta : state->input);
}

void stage_compute_loss(Model *model, MicroBatchState *state, Tensor dx, float scale,
                        const FsdpUnit *next_unit) {
    const FsdpUnit *unit = get_lm_head_unit(model);
    UnitWeights weights = {.values = fsdp_unshard_unit(&model->fsdp, unit, next_unit)};
    if (dx.data)
        weights.gradients = fsdp_begin_gradients(&model->fsdp, unit);
    lm_head_compute_loss(&model->lm_head, &state->batch, weights, state->output, dx, scale);
    if (dx.data)
        fsdp_reduce_scatter_gradients(&model->fsdp);
}

void stage_backward(Model *model, Stage stage, MicroBatchState *state, Tensor dx,
                    const FsdpUnit *next_unit) {
    Fsdp *fsdp = &model->fsdp;
    update_rope_tables(&model->workspace, state->batch.arrays.positions);
    if (stage.layers.count > 0)
        begin_layers_backward(&model->workspace, dx);
    for (int64_t depth = stage.layers.count - 1; depth >= 0; depth--) {
        int64_t layer_index = stage.layers.first + depth;
        span_begin(model->device,
                   (SpanInfo){"layer backward", .details = {{"layer", layer_index}}});
        if (state->host_activations)
            fetch_offloaded(model, state, depth);
        LayerCall call = begin_layer_call(model, stage, state, depth,
                                          get_unit_at_depth(model, stage, depth - 1, next_unit));
        call.weights.gradients = fsdp_begin_gradients(fsdp, get_layer_unit(model, layer_index));
        layer_backward(&call, dx);
        fsdp_reduce_scatter_gradients(fsdp);
        span_end(model->device);
    }
    if (stage.has_embedding) {
        UnitWeights weights = {.gradients = fsdp_begin_gradients(fsdp, get_embedding_unit(model))};
        embed_backward(&model->embedding, &state->batch, weights, dx);
        fsdp_reduce_scatter_gradients(fsdp);
    }
}
