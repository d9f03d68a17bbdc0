#include "checkpoints/hugging_face/config.h"

#include "base/heap.h"
#include "base/strings.h"

#include <math.h>
#include <string.h>

/* The root object of config.json, or a child object. */
typedef struct {
    json_t *object;
    const char *path;
} ConfigObject;

/* As a `default_value`: the key is required. */
#define REQUIRED NAN

[[noreturn]] static void reject_key(ConfigObject config, const char *key, const char *reason) {
    json_t *value = json_object_get(config.object, key);
    char *text = value ? json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)) : nullptr;
    raise_input_error("%s: %s is %.200s: %s", config.path, key, text ? text : "missing", reason);
}

static double get_number(ConfigObject config, const char *key, double default_value) {
    json_t *value = json_get_optional(config.object, key);
    if (value ? !json_is_number(value) || json_number_value(value) < 0 : isnan(default_value))
        reject_key(config, key, "it must be a non-negative number");
    return value ? json_number_value(value) : default_value;
}

static int64_t get_integer(ConfigObject config, const char *key, double default_value, int min) {
    json_t *value = json_get_optional(config.object, key);
    double size = value ? json_number_value(value) : default_value;
    if (value ? !json_is_number(value) || size < min || size > INT32_MAX || size != floor(size)
              : isnan(default_value))
        reject_key(config, key,
                   format_string("it must be an integer from %d to %d", min, INT32_MAX));
    return (int64_t)size;
}

static int64_t get_size(ConfigObject config, const char *key, double default_value) {
    return get_integer(config, key, default_value, 1);
}

static bool get_flag(ConfigObject config, const char *key, bool default_value) {
    json_t *value = json_get_optional(config.object, key);
    if (value && !json_is_boolean(value))
        reject_key(config, key, "it must be true or false");
    return value ? json_is_true(value) : default_value;
}

/* Returns the key `first` if `config` has it, else its alias `second`. */
static const char *select_key_alias(ConfigObject config, const char *first, const char *second) {
    return json_get_optional(config.object, first) ? first : second;
}

static ConfigObject get_child_object(ConfigObject config, const char *key, json_type kind) {
    json_t *value = json_get_optional(config.object, key);
    if (value && json_typeof(value) != kind)
        reject_key(config, key, kind == JSON_ARRAY ? "it must be a list" : "it must be an object");
    return (ConfigObject){value, config.path};
}

/* Also adds the type's defaults to `config`. */
static const HfType *read_type(ConfigObject config) {
    if (json_get_optional(config.object, "kv_lora_rank"))
        reject_key(config, "kv_lora_rank", "the model uses latent attention, which longship lacks");
    const HfType *type =
        find_hf_type(json_get_string(json_get_optional(config.object, "model_type")));
    if (!type)
        reject_key(
            config, "model_type",
            format_string("longship takes the config.json of a Hugging Face model of type %s",
                          list_hf_type_names()));
    const char *class =
        json_get_string(json_array_get(json_get_optional(config.object, "architectures"), 0));
    if (*class && !strstr(class, "ForCausalLM"))
        reject_key(config, "architectures",
                   format_string("longship trains only a language model's head, as in %s",
                                 type->architecture));
    json_t *defaults = json_loads(type->defaults, 0, nullptr);
    REQUIRE(json_object_update_missing(config.object, defaults) == 0);
    json_decref(defaults);
    return type;
}

static void reject_unsupported_keys(ConfigObject config, const HfType *type) {
    if (json_get_optional(config.object, "quantization_config"))
        reject_key(
            config, "quantization_config",
            "quantised weights cannot be trained; use the model's fp32, bf16 or fp16 release");
    json_t *activation = json_get_optional(config.object, "hidden_act");
    if (activation && strcmp(json_get_string(activation), "silu") != 0 &&
        strcmp(json_get_string(activation), "swish") != 0)
        reject_key(config, "hidden_act", "longship's only activation is silu");
    /* Qwen2 has biases regardless of this key. */
    if (!type->qkv_bias && get_flag(config, "attention_bias", false))
        reject_key(config, "attention_bias", "longship has no bias on attention's output");
    if (type->has_zero_shared_expert) {
        if (get_number(config, "shared_expert_intermediate_size", REQUIRED) !=
            ZERO_SHARED_EXPERT_WIDTH)
            reject_key(config, "shared_expert_intermediate_size",
                       "longship has no gated shared expert");
        if (get_flag(config, "qkv_bias", true))
            reject_key(config, "qkv_bias", "longship reads this type only without the biases");
        if (get_flag(config, "use_sliding_window", false) &&
            !json_get_optional(config.object, "layer_types"))
            reject_key(config, "layer_types", "longship has a window on all layers or on none");
    }
    if (get_flag(config, "mlp_bias", false))
        reject_key(config, "mlp_bias", "longship has no biases in the FFN");
    if (get_number(config, "attention_dropout", 0) > 0)
        reject_key(config, "attention_dropout",
                   "longship has no dropout; set it to 0 to disable it");
    if (get_number(config, "router_jitter_noise", 0) > 0)
        reject_key(config, "router_jitter_noise",
                   "longship has no jitter; set it to 0 to disable it");
    if (!get_flag(config, "is_causal", true))
        reject_key(config, "is_causal", "longship's attention is always causal");
    if (json_object_size(json_get_optional(config.object, "per_layer_config")) > 0)
        reject_key(config, "per_layer_config", "longship's layers are all alike");
}

