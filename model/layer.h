/* A transformer layer: the sublayers of a LayerConfig, connected by the residual stream. The passes
 * are collective over the tensor, Ulysses, context and expert axes; the rest is local. */
#pragma once

#include "model/sublayer.h"

typedef struct Layer Layer;

const SublayerType *get_sublayer_type(SublayerKind kind);

/* Declares its parameters into builder.unit. `config` must outlive the layer. */
Layer *layer_create(const LayerConfig *config, Workspace *workspace, int64_t layer_index,
                    ParameterBuilder builder);
void layer_free(Layer *layer);

/* For a layer that this rank runs. */
void declare_layer_activations(Layer *layer);

/* For a rank without layers, whose stages still pass the residual stream through a layer's input
 * buffer. Declares everything but the last sublayer's buffers. */
void declare_placeholder_activations(Layer *layer);

/* Returns the layer's input (local_n, dim) A. All layers at one depth have the same buffer. */
Tensor get_layer_input(const Layer *layer, const LayerActivations *saved);

/* The tensors of one pass over one micro-batch. */
typedef struct {
    const Layer *layer;
    const DeviceBatch *batch;
    UnitWeights weights;
    const LayerActivations *saved;
} LayerCall;

/* Returns the residual stream after the layer, and fills call->saved. A zeroed `input` means that
 * get_layer_input already holds the stream. */
Residual layer_forward(const LayerCall *call, Residual input);

/* Call before a stage's first layer_backward, with the same dx. Local. */
void begin_layers_backward(const Workspace *workspace, Tensor dx);

/* dx (local_n, dim) fp32 enters as the output's gradient and leaves as the input's; weight
 * gradients +=. Recomputes the activations that were not saved, and overwrites the others. */
void layer_backward(const LayerCall *call, Tensor dx);
