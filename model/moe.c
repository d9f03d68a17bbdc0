#include "model/moe.h"

#include "base/heap.h"
#include "model/ffn.h"
#include "model/router.h"
#include "parallel/tensor_parallel.h"

/* A buffer with one row per assignment, at both ends of the all-to-all. Without expert parallelism
 * the two are the same buffer. */
typedef struct {
    Activation permuted;   /* the assignments of this rank's tokens, sorted by expert */
    Activation dispatched; /* the assignments that this rank's experts process in one round */
} DispatchBuffers;

typedef struct {
    Router router;
    int gate_up_weight, down_weight;     /* concatenated over the local experts */
    Activation offsets;                  /* every expert-parallel rank's, from sort_assignments */
    DispatchBuffers x, dy;               /* (rows, dim) A */
    DispatchBuffers results;             /* (rows, dim) fp32: outputs, or the gradient of x */
    DispatchBuffers dlog_weights;        /* (rows, 1) fp32 */
    Activation gate_up, hidden, dhidden; /* dispatched rows, A */

    SublayerConfig shared_config;
    FfnState shared_state;
    Sublayer shared_experts; /* its `type` is null if there are none */
} MoeState;

static SublayerConfig make_shared_experts_config(const SublayerConfig *config) {
    return (SublayerConfig){.kind = SUBLAYER_FFN,
                            .role = "shared_experts",
                            .dim = config->dim,
                            .ffn = {config->moe.shared_expert_count * config->moe.ffn_dim}};
}

static void declare_expert_parameters(const Sublayer *sublayer, ParameterBuilder builder) {
    const SublayerConfig *config = sublayer->config;
    MoeState *state = sublayer->state;
    const ProcessGroup *group = &sublayer->workspace->groups[AXIS_EXPERT];
    int64_t expert_count = config->moe.expert_count;
    Parameter *gate_up = NEW(Parameter, 2 * expert_count), *down = NEW(Parameter, expert_count);
    for (int64_t expert = 0; expert < expert_count; expert++) {
        ParameterBuilder scope = enter_indexed_scope(builder, "experts", expert);
        scope.is_expert = true;
        scope.is_local &= expert / (expert_count / group->size) == group->index;
        make_swiglu_parameters(&gate_up[2 * expert], &down[expert], scope, config->dim,
                               config->moe.ffn_dim);
    }
    state->gate_up_weight =
        declare_weight(builder, builder.type, gate_up, cast_to_int(2 * expert_count));
    state->down_weight = declare_weight(builder, builder.type, down, cast_to_int(expert_count));
    free(gate_up);
    free(down);
}

static void declare_parameters(const Sublayer *sublayer, ParameterBuilder builder) {
    MoeState *state = sublayer->state;
    if (sublayer->config->moe.shared_expert_count > 0) {
        state->shared_config = make_shared_experts_config(sublayer->config);
        state->shared_experts = (Sublayer){.type = &FFN_SUBLAYER,
                                           .config = &state->shared_config,
                                           .workspace = sublayer->workspace,
                                           .layer_index = sublayer->layer_index,
                                           .state = &state->shared_state};
        declare_sublayer_parameters(&state->shared_experts, builder);
    }
    declare_router_parameters(&state->router, sublayer, builder);
    declare_expert_parameters(sublayer, builder);
}

/* Adds the permuted end, as scratch, to a buffer of dispatched rows. */
static DispatchBuffers declare_permuted(const Sublayer *sublayer, ActivationTable *table,
                                        const char *name, Activation dispatched) {
    const Workspace *workspace = sublayer->workspace;
    if (workspace->dispatcher.group->size == 1)
        return (DispatchBuffers){dispatched, dispatched};
    int64_t assignment_count = workspace->options->batch.tokens * sublayer->config->moe.top_k;
    Tensor shape = make_shape(dispatched.shape.type, assignment_count, dispatched.shape.cols);
    return (DispatchBuffers){declare_activation(table, name, MEMORY_SCRATCH, shape), dispatched};
}

