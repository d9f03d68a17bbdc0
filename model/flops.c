#include "model/flops.h"

#include "model/layer.h"

/* Sums over sublayers. Those in floating point can exceed int64_t in a config that is rejected. */
typedef struct {
    int64_t active_weight_count, router_weight_count, attention_dim;
    double idle_weight_count;
    double attention_work; /* attention_dim times the mean key count per query */
} FlopTotals;

static FlopTotals sum_layer_flops(const ModelConfig *config, Range layers, int64_t seq_len) {
    FlopTotals totals = {};
    for (int64_t layer_index = layers.first; layer_index < get_range_end(layers); layer_index++) {
        LayerConfig layer = resolve_layer_config(config, layer_index);
        for (int i = 0; i < layer.sublayer_count; i++) {
            const SublayerType *type = get_sublayer_type(layer.sublayers[i].kind);
            if (!type->count_flops)
                continue;
            SublayerFlops flops = type->count_flops(&layer.sublayers[i], seq_len);
            totals.active_weight_count += flops.active_weight_count;
            totals.router_weight_count += flops.router_weight_count;
            totals.idle_weight_count += (double)flops.idle_weight_count;
            totals.attention_dim += flops.attention_dim;
            totals.attention_work +=
                (double)flops.attention_dim * (flops.pair_count / (double)seq_len);
        }
    }
    return totals;
}

/* Includes the LM head. */
static FlopTotals sum_model_flops(const ModelConfig *config) {
    FlopTotals totals = sum_layer_flops(config, (Range){0, config->layer_count}, 1);
    totals.active_weight_count += config->vocab_size * config->dim;
    return totals;
}

int64_t count_active_weights(const ModelConfig *config) {
    return sum_model_flops(config).active_weight_count;
}

double count_matrix_elements(const ModelConfig *config) {
    FlopTotals totals = sum_model_flops(config);
    int64_t embedding_weight_count = config->tie_embeddings ? 0 : config->vocab_size * config->dim;
    return (double)totals.active_weight_count + totals.idle_weight_count +
           (double)embedding_weight_count;
}

int64_t estimate_tensor_count(const ModelConfig *config) {
    constexpr int MIN_LAYER_TENSOR_COUNT = 7;
    constexpr int EXPERT_TENSOR_COUNT = 3;
    return MIN_LAYER_TENSOR_COUNT * config->layer_count +
           EXPERT_TENSOR_COUNT * count_moe_layers(config) * config->moe.expert_count;
}

double count_model_flops(const ModelConfig *config, int64_t token_count, int64_t pair_count) {
    FlopTotals totals = sum_model_flops(config);
    return 6 * (double)totals.active_weight_count * (double)token_count +
           12 * (double)totals.attention_dim * (double)pair_count;
}

double estimate_lm_head_cost(const ModelConfig *config, int64_t seq_len) {
    FlopTotals layer = sum_layer_flops(config, (Range){config->layer_count - 1, 1}, seq_len);
    /* 14 instead of 12, because attention's backward kernel recomputes the scores. */
    double layer_flops = 6 * (double)(layer.active_weight_count - layer.router_weight_count) +
                         14 * layer.attention_work;
    return 6 * (double)config->dim * (double)config->vocab_size / layer_flops;
}
