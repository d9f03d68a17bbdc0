/* `longship export`: writes a checkpoint as a directory that transformers loads directly. */
#include "base/escape.h"
#include "base/strings.h"
#include "checkpoints/discovery.h"
#include "checkpoints/hugging_face/assets.h"
#include "checkpoints/hugging_face/tokenizer_export.h"
#include "checkpoints/hugging_face/tokenizer_merge.h"
#include "checkpoints/hugging_face/weights.h"
#include "cli/commands.h"
#include "options/config.h"
#include "train/start/tokenizer.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

static void check_tokenizer_size(const TokenizerRecord *tokenizer, bool counts_added_tokens,
                                 int64_t model_vocab_size) {
    VocabularySize size = get_vocabulary_size(tokenizer);
    int64_t id_count = counts_added_tokens ? size.id_count : size.base_count;
    if (id_count > model_vocab_size)
        raise_input_error("the tokenizer %s has %" PRId64 " ids, and the model only %" PRId64
                          ": name the tokenizer that its data was made with in --tokenizer",
                          tokenizer->label, id_count, model_vocab_size);
}

/* Compares `requested` with `record`, the tokenizer that the model was trained with. */
static TokenizerComparison compare_requested_tokenizer(const TokenizerRecord *record,
                                                       const TokenizerRecord *requested) {
    if (!is_bytes_tokenizer(record->label))
        return compare_tokenizers(record, requested);
    if (has_byte_ids(requested))
        return (TokenizerComparison){.relation = TOKENIZER_SUPERSET};
    return (TokenizerComparison){TOKENIZER_DIFFERENT, "the ids 0-255 of the second are not bytes"};
}

/* --tokenizer supplies the files, except for a chat template that shaped the training data. */
static void apply_requested_tokenizer(TokenizerRecord *record, const char *name,
                                      int64_t vocab_size) {
    TokenizerRecord requested = tokenizer_record_load(name);
    if (!has_tokenizer_files(&requested.files))
        raise_input_error(
            "--tokenizer %s: no tokenizer was found. Pass its directory or its tokenizer.json, "
            "or fetch a hub name first, with `hf download`",
            name);
    TokenizerComparison comparison = compare_requested_tokenizer(record, &requested);
    if (comparison.relation == TOKENIZER_DIFFERENT || comparison.relation == TOKENIZER_SUBSET)
        raise_input_error("the model was trained with the tokenizer \"%s\", which --tokenizer %s "
                          "contradicts: %s. Omit --tokenizer",
                          record->label, name, comparison.difference);
    check_tokenizer_size(&requested, comparison.relation == TOKENIZER_SUPERSET, vocab_size);
    tokenizer_record_override(record, &requested, comparison.relation);
    tokenizer_record_free(&requested);
}

/* Returns the checkpoint's tokenizer record. A record with only a label is resolved here, unless
 * `requested` names a tokenizer. */
static TokenizerRecord load_tokenizer(const char *checkpoint, const Config *config,
                                      const char *requested) {
    TokenizerRecord record = checkpoint_read_tokenizer(checkpoint, config->data.tokenizer);
    if (requested) {
        apply_requested_tokenizer(&record, requested, config->model.shape.vocab_size);
    } else if (is_bytes_tokenizer(record.label) && !has_tokenizer_files(&record.files)) {
        warn("the export has no tokenizer files, as the model reads bytes: feed it the id %d, and "
             "then the text's bytes as ids",
             BYTES_BEGIN);
    } else if (!has_tokenizer_files(&record.files)) {
        resolve_tokenizer_label(&record);
        check_tokenizer_size(&record, false, config->model.shape.vocab_size);
        if (!has_tokenizer_files(&record.files))
            warn("the export has no tokenizer files, as the run has none for its tokenizer (%s); "
                 "--tokenizer PATH adds them",
                 record.label ? record.label : "not stated");
    }
    return record;
}

/* Returns --max-length, or model.max_length if `requested` is 0. */
static int64_t choose_max_length(int64_t requested, const Config *config) {
    if (requested > INT32_MAX)
        raise_input_error("--max-length must be at most %d, not %" PRId64, INT32_MAX, requested);
    return requested ? requested : config->model.max_length;
}

