#include "model/attention.h"

#include "kernels/heads.h"
#include "parallel/tensor_parallel.h"

typedef enum { QUERY_HEADS, KEY_HEADS, NORMED_HEAD_KIND_COUNT } NormedHeadKind;

typedef struct {
    int qkv_weight, qkv_bias, norm_weights[NORMED_HEAD_KIND_COUNT], output_weight;
    int context_index, rope_index;
    Activation qk_before_norm, qkv, lse, out, out_gradient;
} AttentionState;

static void declare_parameters(const Sublayer *sublayer, ParameterBuilder builder) {
    const AttentionConfig *config = &sublayer->config->attention;
    AttentionState *state = sublayer->state;
    int64_t dim = sublayer->config->dim;
    SplitDimension heads = {config->head_count, config->head_dim};
    SplitDimension kv_heads = {config->kv_head_count, config->head_dim};

    Parameter qkv[] = {make_column_parallel(builder, "query", heads, dim),
                       make_column_parallel(builder, "key", kv_heads, dim),
                       make_column_parallel(builder, "value", kv_heads, dim)};
    state->qkv_weight = declare_weight(builder, builder.type, qkv, COUNT_OF(qkv));
    if (config->has_qkv_bias) {
        Parameter biases[] = {make_column_parallel_bias(builder, "query", heads),
                              make_column_parallel_bias(builder, "key", kv_heads),
                              make_column_parallel_bias(builder, "value", kv_heads)};
        state->qkv_bias = declare_weight(builder, FP32, biases, COUNT_OF(biases));
    }
    if (config->has_qk_norm) {
        state->norm_weights[QUERY_HEADS] =
            declare_norm_weight(enter_scope(builder, "query_norm"), config->head_dim);
        state->norm_weights[KEY_HEADS] =
            declare_norm_weight(enter_scope(builder, "key_norm"), config->head_dim);
    }
    Parameter output = make_row_parallel(builder, "output", dim, heads);
    state->output_weight = declare_weight(builder, builder.type, &output, 1);
}

static bool saves_attention_output(const ModelOptions *options) {
    return options->training && options->recompute != RECOMPUTE_FULL;
}

static void declare_activations(const Sublayer *sublayer, ActivationTable *table) {
    const AttentionConfig *config = &sublayer->config->attention;
    AttentionState *state = sublayer->state;
    Workspace *workspace = sublayer->workspace;
    const ModelOptions *options = workspace->options;
    int64_t head_count = get_local_columns(workspace->tensor_group, config->head_count).count;
    int64_t kv_head_count = get_local_columns(workspace->tensor_group, config->kv_head_count).count;
    state->rope_index = declare_rope_table(workspace, config->rope, config->head_dim);
    state->context_index = declare_context(workspace, head_count, kv_head_count, config->head_dim);

    bool saves_all = saves_all_activations(options), saves_output = saves_attention_output(options);
    /* Under Ulysses, recomputing qkv would repeat its all-to-all. */
    bool saves_qkv = saves_all || (saves_output && workspace->groups[AXIS_ULYSSES].size > 1);
    SavedAttention shapes = get_saved_attention_shapes(&workspace->contexts[state->context_index]);
    if (config->has_qk_norm)
        state->qk_before_norm =
            declare_activation(table, "qk_before_norm", select_memory_kind(saves_all),
                               make_shape(options->type, options->batch.tokens,
                                          (head_count + kv_head_count) * config->head_dim));
    state->qkv = declare_activation(table, "qkv", select_memory_kind(saves_qkv), shapes.qkv);
    state->lse = declare_activation(table, "lse", select_memory_kind(saves_output), shapes.lse);
    state->out =
        declare_activation(table, "attention_out", select_memory_kind(saves_output), shapes.out);
    state->out_gradient =
        declare_activation(table, GATHERED_INPUT_NAME, MEMORY_SCRATCH, shapes.out);
}

static SublayerFlops count_flops(const SublayerConfig *sublayer, int64_t seq_len) {
    const AttentionConfig *config = &sublayer->attention;
    int64_t row_count = 2 * (config->head_count + config->kv_head_count) * config->head_dim;
    return (SublayerFlops){.active_weight_count = row_count * sublayer->dim,
                           .attention_dim = config->head_count * config->head_dim,
                           .pair_count = (double)count_document_pairs(seq_len, config->window)};
}

/* What both passes look up from a call. */
typedef struct {
    const SublayerCall *call;
    Device *device;
    const AttentionConfig *config;
    const AttentionState *state;
    const ContextParallel *context;
    SavedAttention saved;
    Tensor cos_sin;
} AttentionPass;

static AttentionPass make_pass(const SublayerCall *call) {
    const AttentionState *state = call->sublayer->state;
    const Workspace *workspace = call->sublayer->workspace;
    return (AttentionPass){.call = call,
                           .device = workspace->device,
                           .config = &call->sublayer->config->attention,
                           .state = state,
                           .context = &workspace->contexts[state->context_index],
                           .saved = {.qkv = get_activation(call, state->qkv),
                                     .lse = get_activation(call, state->lse),
                                     .out = get_activation(call, state->out)},
                           .cos_sin = workspace->rope_tables[state->rope_index].cos_sin};
}

static Tensor slice_queries_and_keys(const AttentionPass *pass, Tensor qkv) {
    const ContextParallelShape *local = &pass->context->shape;
    return slice_columns(qkv, 0, (local->heads + local->kv_heads) * local->head_dim);
}

