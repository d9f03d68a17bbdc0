/* One rank's part of the model: its pipeline stages, their modules and their weights. All functions
 * are local. */
#pragma once

#include "model/embedding.h"
#include "model/layer.h"
#include "model/lm_head.h"
#include "model/offload.h"

typedef struct {
    Range layers;
    bool has_embedding;
} Stage;

typedef struct {
    ParameterTable table;
    FsdpUnit *units; /* the embedding's, each layer's, then the LM head's */
    int64_t unit_count;
} ModelWeights;

typedef struct {
    Device *device;
    const ProcessGroup *tensor_group;
    ModelOptions options;
    Stage *stages; /* by virtual stage */
    bool has_head;
    ModelWeights weights;
    Fsdp fsdp;
    Workspace workspace;
    Offload offload;

    Embedding embedding;
    LayerConfig *layer_configs; /* these two cover all layers, including those of other ranks */
    Layer **layers;
    const Layer *first_local_layer; /* a placeholder if the rank has none */
    LmHead lm_head;
} Model;

static inline FsdpUnit *get_embedding_unit(const Model *model) { return &model->weights.units[0]; }

static inline FsdpUnit *get_layer_unit(const Model *model, int64_t layer_index) {
    return &model->weights.units[1 + layer_index];
}

static inline FsdpUnit *get_lm_head_unit(const Model *model) {
    return &model->weights.units[model->weights.unit_count - 1];
}

/* Reads only chunk_tokens from `device`. The groups need not be connected. */
Model *model_create(Device *device, const ProcessGroup groups[AXIS_COUNT], ModelOptions options);
void model_free(Model *model);

/* Assigns memory to every tensor. May be called again with another arena. */
void model_allocate_buffers(Model *model, Arena *arena);

/* After the arena has memory: uploads constants and creates streams. */
void model_prepare(Model *model);
