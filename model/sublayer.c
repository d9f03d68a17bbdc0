#include "model/sublayer.h"

#include "base/heap.h"
#include "parallel/tensor_parallel.h"

Sublayer sublayer_create(const SublayerType *type, const SublayerConfig *config,
                         Workspace *workspace, int64_t layer_index) {
    return (Sublayer){.type = type,
                      .config = config,
                      .workspace = workspace,
                      .layer_index = layer_index,
                      .state = heap_allocate(1, type->state_bytes)};
}

void sublayer_free(Sublayer *sublayer) { free(sublayer->state); }

void declare_sublayer_parameters(const Sublayer *sublayer, ParameterBuilder builder) {
    sublayer->type->declare_parameters(sublayer, enter_scope(builder, sublayer->config->role));
}

Tensor evaluate_input(SublayerInput input) {
    const SublayerCall *norm = input.pre_norm;
    if (!norm)
        return input.x;
    const Workspace *workspace = norm->sublayer->workspace;
    Tensor normed = get_activation(norm, workspace->gathered_input);
    norm->sublayer->type->forward(norm, get_local_tokens(workspace->tensor_group, normed),
                                  (SublayerInput){.x = input.x, .addends = input.addends});
    all_gather_tokens(workspace->tensor_group, normed);
    return normed;
}

void pre_norm_backward(SublayerInput input, Tensor dx, Tensor partial_sum) {
    const SublayerCall *norm = input.pre_norm;
    const Workspace *workspace = norm->sublayer->workspace;
    SublayerGradients gradients = {
        .output = reduce_scatter_tokens(workspace->tensor_group, partial_sum), .input = dx};
    if (workspace->gathered_gradient.data)
        gradients.rounded_input =
            get_local_tokens(workspace->tensor_group, workspace->gathered_gradient);
    norm->sublayer->type->backward(norm, gradients, (SublayerInput){.x = input.x});
}
