#include "model/norm.h"

typedef struct {
    int weight;
} NormState;

static void declare_parameters(const Sublayer *sublayer, ParameterBuilder builder) {
    NormState *state = sublayer->state;
    state->weight = declare_norm_weight(builder, sublayer->config->dim);
}

static RmsNormParams make_norm_params(const SublayerCall *call, Tensor x) {
    const NormState *state = call->sublayer->state;
    return (RmsNormParams){.x = x,
                           .weight = get_weight(call->weights, state->weight),
                           .epsilon = (float)call->sublayer->config->norm.epsilon};
}

static void run_forward(const SublayerCall *call, Tensor output, SublayerInput input) {
    rmsnorm_forward(get_call_device(call), output, make_norm_params(call, input.x),
                    input.addends.base, input.addends.delta);
}

static void run_backward(const SublayerCall *call, SublayerGradients gradients,
                         SublayerInput input) {
    const NormState *state = call->sublayer->state;
    RmsNormParams params = make_norm_params(call, input.x);
    params.rounded_dx = gradients.rounded_input;
    rmsnorm_backward(get_call_device(call), gradients.input,
                     get_weight_gradient(call->weights, state->weight), gradients.output, params);
}

const SublayerType NORM_SUBLAYER = {.state_bytes = sizeof(NormState),
                                    .declare_parameters = declare_parameters,
                                    .forward = run_forward,
                                    .backward = run_backward};