/* Some loaders derive YaRN's factor from max_length. With llama3 scaling, published models use any
 * max_length. */
static void warn_about_yarn_length_mismatch(const HfModel *model) {
    const RopeConfig *rope = &model->shape.rope;
    int64_t yarn_length = llround(fmin(rope->factor * (double)rope->original_length, INT32_MAX));
    if (rope->scaling == SCALING_YARN && model->max_length != yarn_length)
        warn("the exported context of %" PRId64 " tokens is not model.rope's factor x "
             "original_length: to export that, pass --max-length %" PRId64,
             model->max_length, yarn_length);
}

/* Returns --dtype, else the imported model's dtype, else train.precision. */
static NumberFormat choose_number_format(const char *requested, const json_t *imported_config,
                                         const Config *config) {
    if (requested && find_number_format(requested) == NUMBER_FORMAT_COUNT)
        raise_input_error("--dtype must be bf16, fp16 or fp32, not \"%s\"", requested);
    const char *key = json_get_optional(imported_config, "dtype") ? "dtype" : "torch_dtype";
    NumberFormat format = find_number_format(
        requested ? requested : json_get_string(json_get_optional(imported_config, key)));
    if (format != NUMBER_FORMAT_COUNT)
        return format;
    return config->train.precision == PRECISION_BF16 ? FORMAT_BF16 : FORMAT_FP32;
}

static void export_checkpoint(const char *checkpoint, const Config *config,
                              const Arguments *arguments) {
    HfModel model = {.shape = config->model.shape,
                     .max_length = choose_max_length(arguments->max_length, config),
                     .reads_bytes = is_bytes_tokenizer(config->data.tokenizer)};
    if (get_hf_export_unsupported_reason(&model.shape))
        raise_input_error("%s cannot be exported, as it fits no Hugging Face type: %s", checkpoint,
                          get_hf_export_unsupported_reason(&model.shape));
    FileSet hf_assets = checkpoint_read_hf_assets(checkpoint);
    FileBuffer config_json = file_set_get(&hf_assets, MODEL_CONFIG_FILE);
    json_t *imported_config = config_json.data ? json_parse(config_json, checkpoint) : nullptr;
    const HfType *type = choose_hf_type(
        &model.shape, json_get_string(json_get_optional(imported_config, "model_type")));
    NumberFormat format = choose_number_format(arguments->dtype, imported_config, config);

    TokenizerRecord tokenizer = load_tokenizer(checkpoint, config, arguments->tokenizer);
    FileSet files = make_export_files(&model, type, format, &tokenizer);

    int64_t bytes =
        hf_export(&(HfExportOptions){.checkpoint = checkpoint,
                                     .output_directory = arguments->output_directory,
                                     .type = type,
                                     .format = format,
                                     .shard_bytes = llround(fmin(arguments->shard_gb, 1e9) * 1e9),
                                     .hf_assets = &files,
                                     .force = arguments->force});
    printf("exported %s to %s: %s, %s of %s, a context of %" PRId64 " tokens\n",
           escape_string(checkpoint).text, escape_string(arguments->output_directory).text,
           type->name, format_bytes(bytes).text, get_number_format_info(format).name,
           model.max_length);
    warn_about_yarn_length_mismatch(&model);
    json_decref(imported_config);
    file_set_free(&files);
    tokenizer_record_free(&tokenizer);
    file_set_free(&hf_assets);
}

int run_export_command(World *world, const Arguments *arguments) {
    if (world->size > 1)
        raise_input_error("export runs as one process, whatever mesh saved the checkpoint: start "
                          "it without mpirun");
    char *checkpoint = resolve_checkpoint_path(arguments->path, nullptr);
    CheckpointInfo info = checkpoint_read_info(checkpoint);
    Config config = config_parse(info.config, checkpoint);
    export_checkpoint(checkpoint, &config, arguments);
    config_free(&config);
    checkpoint_info_free(&info);
    free(checkpoint);
    return 0;
}
