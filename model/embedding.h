/* The token embedding, which tensor parallelism splits by token id. The passes are collective over
 * the tensor axis. */
#pragma once

#include "model/sublayer.h"

typedef struct {
    const Workspace *workspace;
    int weight;
} Embedding;

/* Declares a matrix (vocabulary size, dim) named `role`. Returns its index in builder.unit. */
int declare_vocabulary_weight(ParameterBuilder builder, const char *role,
                              const ModelConfig *config);

/* Returns the token ids whose rows of such a matrix this rank stores. */
Range get_local_token_ids(const Workspace *workspace);

/* Declares its weight into builder.unit. */
Embedding embedding_create(const Workspace *workspace, ParameterBuilder builder);

/* Returns the initial residual stream. */
Residual embed_forward(const Embedding *embedding, const DeviceBatch *batch, UnitWeights weights);

/* The weight's gradient +=, from dx (local_n, dim) fp32. Reads only weights.gradients. */
void embed_backward(const Embedding *embedding, const DeviceBatch *batch, UnitWeights weights,
                    Tensor dx);
