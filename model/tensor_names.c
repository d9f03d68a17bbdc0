#include "model/tensor_names.h"

#include <string.h>

const RoleName DEFAULT_TENSOR_NAMES[] = {
    {"embedding", "model.embed_tokens"},
    {"layers", "model.layers"},
    {"final_norm", "model.norm"},
    {"attention_norm", "input_layernorm"},
    {"attention", "self_attn"},
    {"query", "q_proj"},
    {"key", "k_proj"},
    {"value", "v_proj"},
    {"query_norm", "q_norm"},
    {"key_norm", "k_norm"},
    {"output", "o_proj"},
    {"ffn_norm", "post_attention_layernorm"},
    {"ffn", "mlp"},
    {"gate", "gate_proj"},
    {"up", "up_proj"},
    {"down", "down_proj"},
    {"router", "gate"},
    {"selection_bias", "e_score_correction_bias"},
    {},
};

const char *get_tensor_name(const RoleName *table, const char *role) {
    for (const RoleName *entry = table; entry->role; entry++)
        if (strcmp(entry->role, role) == 0)
            return entry->name;
    return role;
}
