/* The hyperparameters that define a model. layer_config.h resolves them for each layer. */
#pragma once

#include "model/rope.h"

typedef enum { SCORE_SOFTMAX, SCORE_SIGMOID } RouterScore;

typedef struct {
    int64_t expert_count; /* 0 in a dense model */
    int64_t top_k, ffn_dim;
    int64_t shared_expert_count; /* applied to every token, as one FFN this many times as wide */
    int64_t dense_layer_count;   /* leading layers without experts */
    RouterScore score;
    bool renormalize;
    double aux_weight, bias_rate;
} MoeConfig;

typedef struct {
    int64_t layer_count, dim, head_count, kv_head_count, head_dim, ffn_dim, vocab_size;
    int64_t window; /* maximum keys per query, including its own; 0: unlimited */
    double norm_eps;
    bool tie_embeddings, qkv_bias, qk_norm;
    RopeConfig rope;
    MoeConfig moe;
} ModelConfig;

static inline int64_t count_moe_layers(const ModelConfig *config) {
    return config->moe.expert_count > 0 ? config->layer_count - config->moe.dense_layer_count : 0;
}
