/* Writes every key that affects the output, since defaults differ between types and versions. */
#include "checkpoints/hugging_face/config.h"

#include "data/dataset.h"
#include "io/json_build.h"

#include <fnmatch.h>

static void put_size(json_t *object, const char *key, int64_t size) {
    json_set(object, "{sI}", key, (json_int_t)size);
}

static json_t *make_rope_object(const RopeConfig *rope) {
    json_t *object = json_object();
    json_set(object, "{ss}", "rope_type", ROPE_TYPES[rope->scaling]);
    if (rope->scaling != SCALING_NONE)
        json_set(object, "{sf}", "factor", rope->factor);
    if (rope->scaling == SCALING_LLAMA3 || rope->scaling == SCALING_YARN)
        put_size(object, "original_max_position_embeddings", rope->original_length);
    if (rope->scaling == SCALING_LLAMA3)
        json_set(object, "{sf sf}", "low_freq_factor", rope->low_freq_factor, "high_freq_factor",
                 rope->high_freq_factor);
    if (rope->scaling != SCALING_YARN)
        return object;
    json_set(object, "{sf sf}", "beta_fast", rope->beta_fast, "beta_slow", rope->beta_slow);
    if (rope->attention_factor > 0)
        json_set(object, "{sf}", "attention_factor", rope->attention_factor);
    if (!rope->truncate)
        json_set(object, "{sb}", "truncate", false);
    return object;
}

/* Writes both rope_parameters and rope_scaling: a reader that supports only one silently ignores
 * the other. */
static void put_rope(json_t *config, const RopeConfig *rope) {
    json_t *current = make_rope_object(rope);
    json_set(current, "{sf}", "rope_theta", rope->theta);
    json_t *legacy = rope->scaling == SCALING_NONE ? json_null() : make_rope_object(rope);
    json_set(config, "{so so sf}", "rope_parameters", current, "rope_scaling", legacy, "rope_theta",
             rope->theta);
}

static void put_window(json_t *config, const ModelConfig *shape, WindowRule rule) {
    bool has_window = shape->window > 0;
    if (rule != WINDOW_NEVER)
        json_set(config, "{so}", "sliding_window",
                 has_window ? json_integer(shape->window) : json_null());
    if (rule == WINDOW_IF_USED || rule == WINDOW_BY_LAYER)
        json_set(config, "{sb}", "use_sliding_window", has_window);
    /* The layers before this one have no window. */
    if (rule == WINDOW_BY_LAYER)
        put_size(config, "max_window_layers", has_window ? 0 : shape->layer_count);
}

static void put_experts(json_t *config, const MoeConfig *moe, ExpertStyle style) {
    bool is_qwen = style == EXPERTS_QWEN;
    put_size(config, is_qwen ? "num_experts" : "num_local_experts", moe->expert_count);
    put_size(config, is_qwen ? "moe_intermediate_size" : "intermediate_size", moe->ffn_dim);
    put_size(config, "num_experts_per_tok", moe->top_k);
    json_set(config, "{sf}", "router_aux_loss_coef", moe->aux_weight / (double)moe->top_k);
    if (!is_qwen)
        return;
    json_t *dense_layers = json_array();
    for (int64_t layer = 0; layer < moe->dense_layer_count; layer++)
        json_push(dense_layers, json_integer(layer));
    json_set(config, "{so si sb}", "mlp_only_layers", dense_layers, "decoder_sparse_step", 1,
             "norm_topk_prob", moe->renormalize);
}

/* By default qwen2_moe has biases, a wide shared expert, and a window on alternate layers. */
static void put_qwen2_moe_keys(json_t *config, const ModelConfig *shape) {
    json_t *layer_types = json_array();
    const char *layer_type = shape->window > 0 ? "sliding_attention" : "full_attention";
    for (int64_t layer = 0; layer < shape->layer_count; layer++)
        json_push(layer_types, json_string(layer_type));
    json_set(config, "{so si sb}", "layer_types", layer_types, "shared_expert_intermediate_size",
             ZERO_SHARED_EXPERT_WIDTH, "qkv_bias", false);
}

static void put_special_tokens(json_t *config, const HfModel *model, json_t *imported) {
    json_set(config, "{sn sn}", "bos_token_id", "eos_token_id");
    if (model->reads_bytes)
        json_set(config, "{si si sb}", "bos_token_id", BYTES_BEGIN, "eos_token_id", BYTES_END,
                 BYTES_KEY, true);
    /* json_integer_value returns 0 for a list of ids, so a list is copied. */
    const char *key = nullptr;
    json_t *id = nullptr;
    json_object_foreach (imported, key, id)
        if (fnmatch("*_token_id", key, 0) == 0 && json_integer_value(id) < model->shape.vocab_size)
            json_set(config, "{sO}", key, id);
}

FileBuffer hf_config_write(const HfModel *model, const HfType *type, NumberFormat format,
                           json_t *imported) {
    const ModelConfig *shape = &model->shape;
    const char *dtype = get_number_format_info(format).torch_name;
    json_t *config = json_object();
    json_set(config, "{ss s[s]}", "model_type", type->name, "architectures", type->architecture);
    json_set(config, "{ss ss}", "dtype", dtype, "torch_dtype", dtype);
    /* Without a version of at least 5, transformers reports a large tokenizer with a Mistral config
     * as faulty, and recommends changing its rules. */
    json_set(config, "{ss}", "transformers_version", "5.0.0");
    put_size(config, "num_hidden_layers", shape->layer_count);
    put_size(config, "hidden_size", shape->dim);
    put_size(config, "num_attention_heads", shape->head_count);
    put_size(config, "num_key_value_heads", shape->kv_head_count);
    put_size(config, "head_dim", shape->head_dim);
    put_size(config, "intermediate_size", shape->ffn_dim);
    put_size(config, "vocab_size", shape->vocab_size);
    put_size(config, "max_position_embeddings", model->max_length);
    json_set(config, "{ss sf}", "hidden_act", "silu", "rms_norm_eps", shape->norm_eps);
    json_set(config, "{sb}", "tie_word_embeddings", shape->tie_embeddings);
    put_rope(config, &shape->rope);
    put_window(config, shape, type->window);
    if (type->experts != EXPERTS_NONE)
        put_experts(config, &shape->moe, type->experts);
    if (type->has_zero_shared_expert)
        put_qwen2_moe_keys(config, shape);
    put_special_tokens(config, model, imported);
    return json_serialize(config);
}