static void read_yarn(RopeConfig *rope, ConfigObject config) {
    rope->beta_fast = get_number(config, "beta_fast", 32);
    rope->beta_slow = get_number(config, "beta_slow", 1);
    rope->truncate = get_flag(config, "truncate", true);
    double mscale = get_number(config, "mscale", 0),
           all_dim = get_number(config, "mscale_all_dim", 0);
    double ratio = compute_yarn_amplitude(rope->factor, mscale) /
                   compute_yarn_amplitude(rope->factor, all_dim);
    rope->attention_factor =
        get_number(config, "attention_factor", mscale > 0 && all_dim > 0 ? ratio : 0);
}

static RopeScaling read_rope_type(ConfigObject config) {
    const char *key = select_key_alias(config, "rope_type", "type");
    json_t *value = json_get_optional(config.object, key);
    if (!value)
        return SCALING_NONE;
    for (RopeScaling scaling = SCALING_NONE; scaling <= SCALING_YARN; scaling++)
        if (strcmp(json_get_string(value), ROPE_TYPES[scaling]) == 0)
            return scaling;
    reject_key(config, key, "longship's RoPE types are default, linear, llama3 and yarn");
}

static void read_scaling(RopeConfig *rope, ConfigObject config, ConfigObject root,
                         int64_t max_length) {
    const char *name = nullptr;
    json_t *value = nullptr;
    json_object_foreach (config.object, name, value)
        if (json_is_object(value))
            reject_key(config, name, "longship has one RoPE for all layers");
    rope->scaling = read_rope_type(config);
    if (rope->scaling == SCALING_NONE)
        return;

    const char *length_key = "original_max_position_embeddings";
    if (rope->scaling != SCALING_LINEAR)
        rope->original_length =
            get_size(root, length_key, (double)get_size(config, length_key, (double)max_length));
    bool is_yarn = rope->scaling == SCALING_YARN;
    rope->factor = get_number(
        config, "factor", is_yarn ? (double)max_length / (double)rope->original_length : REQUIRED);
    if (is_yarn)
        read_yarn(rope, config);
    if (rope->scaling == SCALING_LLAMA3) {
        rope->low_freq_factor = get_number(config, "low_freq_factor", REQUIRED);
        rope->high_freq_factor = get_number(config, "high_freq_factor", REQUIRED);
    }
}

/* If both rope_scaling and rope_parameters exist, the precedence is that of transformers 5. */
static void read_rope(RopeConfig *rope, ConfigObject root, const HfType *type, int64_t max_length) {
    ConfigObject legacy = get_child_object(root, "rope_scaling", JSON_OBJECT);
    ConfigObject current = get_child_object(root, "rope_parameters", JSON_OBJECT);
    ConfigObject config = json_object_size(legacy.object) > 0 ? legacy : current;
    double default_theta = type->experts == EXPERTS_MIXTRAL ? 1e6 : 1e4;
    rope->theta = get_number(config, "rope_theta", get_number(root, "rope_theta", default_theta));
    if (get_number(root, "rope_theta", rope->theta) != rope->theta ||
        get_number(current, "rope_theta", rope->theta) != rope->theta)
        warn("%s: rope_theta, rope_scaling and rope_parameters disagree on the base. Like "
             "transformers, longship uses %g, unless model.rope.theta is set",
             root.path, rope->theta);
    const char *partial_key = "partial_rotary_factor";
    ConfigObject owner = json_get_optional(config.object, partial_key) ? config : root;
    if (get_number(owner, partial_key, 1) != 1)
        reject_key(owner, partial_key, "longship rotates the whole of each head");
    read_scaling(rope, config, root, max_length);
}

static int64_t count_windowed_layers(ConfigObject config, int64_t layer_count) {
    json_t *layer_types = get_child_object(config, "layer_types", JSON_ARRAY).object;
    if (!layer_types)
        return max64(0, layer_count - get_integer(config, "max_window_layers", REQUIRED, 0));
    int64_t windowed_count = 0;
    for (size_t i = 0; i < (size_t)layer_count; i++) {
        const char *kind = json_get_string(json_array_get(layer_types, i));
        if (strcmp(kind, "sliding_attention") == 0)
            windowed_count++;
        else if (strcmp(kind, "full_attention") != 0)
            reject_key(config, "layer_types",
                       "each layer must be full_attention or sliding_attention");
    }
    return windowed_count;
}

