#include "model/router.h"

#include "kernels/heads.h"

void declare_router_parameters(Router *router, const Sublayer *sublayer, ParameterBuilder builder) {
    const MoeConfig *config = &sublayer->config->moe;
    builder = enter_scope(builder, "router");
    Parameter weight = make_replicated(enter_scope(builder, "weight"), config->expert_count,
                                       sublayer->config->dim);
    router->weight = declare_weight(builder, FP32, &weight, 1);
    router->selection_bias = NO_WEIGHT;
    if (config->bias_rate == 0)
        return;
    /* Its gradient stays zero, so only update_router_biases changes it. */
    Parameter bias =
        make_replicated(enter_scope(builder, "selection_bias"), config->expert_count, 1);
    bias.dimensions = 1;
    bias.is_bias = true;
    LoadBalancer *balancer = &sublayer->workspace->balancer;
    balancer->bias_indices[get_moe_layer_index(balancer, sublayer->layer_index)] =
        builder.table->parameter_count;
    router->selection_bias = declare_weight(builder, FP32, &bias, 1);
}

void declare_router_activations(Router *router, const Sublayer *sublayer, ActivationTable *table) {
    const MoeConfig *config = &sublayer->config->moe;
    const ModelOptions *options = sublayer->workspace->options;
    MemoryKind kind = select_memory_kind(saves_all_activations(options));
    int64_t token_count = options->batch.tokens;
    Tensor indices = make_shape(INT32, token_count, config->top_k);
    router->scores = declare_activation(table, "router_scores", kind,
                                        make_shape(FP32, token_count, config->expert_count));
    router->expert_indices = declare_activation(table, "expert_indices", kind, indices);
    router->expert_weights = declare_activation(table, "expert_weights", kind,
                                                make_shape(FP32, token_count, config->top_k));
    router->permuted_indices = declare_activation(table, "permuted_indices", kind, indices);
    router->counts =
        declare_activation(table, "assignment_counts", kind,
                           make_shape(FP32, options->batch.sequence_count, config->expert_count));
    if (options->training)
        router->losses = declare_activation(table, "auxiliary_losses", MEMORY_SCRATCH,
                                            make_shape(FP32, token_count, 1));
}

Routing get_routing(const Router *router, const SublayerCall *call) {
    const MoeConfig *config = &call->sublayer->config->moe;
    return (Routing){.sequence_indices = call->batch->arrays.rows,
                     .scores = get_activation(call, router->scores),
                     .expert_indices = get_activation(call, router->expert_indices),
                     .weights = get_activation(call, router->expert_weights),
                     .permuted_indices = get_activation(call, router->permuted_indices),
                     .sigmoid = config->score == SCORE_SIGMOID,
                     .renormalize = config->renormalize};
}

/* The router's GEMMs are in fp32, so a bf16 input is first converted into `scratch`. */
static Linear bind_projection(const Router *router, const SublayerCall *call, Tensor x,
                              Tensor scratch) {
    Device *device = get_call_device(call);
    if (x.type != FP32)
        copy_tensor(device, scratch, x);
    return bind_linear(device, call->weights, router->weight, x.type == FP32 ? x : scratch);
}

void router_forward(const Router *router, const SublayerCall *call, Tensor x, Tensor scratch) {
    Routing routing = get_routing(router, call);
    Linear projection = bind_projection(router, call, x, scratch);
    linear_forward(&projection, routing.scores);
    select_top_k_experts(get_call_device(call), routing,
                         get_weight(call->weights, router->selection_bias));
}

void router_backward(const Router *router, const SublayerCall *call, Tensor dx, Tensor dlog_weights,
                     Tensor x, Tensor scratch) {
    const Sublayer *sublayer = call->sublayer;
    const Workspace *workspace = sublayer->workspace;
    const LoadBalancer *balancer = &workspace->balancer;
    Device *device = workspace->device;
    Routing routing = get_routing(router, call);
    Tensor counts = get_activation(call, router->counts);
    Tensor losses = get_activation(call, router->losses);

    int64_t moe_layer_index = get_moe_layer_index(balancer, sublayer->layer_index);
    sum_rows(device, get_layer_loads(balancer, moe_layer_index), counts);
    /* The loss uses the counts of entire sequences, so that it does not depend on the mesh. */
    transfer_run_blocking(&workspace->groups[AXIS_ULYSSES], ALL_REDUCE, counts);
    transfer_run_blocking(&workspace->groups[AXIS_CONTEXT], ALL_REDUCE, counts);
    /* Every tensor-parallel rank routes the same tokens, and their gradients are summed. */
    double scale =
        sublayer->config->moe.aux_weight * balancer->mean_scale / workspace->tensor_group->size;
    routing_backward(device, routing, dlog_weights,
                     (BalanceLossParams){losses, counts, (float)scale});
    reduce_sum(device, balancer->loss_sum, losses);

    Linear projection = bind_projection(router, call, x, scratch);
    linear_backward_weight(&projection, routing.scores);
    linear_backward_input(&projection, scratch, routing.scores);
    add_tensors(device, dx, dx, scratch);
}
