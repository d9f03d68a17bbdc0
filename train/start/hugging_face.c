#include "train/start/hugging_face.h"

#include "base/strings.h"
#include "checkpoints/discovery.h"
#include "checkpoints/hugging_face/assets.h"
#include "checkpoints/hugging_face/config.h"
#include "checkpoints/hugging_face/hub.h"
#include "checkpoints/hugging_face/safetensors.h"
#include "data/dataset.h"
#include "io/files.h"
#include "options/options.h"

#include <fnmatch.h>
#include <string.h>

/* Rejects values outside the ranges of the `model` keys, by parsing each as if the config file
 * `path` had set it. */
static void check_bounds(const Config *config, const char *path) {
    Config scratch = {};
    NodePool pool = {};
    for (const Option *option = OPTIONS; option->key; option++) {
        char *text = format_option_value(option, config);
        const YamlNode *node = parse_yaml(&pool, text, strlen(text), path, true);
        if (is_option_in_section(option, "model") && node->kind != NODE_NULL)
            option_read(option, &scratch, node);
        free(text);
    }
    node_pool_free(&pool);
    config_free(&scratch);
}

/* Returns longship config text with the model's shape, and sets model->tokenizer. `name` is the
 * value of model.from. */
static char *convert_hf_config(CheckpointSource *model, const char *path, const char *name) {
    Config config = config_parse("", "model");
    HfModel hf_model = {.shape = config.model.shape};
    hf_config_read(&hf_model, file_set_get(&model->hf_assets, MODEL_CONFIG_FILE), path);
    /* The weights determine these. Without weights they stay unset, to follow overrides of
     * model.heads and model.dim. */
    ModelConfig *shape = &hf_model.shape;
    if (model->checkpoint && !shape->kv_head_count)
        shape->kv_head_count = shape->head_count;
    if (model->checkpoint && !shape->head_dim)
        shape->head_dim = shape->dim / shape->head_count;

    config.model.shape = hf_model.shape;
    config.model.max_length = hf_model.max_length;
    config.model.init_std = hf_model.init_std;
    config.train.precision = PRECISION_BF16; /* `eval` then uses bf16 where the hardware has it */
    if (hf_model.reads_bytes)
        config.data.tokenizer = duplicate_string(BYTES_TOKENIZER);
    else if (has_tokenizer_files(&model->hf_assets))
        config.data.tokenizer = duplicate_string(name);
    model->tokenizer = (TokenizerRecord){.label = duplicate_string(config.data.tokenizer),
                                         .files = file_set_copy(&model->hf_assets)};
    check_bounds(&config, path);
    char *text = format_config(&config);
    config_free(&config);
    return text;
}

static CheckpointSource read_model_directory(const char *directory, const char *name) {
    char *path = format_string("%s/%s", directory, MODEL_CONFIG_FILE);
    if (get_path_kind(path, nullptr) == PATH_ABSENT)
        raise_input_error("%s has safetensors, but no config.json: fetch it too", directory);
    check_file_size(path, MAX_HF_CONFIG_BYTES);
    CheckpointSource model = {.checkpoint = duplicate_string(directory),
                              .hf_assets = hf_assets_read(directory)};
    model.info.config = convert_hf_config(&model, path, name);
    free(path);
    return model;
}

static CheckpointSource read_model_config(const char *path) {
    if (fnmatch("*.@(safetensors|bin|gguf)", path, FNM_EXTMATCH) == 0)
        raise_input_error(
            "%s is a file of weights: name the model's directory, with its config.json", path);
    check_file_size(path, MAX_HF_CONFIG_BYTES);
    CheckpointSource model = {};
    file_set_put(&model.hf_assets, MODEL_CONFIG_FILE, read_small_file(path));
    model.info.config = convert_hf_config(&model, path, path);
    return model;
}

static bool has_model_files(const char *directory) {
    return get_path_kind(directory, MODEL_CONFIG_FILE) != PATH_ABSENT ||
           get_path_kind(directory, SINGLE_FILE) != PATH_ABSENT ||
           get_path_kind(directory, SHARD_INDEX) != PATH_ABSENT;
}

/* A checkpoint's index.h5 and a run's config.yaml are rejected elsewhere, with specific advice. */
static bool may_be_config_json(const char *path) {
    return get_path_kind(path, ".") != PATH_DIRECTORY &&
           fnmatch("*.@(h5|yaml)", path, FNM_EXTMATCH) != 0;
}

CheckpointSource open_hf_model(const char *name) {
    char *path = find_hub_model(name);
    if (!path && is_hub_name(name))
        raise_input_error("cannot open the checkpoint %s: there is no such directory. If it is a "
                          "model on the Hugging Face hub, fetch it first: hf download %s (for a "
                          "plan, the path of its config.json is enough)",
                          name, name);
    /* `longship prepare` fetches only the tokenizer. */
    if (path && strcmp(path, name) != 0 && !has_model_files(path))
        raise_input_error(
            "the Hugging Face cache has some files of %s, but not the model. Fetch it: "
            "hf download %s",
            name, name);
    CheckpointSource model = {};
    if (path && !is_checkpoint_path(path)) {
        if (has_model_files(path))
            model = read_model_directory(path, name);
        else if (may_be_config_json(path))
            model = read_model_config(path);
    }
    model.is_hugging_face = model.info.config != nullptr;
    free(path);
    return model;
}
