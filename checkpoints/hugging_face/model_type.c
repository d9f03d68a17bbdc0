#include "checkpoints/hugging_face/model_type.h"

#include "base/strings.h"

#include <stdio.h>
#include <string.h>

#define JSON(...) #__VA_ARGS__

/* Sizes such as hidden_size get no default, though transformers has one: every real config.json
 * states them. */
// clang-format off
static const HfType TYPES[] = {
    {"llama", "LlamaForCausalLM",
     .defaults = JSON({"max_position_embeddings": 2048})},
    {"mistral", "MistralForCausalLM", .window = WINDOW_IF_STATED,
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "sliding_window": 4096})},
    {"qwen2", "Qwen2ForCausalLM", .qkv_bias = true, .window = WINDOW_BY_LAYER,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 32,
                       "sliding_window": 4096, "max_window_layers": 28})},
    {"qwen3", "Qwen3ForCausalLM", .qk_norm = true, .window = WINDOW_BY_LAYER,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 32,
                       "sliding_window": 4096, "max_window_layers": 28, "head_dim": 128})},
    {"mixtral", "MixtralForCausalLM", .window = WINDOW_IF_STATED, .experts = EXPERTS_MIXTRAL,
     .defaults = JSON({"max_position_embeddings": 131072, "num_key_value_heads": 8,
                       "rms_norm_eps": 1e-5, "num_experts_per_tok": 2})},
    {"qwen3_moe", "Qwen3MoeForCausalLM", .qk_norm = true, .window = WINDOW_IF_USED,
     .experts = EXPERTS_QWEN,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 4,
                       "sliding_window": 4096, "num_experts_per_tok": 8,
                       "moe_intermediate_size": 768})},
    {"qwen2_moe", "Qwen2MoeForCausalLM", .window = WINDOW_BY_LAYER, .experts = EXPERTS_QWEN,
     .has_zero_shared_expert = true,
     .defaults = JSON({"max_position_embeddings": 32768, "num_key_value_heads": 16,
                       "sliding_window": 4096, "num_experts_per_tok": 4,
                       "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632})},
};
// clang-format on

const HfType *find_hf_type(const char *name) {
    for (const HfType *type = TYPES; type < TYPES + COUNT_OF(TYPES); type++)
        if (strcmp(type->name, name) == 0)
            return type;
    return nullptr;
}

char *list_hf_type_names(void) {
    char *names = nullptr;
    for (int i = 0; i < COUNT_OF(TYPES); i++)
        append_string(&names, "%s%s", i ? ", " : "", TYPES[i].name);
    return names;
}

/* Each token's one expert is weighted by its score, as in the Switch Transformer. */
static bool is_switch_router(const MoeConfig *moe) { return moe->top_k == 1 && !moe->renormalize; }

const char *get_hf_export_unsupported_reason(const ModelConfig *shape) {
    const MoeConfig *moe = &shape->moe;
    if (shape->qkv_bias && shape->qk_norm)
        return "none has both model.qkv_bias and model.qk_norm";
    if (moe->expert_count == 0)
        return nullptr;
    if (shape->qkv_bias)
        return "none with experts has model.qkv_bias";
    if (moe->shared_expert_count > 0)
        return "none has shared experts (model.moe.shared)";
    if (moe->score != SCORE_SOFTMAX)
        return "none has a sigmoid router (model.moe.score)";
    if (moe->bias_rate > 0)
        return "none has a bias in its router (model.moe.bias_rate)";
    if (!shape->qk_norm && !is_switch_router(moe) &&
        (moe->dense_layer_count > 0 || !moe->renormalize))
        return "model.moe.dense_layers or model.moe.renormalize: false needs model.qk_norm, "
               "except with top_k: 1 and renormalize: false together";
    return nullptr;
}

static bool can_represent(const HfType *type, const ModelConfig *shape) {
    /* Llama's class also rejects a head_count that does not divide dim. */
    if (type->window == WINDOW_NEVER && (shape->window > 0 || shape->dim % shape->head_count != 0))
        return false;
    if (type->experts == EXPERTS_MIXTRAL &&
        (!shape->moe.renormalize || shape->moe.dense_layer_count))
        return false;
    return type->qkv_bias == shape->qkv_bias && type->qk_norm == shape->qk_norm &&
           (type->experts != EXPERTS_NONE) == (shape->moe.expert_count > 0);
}

const HfType *choose_hf_type(const ModelConfig *shape, const char *preferred) {
    REQUIRE(!get_hf_export_unsupported_reason(shape));
    const HfType *type = find_hf_type(preferred);
    if (type && can_represent(type, shape))
        return type;
    for (type = TYPES; !can_represent(type, shape); type++)
        REQUIRE(type + 1 < TYPES + COUNT_OF(TYPES));
    return type;
}

static TensorName replace_substring(TensorName name, const char *pattern, const char *replacement) {
    const char *match = strstr(name.text, pattern);
    if (!match)
        return name;
    TensorName result;
    snprintf(result.text, sizeof result.text, "%.*s%s%s", (int)(match - name.text), name.text,
             replacement, match + strlen(pattern));
    return result;
}

TensorName make_hf_tensor_name(const char *parameter_name, ExpertStyle style) {
    static const char *const mixtral_names[][2] = {{".mlp.", ".block_sparse_moe."},
                                                   {".gate_proj.", ".w1."},
                                                   {".down_proj.", ".w2."},
                                                   {".up_proj.", ".w3."}};
    TensorName name;
    snprintf(name.text, sizeof name.text, "%s", parameter_name);
    for (int i = 0; style == EXPERTS_MIXTRAL && i < COUNT_OF(mixtral_names); i++)
        name = replace_substring(name, mixtral_names[i][0], mixtral_names[i][1]);
    return name;
}
