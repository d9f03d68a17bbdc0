/* The description of one transformer layer, resolved from the model's config. Parameters,
 * activations, FLOP counts and both passes are all derived from it. */
#pragma once

#include "model/config.h"
#include "parallel/context/batch.h"

typedef enum { SUBLAYER_NORM, SUBLAYER_ATTENTION, SUBLAYER_FFN, SUBLAYER_MOE } SublayerKind;

typedef struct {
    double epsilon;
} NormConfig;

typedef struct {
    int64_t head_count, kv_head_count, head_dim;
    int64_t window;         /* maximum keys per query, including its own; 0: unlimited */
    const RopeConfig *rope; /* points into the model's config */
    bool has_qkv_bias, has_qk_norm;
    NormConfig qk_norm;
} AttentionConfig;

typedef struct {
    int64_t hidden_dim;
} FfnConfig;

typedef struct {
    SublayerKind kind;
    const char *role; /* unique in the layer; its key in the tensor name table */
    int64_t dim;      /* of its input and output */
    union {
        NormConfig norm;
        AttentionConfig attention;
        FfnConfig ffn;
        MoeConfig moe;
    };
} SublayerConfig;

constexpr int MAX_SUBLAYER_COUNT = 8;

/* Sublayers in execution order, which also sets the norms' placement. Each sublayer other than a
 * norm forms a residual block with the norm before it. */
typedef struct {
    SublayerConfig sublayers[MAX_SUBLAYER_COUNT];
    int sublayer_count;
} LayerConfig;

/* `config` must outlive the result. */
LayerConfig resolve_layer_config(const ModelConfig *config, int64_t layer_index);

/* Sets the windows of `batch` to the distinct windows of the model's layers. */
void set_batch_windows(BatchShape *batch, const ModelConfig *config);

/* The norm before the LM head. */
SublayerConfig resolve_final_norm_config(const ModelConfig *config);