static void declare_activations(const Sublayer *sublayer, ActivationTable *table) {
    const MoeConfig *config = &sublayer->config->moe;
    MoeState *state = sublayer->state;
    Workspace *workspace = sublayer->workspace;
    DType type = workspace->options->type;
    MemoryKind kind = select_memory_kind(saves_all_activations(workspace->options));
    int64_t capacity = workspace->dispatcher.capacity, dim = sublayer->config->dim;
    int64_t hidden_dim = get_local_columns(workspace->tensor_group, config->ffn_dim).count;
    Tensor tokens = make_shape(type, capacity, dim),
           hidden = make_shape(type, capacity, hidden_dim);

    workspace->has_local_experts = true;
    if (state->shared_experts.type)
        FFN_SUBLAYER.declare_activations(&state->shared_experts, table);
    declare_router_activations(&state->router, sublayer, table);
    state->offsets = declare_activation(
        table, "expert_offsets", kind,
        make_shape(INT32, workspace->dispatcher.group->size * (config->expert_count + 1), 1));
    state->x = declare_permuted(sublayer, table, "permuted_x",
                                declare_activation(table, "expert_x", kind, tokens));
    state->gate_up = declare_activation(table, "expert_gate_up", kind,
                                        make_shape(type, capacity, 2 * hidden_dim));
    state->hidden = declare_activation(table, "expert_hidden", MEMORY_SCRATCH, hidden);
    state->results = declare_permuted(sublayer, table, "permuted_results",
                                      declare_activation(table, "expert_results", MEMORY_SCRATCH,
                                                         make_shape(FP32, capacity, dim)));
    if (!workspace->options->training)
        return;
    state->dhidden = declare_activation(table, "expert_dhidden", MEMORY_SCRATCH, hidden);
    state->dy = declare_permuted(sublayer, table, "permuted_dy",
                                 declare_activation(table, "expert_dy", MEMORY_SCRATCH, tokens));
    state->dlog_weights =
        declare_permuted(sublayer, table, "permuted_dlog_weights",
                         declare_activation(table, "expert_dlog_weights", MEMORY_SCRATCH,
                                            make_shape(FP32, capacity, 1)));
}

static SublayerFlops count_flops(const SublayerConfig *sublayer, int64_t) {
    const MoeConfig *config = &sublayer->moe;
    int64_t expert_weight_count = 3 * config->ffn_dim * sublayer->dim;
    int64_t router_weight_count = config->expert_count * sublayer->dim;
    return (SublayerFlops){
        .active_weight_count = router_weight_count +
                               (config->shared_expert_count + config->top_k) * expert_weight_count,
        .router_weight_count = router_weight_count,
        .idle_weight_count = (config->expert_count - config->top_k) * expert_weight_count};
}

static DispatchTensors get_dispatch_buffers(const SublayerCall *call, DispatchBuffers buffers) {
    return (DispatchTensors){get_activation(call, buffers.permuted),
                             get_activation(call, buffers.dispatched)};
}

/* The rows that this rank's experts process in one round. */
typedef struct {
    int64_t row_count;
    Tensor gate_up, hidden, results;
    Linear gate_up_projection, down_projection;
} LocalExpertBatch;

static Tensor get_first_rows(const SublayerCall *call, Activation activation, int64_t row_count) {
    return slice_rows(get_activation(call, activation), 0, row_count);
}

static LocalExpertBatch make_expert_batch(const SublayerCall *call, int round_index) {
    const MoeState *state = call->sublayer->state;
    Device *device = get_call_device(call);
    DispatchRound round = dispatcher_get_round(&call->sublayer->workspace->dispatcher, round_index);
    Tensor x = get_first_rows(call, state->x.dispatched, round.row_count);
    Tensor hidden = get_first_rows(call, state->hidden, round.row_count);
    return (LocalExpertBatch){
        .row_count = round.row_count,
        .gate_up = get_first_rows(call, state->gate_up, round.row_count),
        .hidden = hidden,
        .results = get_first_rows(call, state->results.dispatched, round.row_count),
        .gate_up_projection =
            bind_grouped_linear(device, call->weights, state->gate_up_weight, x, round.offsets),
        .down_projection =
            bind_grouped_linear(device, call->weights, state->down_weight, hidden, round.offsets)};
}

