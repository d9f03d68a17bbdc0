/* The interface that norm, attention, ffn and moe implement, and the tensor-parallel transfers
 * around a sublayer.
 *
 * A rank stores only its local_n tokens of the residual stream, and a norm runs on those. Every
 * other sublayer reads all n tokens and produces a partial sum, which the caller reduce-scatters.
 */
#pragma once

#include "model/layer_config.h"
#include "model/linear.h"
#include "model/workspace.h"

typedef struct SublayerType SublayerType;

typedef struct {
    const SublayerType *type;
    const SublayerConfig *config;
    Workspace *workspace;
    int64_t layer_index;
    void *state; /* type-specific: the results of its declarations */
} Sublayer;

/* A sublayer with the tensors of one pass over one micro-batch. */
typedef struct {
    const Sublayer *sublayer;
    const DeviceBatch *batch;
    UnitWeights weights;
    const LayerActivations *saved;
    bool is_recomputation; /* a forward pass within the backward pass */
} SublayerCall;

/* The residual stream as a deferred sum: the next norm adds the two as it reads them, which saves
 * a pass over memory. */
typedef struct {
    Tensor base;  /* (local_n, dim) A; absent after the embedding */
    Tensor delta; /* (local_n, dim) fp32 */
} Residual;

/* A sublayer's input, which is evaluated only when it is needed so that it is never saved. */
typedef struct {
    Tensor x;                     /* A; (local_n, dim) if a norm reads it, else (n, dim) */
    Residual addends;             /* optional: the norm that reads x first sets it to their sum */
    const SublayerCall *pre_norm; /* optional: the input is this norm of x, all-gathered */
} SublayerInput;

typedef struct {
    Tensor output;        /* read. For a norm (local_n, dim) fp32, else (n, dim) A. */
    Tensor input;         /* fp32. For a norm (local_n, dim) +=, else the partial sum (n, dim) =. */
    Tensor rounded_input; /* optional, for a norm: (local_n, dim) A = the updated `input` */
} SublayerGradients;

/* The quantities that FLOP counts are linear in, before any parallelism. */
typedef struct {
    int64_t active_weight_count; /* matrix elements that a token is multiplied by */
    int64_t router_weight_count; /* the part of those that is in a router */
    int64_t idle_weight_count;   /* matrix elements of the experts that a token does not use */
    int64_t attention_dim;       /* head count * head_dim */
    double pair_count;           /* attended in a sequence that is one document */
} SublayerFlops;

/* The functions for declaring and counting are local. */
struct SublayerType {
    size_t state_bytes;
    /* Runs on every rank, with `builder` in the sublayer's scope. */
    void (*declare_parameters)(const Sublayer *sublayer, ParameterBuilder builder);
    /* Runs on the ranks that execute the sublayer. Null if it has no buffers. */
    void (*declare_activations)(const Sublayer *sublayer, ActivationTable *table);
    /* Null if it has no GEMM. */
    SublayerFlops (*count_flops)(const SublayerConfig *config, int64_t seq_len);
    /* output =: for a norm (local_n, dim) A, else the partial sum (n, dim) fp32. */
    void (*forward)(const SublayerCall *call, Tensor output, SublayerInput input);
    /* Weight gradients +=. May overwrite the sublayer's saved activations. */
    void (*backward)(const SublayerCall *call, SublayerGradients gradients, SublayerInput input);
};

/* `config` must outlive the result. */
Sublayer sublayer_create(const SublayerType *type, const SublayerConfig *config,
                         Workspace *workspace, int64_t layer_index);
void sublayer_free(Sublayer *sublayer);

/* Calls type->declare_parameters in the scope of the sublayer's role. */
void declare_sublayer_parameters(const Sublayer *sublayer, ParameterBuilder builder);

static inline Device *get_call_device(const SublayerCall *call) {
    return call->sublayer->workspace->device;
}

static inline Tensor get_activation(const SublayerCall *call, Activation activation) {
    return get_activation_buffer(&call->sublayer->workspace->activations, call->saved, activation);
}

/* The remaining functions are collective over the tensor axis. */

/* Returns the input on all n tokens. With a pre-norm, it is in workspace->gathered_input. */
Tensor evaluate_input(SublayerInput input);

/* dx (local_n, dim) fp32 += the gradient of input.x through input.pre_norm, from `partial_sum`, the
 * rank's part of the gradient of the evaluated input. Updates workspace->gathered_gradient's local
 * rows to the new dx. */
void pre_norm_backward(SublayerInput input, Tensor dx, Tensor partial_sum);
