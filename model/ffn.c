#include "model/ffn.h"

#include "parallel/tensor_parallel.h"

void make_swiglu_parameters(Parameter gate_up[2], Parameter *down, ParameterBuilder builder,
                            int64_t dim, int64_t hidden_dim) {
    SplitDimension hidden = {hidden_dim, 1};
    gate_up[0] = make_column_parallel(builder, "gate", hidden, dim);
    gate_up[1] = make_column_parallel(builder, "up", hidden, dim);
    *down = make_row_parallel(builder, "down", dim, hidden);
}

static void declare_parameters(const Sublayer *sublayer, ParameterBuilder builder) {
    FfnState *state = sublayer->state;
    Parameter gate_up[2], down;
    make_swiglu_parameters(gate_up, &down, builder, sublayer->config->dim,
                           sublayer->config->ffn.hidden_dim);
    state->gate_up_weight = declare_weight(builder, builder.type, gate_up, COUNT_OF(gate_up));
    state->down_weight = declare_weight(builder, builder.type, &down, 1);
}

static void declare_activations(const Sublayer *sublayer, ActivationTable *table) {
    FfnState *state = sublayer->state;
    const Workspace *workspace = sublayer->workspace;
    const ModelOptions *options = workspace->options;
    int64_t hidden_dim =
        get_local_columns(workspace->tensor_group, sublayer->config->ffn.hidden_dim).count;
    bool is_saved = saves_all_activations(options);
    int64_t row_count = is_saved ? options->batch.tokens : workspace->chunk_token_count;
    state->gate_up = declare_activation(table, "ffn_gate_up", select_memory_kind(is_saved),
                                        make_shape(options->type, row_count, 2 * hidden_dim));
    state->hidden =
        declare_activation(table, "ffn_hidden", MEMORY_WORKSPACE,
                           make_shape(options->type, workspace->chunk_token_count, hidden_dim));
}

static SublayerFlops count_flops(const SublayerConfig *config, int64_t) {
    return (SublayerFlops){.active_weight_count = 3 * config->ffn.hidden_dim * config->dim};
}

typedef struct {
    int64_t token_count;
    Tensor gate_up, hidden;
    Linear gate_up_projection, down_projection;
} FfnChunk;

/* The chunk of x that starts at token `first`. */
static FfnChunk make_chunk(const SublayerCall *call, Tensor x, int64_t first) {
    const FfnState *state = call->sublayer->state;
    const Workspace *workspace = call->sublayer->workspace;
    int64_t count = min64(workspace->chunk_token_count, x.rows - first);
    Tensor hidden = slice_rows(get_activation(call, state->hidden), 0, count);
    return (FfnChunk){
        .token_count = count,
        .gate_up = slice_rows(get_activation(call, state->gate_up),
                              saves_all_activations(workspace->options) ? first : 0, count),
        .hidden = hidden,
        .gate_up_projection = bind_linear(workspace->device, call->weights, state->gate_up_weight,
                                          slice_rows(x, first, count)),
        .down_projection =
            bind_linear(workspace->device, call->weights, state->down_weight, hidden)};
}

static void run_forward(const SublayerCall *call, Tensor output, SublayerInput input) {
    const Workspace *workspace = call->sublayer->workspace;
    Tensor x = evaluate_input(input);
    for (int64_t first = 0; first < x.rows; first += workspace->chunk_token_count) {
        FfnChunk chunk = make_chunk(call, x, first);
        linear_forward(&chunk.gate_up_projection, chunk.gate_up);
        swiglu_forward(workspace->device, chunk.hidden, chunk.gate_up);
        linear_forward(&chunk.down_projection, slice_rows(output, first, chunk.token_count));
    }
}

static void run_backward(const SublayerCall *call, SublayerGradients gradients,
                         SublayerInput input) {
    const Workspace *workspace = call->sublayer->workspace;
    Tensor x = evaluate_input(input);
    for (int64_t first = 0; first < x.rows; first += workspace->chunk_token_count) {
        FfnChunk chunk = make_chunk(call, x, first);
        Tensor dy = slice_rows(gradients.output, first, chunk.token_count);
        Tensor dx = slice_rows(gradients.input, first, chunk.token_count);
        if (!saves_all_activations(workspace->options))
            linear_forward(&chunk.gate_up_projection, chunk.gate_up);
        linear_backward_input(&chunk.down_projection, chunk.hidden, dy);
        /* Restores `hidden`, and replaces `gate_up` with its gradient. */
        swiglu_backward(workspace->device, chunk.hidden, chunk.gate_up);
        linear_backward_weight(&chunk.down_projection, dy);
        linear_backward_weight(&chunk.gate_up_projection, chunk.gate_up);
        linear_backward_input(&chunk.gate_up_projection, dx, chunk.gate_up);
    }
}

const SublayerType FFN_SUBLAYER = {.state_bytes = sizeof(FfnState),
                                   .declare_parameters = declare_parameters,
                                   .declare_activations = declare_activations,
                                   .count_flops = count_flops,
                                   .forward = run_forward,
                                   .backward = run_backward};