static Tensor slice_heads(const AttentionPass *pass, Tensor qkv, NormedHeadKind kind) {
    const ContextParallelShape *local = &pass->context->shape;
    int64_t query_dim = local->heads * local->head_dim;
    return kind == QUERY_HEADS ? slice_columns(qkv, 0, query_dim)
                               : slice_columns(qkv, query_dim, local->kv_heads * local->head_dim);
}

static RmsNormParams make_head_norm_params(const AttentionPass *pass, NormedHeadKind kind) {
    Tensor qk_before_norm = get_activation(pass->call, pass->state->qk_before_norm);
    return (RmsNormParams){.x = slice_heads(pass, qk_before_norm, kind),
                           .weight =
                               get_weight(pass->call->weights, pass->state->norm_weights[kind]),
                           .epsilon = (float)pass->config->qk_norm.epsilon};
}

/* Applies the bias, the QK norm and RoPE to qkv, in place. */
static void qkv_epilogue_forward(const AttentionPass *pass, Tensor qkv) {
    Device *device = pass->device;
    if (pass->config->has_qkv_bias)
        bias_forward(device, qkv, get_weight(pass->call->weights, pass->state->qkv_bias));
    if (pass->config->has_qk_norm) {
        copy_tensor(device, get_activation(pass->call, pass->state->qk_before_norm),
                    slice_queries_and_keys(pass, qkv));
        for (NormedHeadKind kind = QUERY_HEADS; kind < NORMED_HEAD_KIND_COUNT; kind++)
            head_norm_forward(device, slice_heads(pass, qkv, kind),
                              make_head_norm_params(pass, kind));
    }
    rope_forward(device, slice_queries_and_keys(pass, qkv), pass->cos_sin);
}

/* Returns the gradient of the projection's output in type A, from dqkv in fp32. RoPE does the
 * rounding if no later step needs fp32. */
static Tensor qkv_epilogue_backward(const AttentionPass *pass, Tensor dqkv) {
    const AttentionConfig *config = pass->config;
    UnitWeights weights = pass->call->weights;
    Device *device = pass->device;
    bool needs_rounding = pass->context->shape.type != FP32;
    Tensor result = needs_rounding ? context_parallel_get_input(pass->context, pass->saved) : dqkv;
    bool rope_rounds = !config->has_qk_norm && !config->has_qkv_bias;
    Tensor rope_gradient = slice_queries_and_keys(pass, rope_rounds ? result : dqkv);

    rope_backward(device, rope_gradient, slice_queries_and_keys(pass, dqkv), pass->cos_sin);
    if (config->has_qk_norm)
        for (NormedHeadKind kind = QUERY_HEADS; kind < NORMED_HEAD_KIND_COUNT; kind++)
            head_norm_backward(device, slice_heads(pass, dqkv, kind),
                               get_weight_gradient(weights, pass->state->norm_weights[kind]),
                               make_head_norm_params(pass, kind));
    if (config->has_qkv_bias)
        sum_rows(device, get_weight_gradient(weights, pass->state->qkv_bias), dqkv);
    int64_t first = rope_rounds ? rope_gradient.cols : 0, count = dqkv.cols - first;
    if (needs_rounding)
        copy_tensor(device, slice_columns(result, first, count), slice_columns(dqkv, first, count));
    return result;
}

static void run_forward(const SublayerCall *call, Tensor output, SublayerInput input) {
    AttentionPass pass = make_pass(call);
    Tensor qkv = context_parallel_get_input(pass.context, pass.saved);
    Linear qkv_projection =
        bind_linear(pass.device, call->weights, pass.state->qkv_weight, evaluate_input(input));
    Linear output_projection =
        bind_linear(pass.device, call->weights, pass.state->output_weight, pass.saved.out);

    linear_forward(&qkv_projection, qkv);
    qkv_epilogue_forward(&pass, qkv);
    if (!call->is_recomputation || !saves_attention_output(call->sublayer->workspace->options))
        context_parallel_attention_forward(pass.context, pass.saved, call->batch,
                                           pass.config->window);
    linear_forward(&output_projection, output);
}

static void run_backward(const SublayerCall *call, SublayerGradients gradients,
                         SublayerInput input) {
    AttentionPass pass = make_pass(call);
    Tensor dout = get_activation(call, pass.state->out_gradient);
    Linear output_projection =
        bind_linear(pass.device, call->weights, pass.state->output_weight, pass.saved.out);
    linear_backward_weight(&output_projection, gradients.output);
    linear_backward_input(&output_projection, dout, gradients.output);

    Tensor dqkv = context_parallel_attention_backward(pass.context, pass.saved, call->batch,
                                                      pass.config->window, dout);
    dqkv = qkv_epilogue_backward(&pass, dqkv);

    /* Evaluating the input overwrites dout. */
    Linear qkv_projection =
        bind_linear(pass.device, call->weights, pass.state->qkv_weight, evaluate_input(input));
    linear_backward_weight(&qkv_projection, dqkv);
    linear_backward_input(&qkv_projection, gradients.input, dqkv);
}

const SublayerType ATTENTION_SUBLAYER = {.state_bytes = sizeof(AttentionState),
                                         .declare_parameters = declare_parameters,
                                         .declare_activations = declare_activations,
                                         .count_flops = count_flops,
                                         .forward = run_forward,
                                         .backward = run_backward};
