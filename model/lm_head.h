/* The final norm, the projection to logits and the cross-entropy loss. Tensor parallelism splits
 * the logits by token id. The passes are collective over the tensor axis. */
#pragma once

#include "model/sublayer.h"

typedef struct {
    const Workspace *workspace;
    SublayerConfig norm_config;
    Sublayer norm;
    int weight;
    Tensor logits;     /* (chunk_token_count, local token ids) A */
    Tensor statistics; /* (tp * chunk_token_count, 2) fp32: every rank's compute_logit_statistics */
    Tensor losses;     /* (n, 1) fp32 */
} LmHead;

/* Declares its weights into builder.unit. `tied_fused_index` is the embedding's entry in the
 * parameter table, or NO_WEIGHT for a separate weight. `head` must not be moved afterwards. */
void lm_head_init(LmHead *head, Workspace *workspace, ParameterBuilder builder,
                  int tied_fused_index);
void lm_head_free(LmHead *head);
void lm_head_allocate_buffers(LmHead *head, Arena *arena);

/* head->losses =, from the residual stream x (local_n, dim) A. Logits exist for one chunk at a
 * time, so the backward pass runs here too if dx is given: for `scale` times the sum of the losses,
 * dx (local_n, dim) fp32 = and weight gradients +=. */
void lm_head_compute_loss(const LmHead *head, const DeviceBatch *batch, UnitWeights weights,
                          Tensor x, Tensor dx, float scale);

/* Returns the logits (1, local token ids) A of one of the n tokens. */
Tensor lm_head_compute_logits(const LmHead *head, UnitWeights weights, Tensor x,
                              int64_t token_index);
