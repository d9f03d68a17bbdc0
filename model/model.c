#include "model/model.h"

#include "base/heap.h"
#include "model/flops.h"
#include "parallel/pipeline.h"

static void assign_stages(Model *model, const ProcessGroup *pipeline) {
    const ModelOptions *options = &model->options;
    Range *ranges =
        split_layers(options->config.layer_count, pipeline->size, options->virtual_stage_count,
                     estimate_lm_head_cost(&options->config, options->batch.seq_len));
    model->stages = NEW(Stage, options->virtual_stage_count);
    for (int i = 0; i < options->virtual_stage_count; i++) {
        int stage_index = i * pipeline->size + pipeline->index;
        model->stages[i] =
            (Stage){.layers = ranges[stage_index], .has_embedding = stage_index == 0};
    }
    model->has_head = pipeline->index == pipeline->size - 1;
    free(ranges);
}

/* At least 1, because the first layer's input buffer is also the stage's. */
static int64_t count_depths(const Model *model) {
    int64_t depth_count = 1;
    for (int i = 0; i < model->options.virtual_stage_count; i++)
        depth_count = max64(depth_count, model->stages[i].layers.count);
    return depth_count;
}

static bool is_local_layer(const Model *model, int64_t layer_index) {
    for (int i = 0; i < model->options.virtual_stage_count; i++)
        if (intersect_ranges(model->stages[i].layers, (Range){layer_index, 1}).count > 0)
            return true;
    return false;
}

/* *unit = an empty unit. Returns the builder that declares into it. */
static ParameterBuilder begin_unit(Model *model, FsdpUnit *unit, bool is_local) {
    *unit = fsdp_unit_create(0, is_local);
    return (ParameterBuilder){.table = &model->weights.table,
                              .unit = unit,
                              .tensor_names = model->options.tensor_names,
                              .tensor_group = model->tensor_group,
                              .type = model->options.type,
                              .is_local = is_local};
}

/* Every rank creates all modules, so that all parameter tables list the same parameters. */
static void create_modules(Model *model) {
    const ModelConfig *config = &model->options.config;
    Workspace *workspace = &model->workspace;
    model->weights.unit_count = config->layer_count + 2;
    model->weights.units = NEW(FsdpUnit, model->weights.unit_count);

    FsdpUnit *embedding_unit = get_embedding_unit(model);
    ParameterBuilder builder = begin_unit(model, embedding_unit, model->stages[0].has_embedding);
    builder.is_local |= config->tie_embeddings && model->has_head;
    model->embedding = embedding_create(workspace, builder);

    model->layer_configs = NEW(LayerConfig, config->layer_count);
    model->layers = NEW(Layer *, config->layer_count);
    for (int64_t i = 0; i < config->layer_count; i++) {
        model->layer_configs[i] = resolve_layer_config(config, i);
        builder = begin_unit(model, get_layer_unit(model, i), is_local_layer(model, i));
        model->layers[i] = layer_create(&model->layer_configs[i], workspace, i, builder);
    }

    builder = begin_unit(model, get_lm_head_unit(model), model->has_head);
    lm_head_init(&model->lm_head, workspace, builder,
                 config->tie_embeddings ? embedding_unit->weights[model->embedding.weight]
                                        : NO_WEIGHT);
}

static void declare_activations(Model *model) {
    ActivationTable *table = &model->workspace.activations;
    for (int i = 0; i < model->options.virtual_stage_count; i++) {
        Range layers = model->stages[i].layers;
        for (int64_t depth = 0; depth < layers.count; depth++) {
            Layer *layer = model->layers[layers.first + depth];
            table->current_depth = depth;
            declare_layer_activations(layer);
            if (!model->first_local_layer)
                model->first_local_layer = layer;
        }
    }
    if (!model->first_local_layer) {
        declare_placeholder_activations(model->layers[0]);
        model->first_local_layer = model->layers[0];
    }
    for (int i = 0; i < COUNT_OF(model->offload.buffers); i++)
        model->offload.buffers[i].activations = layer_activations_create(table);
}

Model *model_create(Device *device, const ProcessGroup groups[AXIS_COUNT], ModelOptions options) {
    Model *model = NEW(Model, 1);
    *model = (Model){.device = device, .tensor_group = &groups[AXIS_TENSOR], .options = options};
    assign_stages(model, &groups[AXIS_PIPELINE]);
    model->workspace = workspace_create(device, groups, &model->options, count_depths(model));
    create_modules(model);
    declare_activations(model);
    model->fsdp =
        fsdp_create(device, groups, &model->weights.table, options.sharding, options.training);
    return model;
}

void model_free(Model *model) {
    if (model->offload.device)
        offload_close(&model->offload);
    for (int i = 0; i < COUNT_OF(model->offload.buffers); i++)
        layer_activations_free(&model->offload.buffers[i].activations);
    lm_head_free(&model->lm_head);
    for (int64_t i = 0; i < model->options.config.layer_count; i++)
        layer_free(model->layers[i]);
    workspace_free(&model->workspace);
    fsdp_free(&model->fsdp);
    for (int64_t i = 0; i < model->weights.unit_count; i++)
        fsdp_unit_free(&model->weights.units[i]);
    parameter_table_free(&model->weights.table);
    free(model->weights.units);
    free(model->layers);
    free(model->layer_configs);
    free(model->stages);
    free(model);
}

void model_allocate_buffers(Model *model, Arena *arena) {
    const ActivationTable *table = &model->workspace.activations;
    fsdp_allocate_buffers(&model->fsdp, arena, model->weights.units, model->weights.unit_count);
    workspace_allocate_buffers(&model->workspace, arena);
    for (int i = 0; model->options.offload && i < COUNT_OF(model->offload.buffers); i++)
        allocate_layer_activations(&model->offload.buffers[i].activations, table, arena,
                                   table->depth_count);
    if (model->has_head)
        lm_head_allocate_buffers(&model->lm_head, arena);
}

void model_prepare(Model *model) {
    upload_rope_frequencies(&model->workspace);
    if (model->options.offload)
        offload_open(&model->offload, model->device);
}
