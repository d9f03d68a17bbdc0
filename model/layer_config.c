#include "model/layer_config.h"

#include "base/error.h"

static SublayerConfig make_norm_config(const ModelConfig *config, const char *role) {
    return (SublayerConfig){
        .kind = SUBLAYER_NORM, .role = role, .dim = config->dim, .norm = {config->norm_eps}};
}

static SublayerConfig make_attention_config(const ModelConfig *config) {
    return (SublayerConfig){.kind = SUBLAYER_ATTENTION,
                            .role = "attention",
                            .dim = config->dim,
                            .attention = {.head_count = config->head_count,
                                          .kv_head_count = config->kv_head_count,
                                          .head_dim = config->head_dim,
                                          .window = config->window,
                                          .rope = &config->rope,
                                          .has_qkv_bias = config->qkv_bias,
                                          .has_qk_norm = config->qk_norm,
                                          .qk_norm = {config->norm_eps}}};
}

static SublayerConfig make_ffn_config(const ModelConfig *config, int64_t layer_index) {
    if (layer_index >= config->layer_count - count_moe_layers(config))
        return (SublayerConfig){
            .kind = SUBLAYER_MOE, .role = "ffn", .dim = config->dim, .moe = config->moe};
    return (SublayerConfig){
        .kind = SUBLAYER_FFN, .role = "ffn", .dim = config->dim, .ffn = {config->ffn_dim}};
}

static void append_sublayer(LayerConfig *layer, SublayerConfig sublayer) {
    REQUIRE(layer->sublayer_count < MAX_SUBLAYER_COUNT);
    layer->sublayers[layer->sublayer_count++] = sublayer;
}

LayerConfig resolve_layer_config(const ModelConfig *config, int64_t layer_index) {
    LayerConfig layer = {};
    append_sublayer(&layer, make_norm_config(config, "attention_norm"));
    append_sublayer(&layer, make_attention_config(config));
    append_sublayer(&layer, make_norm_config(config, "ffn_norm"));
    append_sublayer(&layer, make_ffn_config(config, layer_index));
    return layer;
}

void set_batch_windows(BatchShape *batch, const ModelConfig *config) {
    bool is_first = true;
    for (int64_t layer_index = 0; layer_index < config->layer_count; layer_index++) {
        LayerConfig layer = resolve_layer_config(config, layer_index);
        for (int i = 0; i < layer.sublayer_count; i++) {
            if (layer.sublayers[i].kind != SUBLAYER_ATTENTION)
                continue;
            int64_t window = layer.sublayers[i].attention.window;
            if (is_first)
                batch->mask.window = window;
            is_first = false;
            add_batch_window(batch, window);
        }
    }
}

SublayerConfig resolve_final_norm_config(const ModelConfig *config) {
    return make_norm_config(config, "final_norm");
}
