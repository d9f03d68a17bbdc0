#include "options/resolve.h"

#include "base/strings.h"
#include "kernels/kernels.h"
#include "options/options.h"
#include "options/text_parse.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

void config_require_keys(const Config *config, const char *const *keys) {
    const Config empty = {};
    char *missing = nullptr;
    for (; *keys; keys++)
        if (is_option_equal(option_find(*keys), config, &empty))
            append_string(&missing, "%s%s", missing ? ", " : "", *keys);
    if (missing)
        raise_input_error("%s: missing %s; `longship train --help` describes the keys",
                          config->source, missing);
}

static bool is_key_explicit(const Config *config, const char *key) {
    return is_option_given(option_find(key), config);
}

void config_set_renormalize_default(Config *config) {
    if (!is_key_explicit(config, "model.moe.renormalize"))
        config->model.shape.moe.renormalize = config->model.shape.moe.top_k > 1;
}

void config_inherit_model(Config *config, const Config *source) {
    for (const Option *option = OPTIONS; option->key; option++) {
        bool is_inherited =
            is_option_in_section(option, "data.tokenizer") ||
            (is_option_in_section(option, "model") && !is_option_in_section(option, "model.from"));
        if (is_inherited && !is_option_given(option, config))
            option_copy(option, config, source);
    }
    if (source->model.shape.moe.expert_count == 0)
        config_set_renormalize_default(config);
    /* clear_unused_rope_keys resets it if the scaling does not use it. */
    if (!config->model.shape.rope.original_length)
        config->model.shape.rope.original_length = source->model.max_length;
}

static double get_yarn_context_length(const RopeConfig *rope) {
    double context_length =
        rope->scaling == SCALING_YARN ? rope->factor * (double)rope->original_length : 0;
    return fmin(round(context_length), INT32_MAX);
}

void config_check_extension(const Config *config, const Config *source) {
    const RopeConfig *rope = &config->model.shape.rope, *source_rope = &source->model.shape.rope;
    bool is_linear = rope->scaling == SCALING_LINEAR;
    const char *length_key = is_linear ? "model.max_length" : "model.rope.original_length";
    if (source_rope->scaling == SCALING_NONE || rope->scaling == SCALING_NONE ||
        is_key_explicit(config, length_key))
        return;
    double context_length =
        fmax((double)source->model.max_length, get_yarn_context_length(source_rope));
    /* A config may repeat the source's scaling, to continue training within its context length. */
    if (rope->scaling == source_rope->scaling && rope->factor == source_rope->factor &&
        (!is_key_explicit(config, "model.rope.factor") ||
         (double)config->data.seq_len <= context_length))
        return;
    double base_length = source_rope->original_length ? (double)source_rope->original_length
                                                      : round(context_length / source_rope->factor);
    double extended_length = rope->factor * context_length;
    raise_input_error(
        "%s: model.from already has %s scaling by %g, for a context of %.0f tokens. A new "
        "scaling replaces that, so model.rope.factor %g would count from %.0f tokens. For %g "
        "times the model's context, set model.rope.factor=%.10g and %s=%.0f; to keep this "
        "factor, set only %s=%.0f",
        config->source, format_option_value(option_find("model.rope.scaling"), source),
        source_rope->factor, context_length, rope->factor, base_length, rope->factor,
        extended_length / base_length, length_key, is_linear ? extended_length : base_length,
        length_key, is_linear ? rope->factor * base_length : base_length);
}

void config_check_router_bias(const Config *config, const Config *source,
                              const char *checkpoint_directory) {
    MoeConfig current = config->model.shape.moe, stored = source->model.shape.moe;
    if (stored.expert_count > 0 && (current.bias_rate > 0) != (stored.bias_rate > 0))
        raise_input_error("the routers in %s have %s, so model.moe.bias_rate must be %s",
                          checkpoint_directory, stored.bias_rate > 0 ? "a bias" : "no bias",
                          stored.bias_rate > 0 ? "above 0 (1e-30 freezes it)" : "0");
}