static int64_t read_window(ConfigObject config, const HfType *type, int64_t layer_count) {
    if (type->window == WINDOW_NEVER ||
        (type->window != WINDOW_IF_STATED && !get_flag(config, "use_sliding_window", false)))
        return 0;
    int64_t window = get_size(config, "sliding_window", 0);
    bool is_per_layer =
        type->window == WINDOW_BY_LAYER || json_get_optional(config.object, "layer_types");
    int64_t windowed_count =
        window > 0 && is_per_layer ? count_windowed_layers(config, layer_count) : layer_count;
    if (windowed_count != layer_count && (windowed_count > 0 || type->window != WINDOW_BY_LAYER))
        reject_key(config, select_key_alias(config, "layer_types", "max_window_layers"),
                   "longship has a window on all layers or on none");
    return windowed_count > 0 ? window : 0;
}

/* mlp_only_layers must hold 0 to n - 1, in any order. Returns n. As in transformers, an entry
 * outside [0, layer_count) is ignored. */
static int64_t read_dense_layers(ConfigObject config, int64_t layer_count) {
    if (get_size(config, "decoder_sparse_step", 1) != 1)
        reject_key(config, "decoder_sparse_step", "longship has dense layers only at the start");
    json_t *list = get_child_object(config, "mlp_only_layers", JSON_ARRAY).object;
    int64_t count = (int64_t)json_array_size(list), dense_count = 0, last_layer = -1;
    bool *is_listed = NEW(bool, count + 1); /* n <= count, and layer_count may be huge */
    for (int64_t i = 0; i < count; i++) {
        json_t *item = json_array_get(list, (size_t)i);
        double layer = json_number_value(item);
        if (!json_is_number(item) || layer != floor(layer))
            reject_key(config, "mlp_only_layers", "it must be a list of integers");
        if (layer < 0 || layer >= (double)layer_count)
            continue;
        last_layer = max64(last_layer, (int64_t)layer);
        if (layer < (double)count)
            is_listed[(int64_t)layer] = true;
    }
    while (is_listed[dense_count])
        dense_count++;
    free(is_listed);
    if (last_layer >= dense_count)
        reject_key(config, "mlp_only_layers", "longship has dense layers only at the start");
    return dense_count;
}

static void read_experts(ModelConfig *shape, ConfigObject config, ExpertStyle style) {
    MoeConfig *moe = &shape->moe;
    bool is_qwen = style == EXPERTS_QWEN;
    moe->expert_count = get_size(
        config, select_key_alias(config, "num_experts", "num_local_experts"), is_qwen ? 128 : 8);
    moe->top_k = get_size(config, "num_experts_per_tok", REQUIRED);
    moe->ffn_dim =
        get_size(config, is_qwen ? "moe_intermediate_size" : "intermediate_size", REQUIRED);
    moe->dense_layer_count = is_qwen ? read_dense_layers(config, shape->layer_count) : 0;
    moe->renormalize = !is_qwen || get_flag(config, "norm_topk_prob", false);
    /* Under even routing transformers' balancing loss is top_k, and longship's is 1. Neither grows
     * with the number of layers. */
    moe->aux_weight = get_number(config, "router_aux_loss_coef", 0.001) * (double)moe->top_k;
}

void hf_config_read(HfModel *model, FileBuffer content, const char *path) {
    ConfigObject config = {json_parse(content, path), path};
    const HfType *type = read_type(config);
    reject_unsupported_keys(config, type);
    model->max_length = get_size(config, "max_position_embeddings", REQUIRED);
    model->init_std = get_number(config, "initializer_range", 0.02);
    model->reads_bytes = get_flag(config, BYTES_KEY, false);

    ModelConfig *shape = &model->shape;
    shape->layer_count = get_size(config, "num_hidden_layers", REQUIRED);
    shape->dim = get_size(config, "hidden_size", REQUIRED);
    shape->head_count = get_size(config, "num_attention_heads", REQUIRED);
    shape->kv_head_count = get_size(config, "num_key_value_heads", 0);
    shape->head_dim = get_size(config, "head_dim", 0);
    shape->ffn_dim = get_size(config, "intermediate_size", REQUIRED);
    shape->vocab_size = get_size(config, "vocab_size", REQUIRED);
    shape->norm_eps = get_number(config, "rms_norm_eps", 1e-6);
    shape->tie_embeddings = get_flag(config, "tie_word_embeddings", false);
    shape->qkv_bias = type->qkv_bias;
    shape->qk_norm = type->qk_norm;
    shape->window = read_window(config, type, shape->layer_count);
    read_rope(&shape->rope, config, type, model->max_length);
    if (type->experts != EXPERTS_NONE)
        read_experts(shape, config, type->experts);
    json_decref(config.object);
}