/* (n, dim) fp32, unused while no results are in flight. */
static Tensor get_router_scratch(const SublayerCall *call, Tensor x) {
    const MoeState *state = call->sublayer->state;
    return get_first_rows(call, state->results.permuted, x.rows);
}

static void route_tokens(const SublayerCall *call, Tensor x) {
    const MoeState *state = call->sublayer->state;
    const ProcessGroup *group = call->sublayer->workspace->dispatcher.group;
    Tensor offsets = get_activation(call, state->offsets);
    router_forward(&state->router, call, x, get_router_scratch(call, x));
    sort_assignments(get_call_device(call), get_routing(&state->router, call),
                     slice_tensor(offsets, group->size, group->index),
                     get_activation(call, state->router.counts));
    transfer_run_blocking(group, ALL_GATHER, offsets);
}

/* The permuted end of `buffers` = the rows of x, multiplied by the optional `weights`. */
static DispatchTensors permute_rows(const SublayerCall *call, DispatchBuffers buffers, Tensor x,
                                    Tensor weights) {
    const MoeState *state = call->sublayer->state;
    DispatchTensors rows = get_dispatch_buffers(call, buffers);
    permute_tokens(get_call_device(call), rows.permuted, x,
                   get_activation(call, state->router.permuted_indices), weights);
    return rows;
}

static SublayerCall make_shared_experts_call(const SublayerCall *call) {
    const MoeState *state = call->sublayer->state;
    SublayerCall shared_call = *call;
    shared_call.sublayer = &state->shared_experts;
    return shared_call;
}

/* output = the shared experts' output, or zeros. */
static void shared_experts_forward(const SublayerCall *call, Tensor output, Tensor x) {
    SublayerCall shared_call = make_shared_experts_call(call);
    if (shared_call.sublayer->type)
        FFN_SUBLAYER.forward(&shared_call, output, (SublayerInput){.x = x});
    else
        fill_tensor(get_call_device(call), output, 0);
}

static void shared_experts_backward(const SublayerCall *call, SublayerGradients gradients,
                                    Tensor x) {
    SublayerCall shared_call = make_shared_experts_call(call);
    if (shared_call.sublayer->type)
        FFN_SUBLAYER.backward(&shared_call, gradients, (SublayerInput){.x = x});
    else
        fill_tensor(get_call_device(call), gradients.input, 0);
}

static void run_forward(const SublayerCall *call, Tensor output, SublayerInput input) {
    const MoeState *state = call->sublayer->state;
    TokenDispatcher *dispatcher = &call->sublayer->workspace->dispatcher;
    Device *device = get_call_device(call);
    Routing routing = get_routing(&state->router, call);
    Tensor x = evaluate_input(input);

    route_tokens(call, x);
    dispatcher_plan_rounds(dispatcher, get_activation(call, state->offsets));
    DispatchTensors tokens = permute_rows(call, state->x, x, (Tensor){});
    DispatchTensors results = get_dispatch_buffers(call, state->results);
    /* Round 0 runs last, so that its rows are the ones that remain saved. */
    for (int round = dispatcher->round_count - 1; round >= 0; round--) {
        TransferRequest dispatch_request =
            dispatcher_start_transfer(dispatcher, round, DISPATCH, &tokens, 1);
        if (round == 0)
            shared_experts_forward(call, output, x); /* overlaps the transfer */
        transfer_wait(dispatch_request);
        LocalExpertBatch batch = make_expert_batch(call, round);
        linear_forward(&batch.gate_up_projection, batch.gate_up);
        swiglu_forward(device, batch.hidden, batch.gate_up);
        linear_forward(&batch.down_projection, batch.results);
        transfer_wait(dispatcher_start_transfer(dispatcher, round, COMBINE, &results, 1));
    }
    unpermute_tokens(device, output, results.permuted, routing.permuted_indices, routing.weights);
}