void config_adopt_model(Config *config, const Config *source, const char *checkpoint_directory) {
    config_inherit_model(config, source);
    char *conflicts = nullptr;
    for (const Option *option = OPTIONS; option->key; option++)
        if (option->resume == RESUME_NEVER && !is_option_equal(option, config, source))
            append_option_change(&conflicts, option, source, config);
    if (conflicts)
        raise_input_error(
            "%s does not fit the tensors in %s: %s. Remove those keys, or set them to null",
            config->source, checkpoint_directory, conflicts);
    config_check_router_bias(config, source, checkpoint_directory);
}

static void resolve_heads(ModelConfig *shape, const char *config_name) {
    if (!shape->kv_head_count)
        shape->kv_head_count = shape->head_count;
    if (shape->head_count % shape->kv_head_count != 0)
        raise_input_error("%s: model.kv_heads (%" PRId64 ") must divide model.heads (%" PRId64 ")",
                          config_name, shape->kv_head_count, shape->head_count);
    bool is_derived = !shape->head_dim;
    if (is_derived && shape->dim % shape->head_count != 0)
        raise_input_error("%s: model.heads (%" PRId64 ") must divide model.dim (%" PRId64
                          "), unless model.head_dim is set",
                          config_name, shape->head_count, shape->dim);
    if (is_derived)
        shape->head_dim = shape->dim / shape->head_count;
    if (shape->head_dim % 2 != 0 || shape->head_dim > MAX_HEAD_DIM)
        raise_input_error("%s: model.head_dim must be even and at most %d, not %" PRId64 "%s",
                          config_name, MAX_HEAD_DIM, shape->head_dim,
                          is_derived ? " (model.dim / model.heads)" : "");
}

static void resolve_vocabulary(Config *config, DatasetSummary data) {
    ModelConfig *shape = &config->model.shape;
    if (!config->data.tokenizer && data.tokenizer && *data.tokenizer)
        config->data.tokenizer = duplicate_string(data.tokenizer);
    if (!shape->vocab_size)
        shape->vocab_size = data.vocab_size;
    if (!shape->vocab_size)
        raise_input_error("%s: missing model.vocab, which the data does not state", config->source);
    if (shape->vocab_size > INT32_MAX)
        raise_input_error("the data states a vocabulary of %" PRId64
                          ", and model.vocab can be at most %d",
                          shape->vocab_size, INT32_MAX);
    if (shape->vocab_size < data.vocab_size)
        warn("the data states a vocabulary of %" PRId64 ", but model.vocab is %" PRId64
             ": an id outside that range will stop the job",
             data.vocab_size, shape->vocab_size);
}

static void resolve_experts(Config *config) {
    ModelConfig *shape = &config->model.shape;
    MoeConfig *moe = &shape->moe;
    if (moe->expert_count == 0)
        return;
    if (!moe->ffn_dim)
        moe->ffn_dim = shape->ffn_dim;
    if (moe->top_k > moe->expert_count)
        raise_input_error("%s: model.moe.top_k (%" PRId64
                          ") must be at most model.moe.experts (%" PRId64 ")",
                          config->source, moe->top_k, moe->expert_count);
    if (moe->dense_layer_count >= shape->layer_count)
        raise_input_error("%s: model.moe.dense_layers (%" PRId64
                          ") must be less than model.layers (%" PRId64 ")",
                          config->source, moe->dense_layer_count, shape->layer_count);
}

/* Resets the keys that the scaling does not use, and rejects any that the user set to a non-default
 * value. */
