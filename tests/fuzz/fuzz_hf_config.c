/* The input is a config.json. An accepted one must convert to a valid longship config. */
#include "tests/fuzz/harness.h"

#include "options/resolve.h"
#include "train/start/hugging_face.h"

#define JSON(...) #__VA_ARGS__

// clang-format off
#define SIZES "{" JSON("num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4,        \
    "num_key_value_heads": 2, "intermediate_size": 48, "vocab_size": 67,)
static const char *const SEEDS[] = {
    SIZES JSON("model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_act": "silu",
        "rope_theta": 5e5, "tie_word_embeddings": true, "rope_scaling": {"rope_type": "llama3",
        "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 64}) "}",
    SIZES JSON("model_type": "mistral", "sliding_window": 8, "rms_norm_eps": 1e-5,
        "rope_scaling": {"type": "linear", "factor": 2.0}) "}",
    SIZES JSON("model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 0,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4, "mscale": 1,
        "mscale_all_dim": 1, "beta_fast": 32, "truncate": false}) "}",
    "\xef\xbb\xbf" SIZES JSON("model_type": "qwen3", "head_dim": 16, "use_sliding_window": true,
        "layer_types": ["sliding_attention", "sliding_attention"]) "}",
    SIZES JSON("model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.02) "}",
    SIZES JSON("model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2,
        "moe_intermediate_size": 16, "mlp_only_layers": [0], "decoder_sparse_step": 1,
        "norm_topk_prob": true, "max_position_embeddings": 128, "initializer_range": 0.02) "}",
};
// clang-format on

static void make_seeds(void) {
    for (int i = 0; i < COUNT_OF(SEEDS); i++)
        add_seed(make_text_input(SEEDS[i]));
}

static void parse_converted_config(void *model) {
    CheckpointSource *source = model;
    source->config = config_parse(source->info.config, "config.json");
}

static void run_input(Input input) {
    write_file("config.json", input);
    CheckpointSource model = open_hf_model("config.json");
    require_accepted(parse_converted_config, &model);
    config_resolve(&model.config, (DatasetSummary){});
    checkpoint_source_free(&model);
}

const Target TARGET = {.make_seeds = make_seeds,
                       .run = run_input,
                       .dictionary = (const char *const[]){"null",
                                                           "true",
                                                           "-1",
                                                           "0",
                                                           "1e308",
                                                           "1e-320",
                                                           "2147483647",
                                                           "0.5",
                                                           "[]",
                                                           "{}",
                                                           "\\u0000",
                                                           "\\u001b",
                                                           "\xff\xfe",
                                                           "\"kv_lora_rank\":1,",
                                                           "\"quantization_config\":{},",
                                                           "\"attention_bias\":true,",
                                                           "\"mlp_bias\":true,",
                                                           "\"attention_dropout\":1,",
                                                           "\"router_jitter_noise\":1,",
                                                           "\"is_causal\":false,",
                                                           "\"per_layer_config\":{\"0\":1},",
                                                           "\"partial_rotary_factor\":1,",
                                                           "\"attention_factor\":1,",
                                                           "\"longship_reads_bytes\":true,",
                                                           "full_attention",
                                                           nullptr}};
