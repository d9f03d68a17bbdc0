/* An MoE sublayer's router: selects each token's experts and their weights. Every `sublayer` and
 * `call` here is the MoE sublayer's. */
#pragma once

#include "kernels/experts.h"
#include "model/sublayer.h"

typedef struct {
    int weight, selection_bias;
    Activation scores, expert_indices, expert_weights, permuted_indices; /* as in Routing */
    Activation counts; /* (sequence count, expert count) fp32: assignments */
    Activation losses; /* (n, 1) fp32: each token's auxiliary loss */
} Router;

void declare_router_parameters(Router *router, const Sublayer *sublayer, ParameterBuilder builder);
void declare_router_activations(Router *router, const Sublayer *sublayer, ActivationTable *table);

Routing get_routing(const Router *router, const SublayerCall *call);

/* The routing's scores and expert indices =, from x (n, dim) A. Overwrites scratch (n, dim) fp32.
 * Local. */
void router_forward(const Router *router, const SublayerCall *call, Tensor x, Tensor scratch);

/* dx (n, dim) fp32 += the gradient of x, from the auxiliary loss and from dlog_weights as
 * routing_backward takes it. Also adds to the step's loads and auxiliary loss, so that a token
 * counts once even if its forward pass is recomputed. Collective over the Ulysses and context axes.
 */
void router_backward(const Router *router, const SublayerCall *call, Tensor dx, Tensor dlog_weights,
                     Tensor x, Tensor scratch);
