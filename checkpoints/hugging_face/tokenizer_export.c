#include "checkpoints/hugging_face/tokenizer_export.h"

#include "base/strings.h"
#include "checkpoints/hugging_face/tokenizer_comparison.h"
#include "checkpoints/hugging_face/tokenizer_settings.h"
#include "io/json_build.h"

#include <string.h>

/* It takes every rule from tokenizer.json, in transformers 4 and 5. */
#define GENERIC_CLASS "PreTrainedTokenizerFast"

static bool is_equal(const char *first, const char *second) { return strcmp(first, second) == 0; }

static bool is_class(const char *name, const char *class) {
    size_t length = strlen(class);
    return strncmp(name, class, length) == 0 && (!name[length] || is_equal(name + length, "Fast"));
}

/* The class that AutoTokenizer of transformers 5 uses beside a config.json of `model_type`. */
static const char *get_loaded_class(const json_t *settings, const char *declared,
                                    const char *model_type) {
    if (is_class(declared, "PreTrainedTokenizer") || is_class(declared, "TokenizersBackend"))
        declared = GENERIC_CLASS;
    if (*declared && json_get_optional(settings, "auto_map"))
        return declared;
    bool is_qwen = strncmp(model_type, "qwen2", 5) == 0 || strncmp(model_type, "qwen3", 5) == 0;
    if (is_equal(model_type, "qwen2") || (is_qwen && !*declared))
        return is_class(declared, "Qwen2Tokenizer") ? declared : "Qwen2Tokenizer";
    if (!*declared || is_equal(model_type, "mistral") || is_equal(model_type, "mixtral"))
        return GENERIC_CLASS;
    return declared;
}

static bool is_byte_level(const FileSet *files) {
    json_t *tokenizer = parse_settings(files, TOKENIZER_FILE);
    const char *decoder =
        json_get_string(json_get_optional(json_get_optional(tokenizer, "decoder"), "type"));
    bool result = is_equal(decoder, "ByteLevel");
    json_decref(tokenizer);
    return result;
}

/* A model type overrides the declared class, unless the tokenizer has an auto_map. The module that
 * this names is imported only with trust_remote_code=True. */
static void pin_class(FileSet *files, const char *class) {
    char *module = format_string("from transformers import %s\n\n\nclass ExportedTokenizer(%s):\n"
                                 "    pass\n",
                                 class, class);
    file_set_put(files, TOKENIZER_MODULE ".py", (FileBuffer){module, (int64_t)strlen(module)});
    set_setting(files, TOKENIZER_CONFIG_FILE, "auto_map",
                json_pack("{s[ns]}", "AutoTokenizer", TOKENIZER_MODULE ".ExportedTokenizer"));
}

static bool is_identifier(const char *name) {
    return !name[strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_")];
}

/* `files` still hold the config.json from the tokenizer's directory, if there was one. */
static void keep_tokenizer_class(FileSet *files, const char *exported_type) {
    if (!file_set_get(files, TOKENIZER_FILE).data)
        return;
    json_t *settings = parse_settings(files, TOKENIZER_CONFIG_FILE);
    json_t *config = parse_settings(files, MODEL_CONFIG_FILE);
    const char *declared = json_get_string(json_get_optional(settings, "tokenizer_class"));
    const char *expected = get_loaded_class(
        settings,
        *declared ? declared : json_get_string(json_get_optional(config, "tokenizer_class")),
        json_get_string(json_get_optional(config, "model_type")));
    /* transformers does not apply Llama's class to a byte-level tokenizer, and warns. */
    if (!is_identifier(expected) || (is_class(expected, "LlamaTokenizer") && is_byte_level(files)))
        expected = GENERIC_CLASS;
    if (!is_equal(get_loaded_class(settings, declared, exported_type), expected)) {
        set_setting(files, TOKENIZER_CONFIG_FILE, "tokenizer_class", json_string(expected));
        if (!is_equal(get_loaded_class(settings, expected, exported_type), expected))
            pin_class(files, expected);
    }
    json_decref(config);
    json_decref(settings);
}

static void raise_max_length(FileSet *files, int64_t length) {
    json_t *settings = parse_settings(files, TOKENIZER_CONFIG_FILE);
    double configured_length = json_number_value(json_get_optional(settings, "model_max_length"));
    if (configured_length > 0 && configured_length < (double)length)
        set_setting(files, TOKENIZER_CONFIG_FILE, "model_max_length", json_integer(length));
    json_decref(settings);
}

/* The id of the eos_token that the tokenizer's settings name, or -1. */
static int64_t find_end_token(const TokenizerRecord *tokenizer) {
    static const char *const names[] = {TOKENIZER_CONFIG_FILE, "special_tokens_map.json"};
    int64_t id = -1;
    for (int i = 0; id < 0 && i < COUNT_OF(names); i++) {
        json_t *settings = parse_settings(&tokenizer->files, names[i]);
        json_t *token = json_get_optional(settings, "eos_token");
        if (token)
            id = find_token_id(tokenizer, json_get_string(json_is_object(token)
                                                              ? json_get_optional(token, "content")
                                                              : token));
        json_decref(settings);
    }
    return id;
}

/* The value of eos_token_id: the tokens that ended training targets, with those that the
 * configs name. Null if the configs' own value is all that is known. */
static json_t *make_stop_tokens(const HfModel *model, const TokenizerRecord *tokenizer) {
    TokenizerRecord trained = {}, configured = {};
    tokenizer_record_add_stop_tokens(&trained, tokenizer);
    add_configured_stop_tokens(&configured, tokenizer);
    if (model->reads_bytes)
        tokenizer_record_add_stop_token(&configured, BYTES_END);
    int64_t end_token =
        trained.stop_token_count || configured.stop_token_count ? -1 : find_end_token(tokenizer);
    if (end_token >= 0)
        tokenizer_record_add_stop_token(&trained, end_token);
    if (trained.stop_token_count > 0)
        tokenizer_record_add_stop_tokens(&trained, &configured);

    json_t *ids = json_array();
    for (int64_t i = 0; i < trained.stop_token_count; i++)
        if (trained.stop_token_ids[i] < model->shape.vocab_size)
            json_push(ids, json_integer(trained.stop_token_ids[i]));
    json_t *value = json_incref(json_array_size(ids) > 1 ? ids : json_array_get(ids, 0));
    json_decref(ids);
    tokenizer_record_free(&trained);
    tokenizer_record_free(&configured);
    return value;
}

FileSet make_export_files(const HfModel *model, const HfType *type, NumberFormat format,
                          const TokenizerRecord *tokenizer) {
    FileSet files = file_set_copy(&tokenizer->files);
    keep_tokenizer_class(&files, type->name);
    raise_max_length(&files, model->max_length);

    FileBuffer source = file_set_get(&files, MODEL_CONFIG_FILE);
    json_t *token_ids =
        source.data ? json_parse(source, "the config.json beside the tokenizer") : json_object();
    if (model->reads_bytes)
        REQUIRE(json_object_clear(token_ids) == 0);
    json_t *stop_tokens = make_stop_tokens(model, tokenizer);
    if (stop_tokens) {
        json_set(token_ids, "{sO}", "eos_token_id", stop_tokens);
        /* generate reads this file alone, where it exists. */
        set_setting(&files, GENERATION_CONFIG_FILE, "eos_token_id", stop_tokens);
    }
    file_set_put(&files, MODEL_CONFIG_FILE, hf_config_write(model, type, format, token_ids));
    json_decref(token_ids);
    return files;
}
