/* The SwiGLU FFN sublayer: a dense layer's FFN, or an MoE layer's shared experts. It processes a
 * chunk of tokens at a time, so its hidden values never exist for a full sequence. Local, apart
 * from evaluating its input. */
#pragma once

#include "model/sublayer.h"

typedef struct {
    int gate_up_weight, down_weight;
    Activation gate_up; /* (n, 2 hidden_dim) A if it is saved, else one chunk's rows */
    Activation hidden;  /* (chunk_token_count, hidden_dim) A */
} FfnState;

extern const SublayerType FFN_SUBLAYER;

/* gate_up =, down =: the three matrices of one SwiGLU FFN in the builder's scope. */
void make_swiglu_parameters(Parameter gate_up[2], Parameter *down, ParameterBuilder builder,
                            int64_t dim, int64_t hidden_dim);