static void clear_unused_rope_keys(Config *config) {
    constexpr int LINEAR = 1 << SCALING_LINEAR;
    constexpr int LLAMA3 = 1 << SCALING_LLAMA3;
    constexpr int YARN = 1 << SCALING_YARN;
    static const struct {
        const char *key;
        int scalings;
    } rope_keys[] = {{"model.rope.factor", LINEAR | LLAMA3 | YARN},
                     {"model.rope.original_length", LLAMA3 | YARN},
                     {"model.rope.low_freq_factor", LLAMA3},
                     {"model.rope.high_freq_factor", LLAMA3},
                     {"model.rope.beta_slow", YARN},
                     {"model.rope.beta_fast", YARN},
                     {"model.rope.truncate", YARN},
                     {"model.rope.attention_factor", YARN}};
    Config defaults = config_parse("", "the defaults");
    for (int i = 0; i < COUNT_OF(rope_keys); i++) {
        const Option *option = option_find(rope_keys[i].key);
        if (rope_keys[i].scalings & (1 << config->model.shape.rope.scaling))
            continue;
        if (is_option_given(option, config) && !is_option_equal(option, config, &defaults))
            raise_input_error("%s: %s has no effect while model.rope.scaling is %s: change that, "
                              "or remove the key",
                              config->source, option->key,
                              format_option_value(option_find("model.rope.scaling"), config));
        option_copy(option, config, &defaults);
    }
    config_free(&defaults);
}

static void resolve_rope(Config *config) {
    RopeConfig *rope = &config->model.shape.rope;
    clear_unused_rope_keys(config);
    if (rope->scaling != SCALING_NONE && rope->factor == 1 &&
        is_option_given(option_find("model.rope.scaling"), config) &&
        !is_option_given(option_find("model.rope.factor"), config))
        raise_input_error(
            "%s: model.rope.scaling needs model.rope.factor: the new context length over the "
            "original one",
            config->source);
    if (rope->scaling != SCALING_LLAMA3 && rope->scaling != SCALING_YARN)
        return;
    config_require_keys(config, (const char *const[]){"model.rope.original_length", nullptr});
    if (rope->low_freq_factor >= rope->high_freq_factor)
        raise_input_error("%s: model.rope.low_freq_factor must be below high_freq_factor",
                          config->source);
    if (rope->beta_slow > rope->beta_fast)
        raise_input_error("%s: model.rope.beta_slow must be at most beta_fast", config->source);
    if (rope->theta == 1)
        raise_input_error("%s: llama3 and yarn scaling need a model.rope.theta above 1",
                          config->source);
}

/* transformers expects a model that YaRN extends to state factor x original_length. */
static void resolve_max_length(Config *config) {
    if (is_key_explicit(config, "model.max_length"))
        return;
    int64_t length = max64(config->model.max_length, config->data.seq_len);
    if (config->model.from && is_key_explicit(config, "model.rope.factor"))
        length = max64(length, (int64_t)get_yarn_context_length(&config->model.shape.rope));
    config->model.max_length = length;
}

void config_resolve(Config *config, DatasetSummary data) {
    ModelConfig *shape = &config->model.shape;
    if (!shape->ffn_dim && shape->moe.expert_count > 0 && shape->moe.dense_layer_count == 0)
        shape->ffn_dim = shape->moe.ffn_dim;
    config_require_keys(config, (const char *const[]){"model.layers", "model.dim", "model.heads",
                                                      "model.ffn_dim", nullptr});
    resolve_experts(config);
    resolve_heads(shape, config->source);
    resolve_rope(config);
    resolve_vocabulary(config, data);
    resolve_max_length(config);
    if (config->data.seq_len * config->train.micro_rows > INT32_MAX)
        raise_input_error("%s: data.seq_len (%" PRId64 ") x train.micro_rows (%" PRId64
                          ") must be at most %d tokens",
                          config->source, config->data.seq_len, config->train.micro_rows,
                          INT32_MAX);
}

void config_resolve_precision(Config *config, Precision preferred, bool can_use_bf16) {
    if (config->train.precision == PRECISION_AUTO)
        config->train.precision = can_use_bf16 ? preferred : PRECISION_FP32;
}
