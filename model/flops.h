/* FLOP and weight counts of a model, without what parallelism and recomputation add. None of the
 * functions builds the parameter table. */
#pragma once

#include "model/config.h"

/* The matrix elements that a token is multiplied by, which excludes the embedding. */
int64_t count_active_weights(const ModelConfig *config);

/* The elements of all matrices. */
double count_matrix_elements(const ModelConfig *config);

/* A lower bound on the tensor count, in which the experts' tensors are counted exactly. */
int64_t estimate_tensor_count(const ModelConfig *config);

/* Forward and backward: 6 FLOP per token and active weight, and 12 * head_dim per head, layer and
 * unmasked query-key pair. */
double count_model_flops(const ModelConfig *config, int64_t token_count, int64_t pair_count);

/* The LM head's cost relative to the last layer's, for sequences that are one document. */
double estimate_lm_head_cost(const ModelConfig *config, int64_t seq_len);