/* batch->results = the gradient of x. dy is scaled by its assignment's weight, so its dot product
 * with the expert's output is the gradient of that weight's logarithm. That equals
 * dot(dhidden, hidden), so the output need not be saved. */
static void routed_experts_backward(const SublayerCall *call, const LocalExpertBatch *batch) {
    const MoeState *state = call->sublayer->state;
    Device *device = get_call_device(call);
    Tensor dy = get_first_rows(call, state->dy.dispatched, batch->row_count);
    Tensor dhidden = get_first_rows(call, state->dhidden, batch->row_count);
    Tensor dlog_weights = get_first_rows(call, state->dlog_weights.dispatched, batch->row_count);
    linear_backward_input(&batch->down_projection, dhidden, dy);
    swiglu_forward(device, batch->hidden, batch->gate_up);
    compute_rowwise_dot(device, dlog_weights, dhidden, batch->hidden);
    swiglu_backward(device, dhidden, batch->gate_up);
    linear_backward_weight(&batch->down_projection, dy);
    linear_backward_weight(&batch->gate_up_projection, batch->gate_up);
    linear_backward_input(&batch->gate_up_projection, batch->results, batch->gate_up);
}

static void run_backward(const SublayerCall *call, SublayerGradients gradients,
                         SublayerInput input) {
    const MoeState *state = call->sublayer->state;
    Workspace *workspace = call->sublayer->workspace;
    TokenDispatcher *dispatcher = &workspace->dispatcher;
    Routing routing = get_routing(&state->router, call);
    int saved_round_count = saves_all_activations(workspace->options) ? 1 : 0;
    Tensor x = evaluate_input(input);

    if (saved_round_count == 0)
        route_tokens(call, x);
    dispatcher_plan_rounds(dispatcher, get_activation(call, state->offsets));
    DispatchTensors inputs[2] = {permute_rows(call, state->dy, gradients.output, routing.weights)};
    if (dispatcher->round_count > saved_round_count)
        inputs[1] = permute_rows(call, state->x, x, (Tensor){});
    DispatchTensors dx = get_dispatch_buffers(call, state->results);
    DispatchTensors dlog_weights = get_dispatch_buffers(call, state->dlog_weights);
    DispatchTensors outputs[] = {dx, dlog_weights};

    for (int round = 0; round < dispatcher->round_count; round++) {
        /* A round that was not saved dispatches its tokens again, with their gradients. */
        bool is_recomputed = round >= saved_round_count;
        TransferRequest dispatch_request =
            dispatcher_start_transfer(dispatcher, round, DISPATCH, inputs, is_recomputed ? 2 : 1);
        if (round == 0)
            shared_experts_backward(call, gradients, x);
        transfer_wait(dispatch_request);
        LocalExpertBatch batch = make_expert_batch(call, round);
        if (is_recomputed)
            linear_forward(&batch.gate_up_projection, batch.gate_up);
        routed_experts_backward(call, &batch);
        transfer_wait(
            dispatcher_start_transfer(dispatcher, round, COMBINE, outputs, COUNT_OF(outputs)));
    }
    unpermute_tokens(workspace->device, gradients.input, dx.permuted, routing.permuted_indices,
                     (Tensor){});
    router_backward(&state->router, call, gradients.input, dlog_weights.permuted, x,
                    get_router_scratch(call, x));
}

const SublayerType MOE_SUBLAYER = {.state_bytes = sizeof(MoeState),
                                   .declare_parameters = declare_parameters,
                                   .declare_activations = declare_activations,
                                   .count_flops = count_flops,
                                   .forward = run_forward,
                                   .backward = run_backward};
