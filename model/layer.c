#include "model/layer.h"

#include "base/heap.h"
#include "model/attention.h"
#include "model/ffn.h"
#include "model/moe.h"
#include "model/norm.h"
#include "parallel/tensor_parallel.h"

/* x + body(pre_norm(x)). */
typedef struct {
    const Sublayer *pre_norm, *body;
    Activation x; /* (local_n, dim) A */
} ResidualBlock;

struct Layer {
    Workspace *workspace;
    Sublayer *sublayers;
    ResidualBlock *blocks;
    int sublayer_count, block_count;
};

const SublayerType *get_sublayer_type(SublayerKind kind) {
    static const SublayerType *const types[] = {[SUBLAYER_NORM] = &NORM_SUBLAYER,
                                                [SUBLAYER_ATTENTION] = &ATTENTION_SUBLAYER,
                                                [SUBLAYER_FFN] = &FFN_SUBLAYER,
                                                [SUBLAYER_MOE] = &MOE_SUBLAYER};
    return types[kind];
}

static bool is_norm(const Sublayer *sublayer) { return sublayer->config->kind == SUBLAYER_NORM; }

static void group_into_blocks(Layer *layer) {
    for (int i = 0; i < layer->sublayer_count; i += 2) {
        const Sublayer *sublayers = &layer->sublayers[i];
        REQUIRE(i + 1 < layer->sublayer_count && is_norm(&sublayers[0]) && !is_norm(&sublayers[1]));
        layer->blocks[layer->block_count++] =
            (ResidualBlock){.pre_norm = &sublayers[0], .body = &sublayers[1]};
    }
}

Layer *layer_create(const LayerConfig *config, Workspace *workspace, int64_t layer_index,
                    ParameterBuilder builder) {
    int count = config->sublayer_count;
    Layer *layer = NEW(Layer, 1);
    *layer = (Layer){.workspace = workspace,
                     .sublayers = NEW(Sublayer, count),
                     .blocks = NEW(ResidualBlock, count),
                     .sublayer_count = count};
    for (int i = 0; i < count; i++)
        layer->sublayers[i] = sublayer_create(get_sublayer_type(config->sublayers[i].kind),
                                              &config->sublayers[i], workspace, layer_index);
    group_into_blocks(layer);

    /* Norms come first in the parameter table, whose order checkpoints store. */
    builder = enter_indexed_scope(builder, "layers", layer_index);
    for (int i = 0; i < count; i++)
        if (is_norm(&layer->sublayers[i]))
            declare_sublayer_parameters(&layer->sublayers[i], builder);
    for (int i = 0; i < layer->block_count; i++)
        declare_sublayer_parameters(layer->blocks[i].body, builder);
    return layer;
}

void layer_free(Layer *layer) {
    for (int i = 0; i < layer->sublayer_count; i++)
        sublayer_free(&layer->sublayers[i]);
    free(layer->sublayers);
    free(layer->blocks);
    free(layer);
}

/* Declares every block's input, and the buffers of the first `sublayer_count` sublayers. */
static void declare_activations(Layer *layer, int sublayer_count) {
    Workspace *workspace = layer->workspace;
    const ModelOptions *options = workspace->options;
    ActivationTable *table = &workspace->activations;
    Tensor shape = make_shape(options->type, options->batch.tokens / workspace->tensor_group->size,
                              options->config.dim);
    /* Recomputation starts from the layer's input. */
    layer->blocks[0].x =
        declare_activation(table, "layer_input", select_memory_kind(options->training), shape);
    for (ResidualBlock *block = layer->blocks + 1; block < layer->blocks + layer->block_count;
         block++)
        block->x = declare_activation(table, block->pre_norm->config->role,
                                      select_memory_kind(saves_all_activations(options)), shape);
    for (const Sublayer *sublayer = layer->sublayers; sublayer < layer->sublayers + sublayer_count;
         sublayer++)
        if (sublayer->type->declare_activations)
            sublayer->type->declare_activations(sublayer, table);
}

void declare_layer_activations(Layer *layer) { declare_activations(layer, layer->sublayer_count); }

void declare_placeholder_activations(Layer *layer) {
    declare_activations(layer, layer->sublayer_count - 1);
}

Tensor get_layer_input(const Layer *layer, const LayerActivations *saved) {
    return get_activation_buffer(&layer->workspace->activations, saved, layer->blocks[0].x);
}

static SublayerCall make_call(const LayerCall *call, const Sublayer *sublayer) {
    return (SublayerCall){
        .sublayer = sublayer, .batch = call->batch, .weights = call->weights, .saved = call->saved};
}

static Residual residual_block_forward(const LayerCall *call, const ResidualBlock *block,
                                       Residual addends, bool is_recomputation) {
    const Workspace *workspace = call->layer->workspace;
    SublayerCall pre_norm = make_call(call, block->pre_norm), body = make_call(call, block->body);
    body.is_recomputation = is_recomputation;
    Tensor x = get_activation(&pre_norm, block->x);
    block->body->type->forward(&body, workspace->partial_sum,
                               (SublayerInput){x, addends, &pre_norm});
    Tensor delta = reduce_scatter_tokens(workspace->tensor_group, workspace->partial_sum);
    return (Residual){.base = x, .delta = delta};
}

/* Runs the first `block_count` blocks. */
static Residual blocks_forward(const LayerCall *call, int block_count, Residual residual,
                               bool is_recomputation) {
    for (int i = 0; i < block_count; i++)
        residual =
            residual_block_forward(call, &call->layer->blocks[i], residual, is_recomputation);
    return residual;
}

Residual layer_forward(const LayerCall *call, Residual input) {
    return blocks_forward(call, call->layer->block_count, input, false);
}

/* From here on, pre_norm_backward keeps the rounded copy of dx up to date. */
void begin_layers_backward(const Workspace *workspace, Tensor dx) {
    if (workspace->gathered_gradient.data)
        copy_tensor(workspace->device,
                    get_local_tokens(workspace->tensor_group, workspace->gathered_gradient), dx);
}

/* Returns dx on all tokens, (n, dim) A. The result may alias dx. */
static Tensor gather_gradient(const Workspace *workspace, Tensor dx) {
    if (!workspace->gathered_gradient.data)
        return dx;
    all_gather_tokens(workspace->tensor_group, workspace->gathered_gradient);
    return workspace->gathered_gradient;
}

static void residual_block_backward(const LayerCall *call, const ResidualBlock *block, Tensor dx,
                                    Residual addends) {
    const Workspace *workspace = call->layer->workspace;
    SublayerCall pre_norm = make_call(call, block->pre_norm), body = make_call(call, block->body);
    SublayerInput input = {get_activation(&pre_norm, block->x), addends, &pre_norm};
    SublayerGradients gradients = {.output = gather_gradient(workspace, dx),
                                   .input = workspace->partial_sum};
    block->body->type->backward(&body, gradients, input);
    pre_norm_backward(input, dx, gradients.input);
}

void layer_backward(const LayerCall *call, Tensor dx) {
    const Layer *layer = call->layer;
    int last = layer->block_count - 1;
    /* The last block is an FFN, whose backward pass recomputes what it needs from its input. */
    Residual addends = {};
    if (!saves_all_activations(layer->workspace->options))
        addends = blocks_forward(call, last, addends, true);
    for (int i = last; i >= 0; i--)
        residual_block_backward(call, &layer->blocks[i], dx, i == last ? addends : (Residual){});
}
