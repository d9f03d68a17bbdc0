/* `longship inspect`: describes a checkpoint or a dataset. One report is built, and printed as JSON
 * or as text. */
#include "base/escape.h"
#include "base/strings.h"
#include "checkpoints/checkpoint.h"
#include "checkpoints/discovery.h"
#include "checkpoints/hugging_face/hub.h"
#include "checkpoints/hugging_face/safetensors.h"
#include "checkpoints/hugging_face/tokenizer_settings.h"
#include "cli/commands.h"
#include "cli/show_documents.h"
#include "data/file_format.h"
#include "io/files.h"
#include "io/hdf5_reader.h"
#include "io/json_build.h"
#include "options/options.h"
#include "train/run/metrics.h"
#include "train/start/data_tokenizer.h"

#include <stdio.h>
#include <string.h>

static json_t *build_rope_report(const Config *config) {
    const RopeConfig *rope = &config->model.shape.rope;
    char *scaling = format_option_value(option_find("model.rope.scaling"), config);
    json_t *report = json_object();
    json_put(report, "theta", json_make_number(rope->theta));
    json_put(report, "scaling", json_make_string(scaling));
    json_put(report, "factor", json_make_number(rope->factor));
    json_put(report, "original_length",
             rope->original_length ? json_integer(rope->original_length) : json_null());
    free(scaling);
    return report;
}

static json_t *build_model_report(const Config *config) {
    const ModelConfig *shape = &config->model.shape;
    json_t *model = json_object();
    json_put(model, "layers", json_integer(shape->layer_count));
    json_put(model, "dim", json_integer(shape->dim));
    json_put(model, "heads", json_integer(shape->head_count));
    json_put(model, "kv_heads", json_integer(shape->kv_head_count));
    json_put(model, "head_dim", json_integer(shape->head_dim));
    json_put(model, "ffn_dim", json_integer(shape->ffn_dim));
    json_put(model, "vocab", json_integer(shape->vocab_size));
    json_put(model, "max_length", json_integer(config->model.max_length));
    json_put(model, "window", json_integer(shape->window));
    json_put(model, "experts", json_integer(shape->moe.expert_count));
    json_put(model, "rope", build_rope_report(config));
    json_put(model, "tie_embeddings", json_boolean(shape->tie_embeddings));
    json_put(model, "tokenizer", json_make_string(config->data.tokenizer));
    return model;
}

/* The parallel degrees in the config of the job that saved the checkpoint. */
static json_t *build_parallel_report(const ParallelConfig *parallel) {
    json_t *report = json_object();
    json_put(report, "tp", json_integer(parallel->tp));
    json_put(report, "cp", json_integer(parallel->cp));
    json_put(report, "pp", json_integer(parallel->pp));
    json_put(report, "dp", parallel->dp ? json_integer(parallel->dp) : json_null());
    json_put(report, "ep", json_integer(parallel->ep));
    return report;
}

/* Reads the losses at `step` from the run's metrics, since a checkpoint does not store them. */
static void put_losses(json_t *report, const char *checkpoint_directory, int64_t step) {
    static const char *const keys[] = {"loss", "valid_loss"};
    char *run_directory = get_run_directory_of_checkpoint(checkpoint_directory);
    json_t *metrics = run_directory ? metrics_find(run_directory, step) : nullptr;
    for (int i = 0; i < COUNT_OF(keys); i++) {
        json_t *loss = json_object_get(metrics, keys[i]);
        json_put(report, keys[i], json_is_number(loss) ? json_incref(loss) : json_null());
    }
    json_decref(metrics);
    free(run_directory);
}

/* Returns each tensor's shape, by name. `parameter_count` += their elements. */
static json_t *build_tensors_report(const char *checkpoint_directory, int64_t *parameter_count) {
    int64_t count = 0;
    TensorShape *shapes = checkpoint_read_shapes(checkpoint_directory, &count);
    json_t *tensors = json_object();
    for (const TensorShape *shape = shapes; shape < shapes + count; shape++) {
        json_t *sizes = json_array();
        json_push(sizes, json_integer(shape->rows));
        if (shape->dimension_count == 2)
            json_push(sizes, json_integer(shape->cols));
        json_put(tensors, shape->name, sizes);
        *parameter_count += shape->rows * shape->cols;
    }
    free(shapes);
    return tensors;
}

/* Returns the keys of `object` joined by commas, or JSON null if there are none. */
static json_t *join_keys(json_t *object) {
    char *text = nullptr;
    const char *key = nullptr;
    json_t *value = nullptr;
    json_object_foreach (object, key, value)
        append_string(&text, "%s%s", text ? ", " : "", key);
    json_t *result = json_make_string(text);
    free(text);
    return result;
}

/* Adds nothing for a record that has only a label. */
static void put_tokenizer_record(json_t *report, const TokenizerRecord *record) {
    if (!record->digest && !record->files.count && !record->stop_token_count)
        return;
    json_t *object = json_object(), *ids = json_array();
    json_t *templates = get_chat_templates(&record->files);
    for (int64_t i = 0; i < record->stop_token_count; i++)
        json_push(ids, json_integer(record->stop_token_ids[i]));
    json_put(object, "digest", json_make_string(record->digest));
    json_put(object, "has_tokenizer_files", json_boolean(has_tokenizer_files(&record->files)));
    json_put(object, "chat_templates", join_keys(templates));
    json_put(object, "has_conversations", json_boolean(record->has_conversations));
    json_put(object, "stop_token_ids", ids);
    json_put(report, "tokenizer_record", object);
    json_decref(templates);
}

static void verify_checkpoint(const char *checkpoint_directory) {
    /* In an index with no integrity header, the assets are validated only by reading them. */
    FileSet hf_assets = checkpoint_read_hf_assets(checkpoint_directory);
    file_set_free(&hf_assets);
    char *corruption_error = checkpoint_verify(checkpoint_directory, 0, 1, false);
    if (corruption_error)
        reject_corrupt_checkpoint(corruption_error);
}

static json_t *build_checkpoint_report(const char *path, bool verify) {
    char *checkpoint_directory = resolve_checkpoint_path(path, nullptr);
    CheckpointInfo info = checkpoint_read_info(checkpoint_directory);
    if (verify)
        verify_checkpoint(checkpoint_directory);
    Config config = config_parse(info.config, checkpoint_directory);
    int64_t parameter_count = 0;
    json_t *tensors = build_tensors_report(checkpoint_directory, &parameter_count),
           *report = json_object();
    json_put(report, "checkpoint", json_make_string(checkpoint_directory));
    json_put(report, "step", json_integer(info.state.step));
    json_put(report, "total_steps", json_integer(info.total_steps));
    json_put(report, "finished", json_boolean(info.is_finished));
    json_put(report, "marked", json_boolean(info.keep_forever));
    json_put(report, "tokens", json_integer(info.state.token_count));
    put_losses(report, checkpoint_directory, info.state.step);
    json_put(report, "parameters", json_integer(parameter_count));
    json_put(report, "parallel", build_parallel_report(&config.parallel));
    json_put(report, "model", build_model_report(&config));
    TokenizerRecord tokenizer =
        checkpoint_read_tokenizer(checkpoint_directory, config.data.tokenizer);
    put_tokenizer_record(report, &tokenizer);
    tokenizer_record_free(&tokenizer);
    json_put(report, "tensors", tensors);
    config_free(&config);
    checkpoint_info_free(&info);
    free(checkpoint_directory);
    return report;
}

static void increment_count(json_t *counts, const char *key) {
    json_put(counts, key, json_integer(json_integer_value(json_object_get(counts, key)) + 1));
}

/* Adds the count of token files for each `split` attribute, if any file has one. */
static void put_splits(json_t *report, const Dataset *dataset) {
    json_t *splits = json_object();
    for (int64_t index = 0; index < dataset_get_summary(dataset).file_count; index++) {
        if (strcmp(dataset_get_file(dataset, index).format_name, TOKEN_FILE_FORMAT.name) != 0)
            continue;
        Hdf5Reader file = hdf5_reader_open(dataset_get_file(dataset, index).path);
        char *split = hdf5_read_string_attribute(&file, "split");
        if (split)
            increment_count(splits, escape_string(split).text);
        free(split);
        hdf5_reader_close(&file);
    }
    if (json_object_size(splits) > 0)
        json_put(report, "splits", json_incref(splits));
    json_decref(splits);
}

/* Returns the file count for each format name. */
static json_t *count_files_by_format(const Dataset *dataset) {
    json_t *counts = json_object();
    for (int64_t file = 0; file < dataset_get_summary(dataset).file_count; file++)
        increment_count(counts, dataset_get_file(dataset, file).format_name);
    return counts;
}

/* Returns the document count for lengths of 0-1 tokens, 2-3, 4-7 and so on. */
static json_t *build_length_histogram(const Dataset *dataset) {
    int64_t counts[63] = {}, documents = dataset_get_summary(dataset).document_count;
    for (int64_t document = 0; document < documents; document++)
        counts[63 -
               __builtin_clzll((uint64_t)dataset_get_document_length(dataset, document) | 1)]++;
    json_t *lengths = json_object();
    for (int bin = 0; bin < COUNT_OF(counts); bin++) {
        if (counts[bin] == 0)
            continue;
        char *range = format_string("%llu-%llu", bin ? 1ULL << bin : 0, (2ULL << bin) - 1);
        json_put(lengths, range, json_integer(counts[bin]));
        free(range);
    }
    return lengths;
}

/* Rejects a Hugging Face model, or a parent of runs or checkpoints. Opened as a text dataset,
 * either would fail with a misleading error about a binary file. */
static void reject_non_dataset_directory(const char *path) {
    char *model = find_hub_model(path);
    if (model && (get_path_kind(model, SINGLE_FILE) != PATH_ABSENT ||
                  get_path_kind(model, SHARD_INDEX) != PATH_ABSENT))
        raise_input_error(
            "%s is a Hugging Face model, and inspect takes a checkpoint or a dataset: its "
            "shape is in %s/config.json, and `longship eval` takes it as --checkpoint",
            path, model);
    free(model);
    StringList names = list_directory(path);
    for (int i = 0; i < names.count; i++) {
        char *entry_path = format_string("%s/%s", path, names.items[i]);
        if (get_path_kind(entry_path, nullptr) == PATH_DIRECTORY && is_checkpoint_path(entry_path))
            raise_input_error("%s contains runs or checkpoints: name one, such as %s", path,
                              entry_path);
        free(entry_path);
    }
    string_list_free(&names);
}

/* `documents` = the decoded documents if --show is set; otherwise it is unchanged. */
static json_t *build_dataset_report(const Arguments *arguments, json_t **documents) {
    const char *path = arguments->path;
    reject_non_dataset_directory(path);
    char *paths[] = {duplicate_string(path)};
    Dataset *dataset = dataset_open("inspect", paths, 1);
    DatasetSummary summary = dataset_get_summary(dataset);
    DataTokenizer tokenizer = find_data_tokenizer(&(TokenizerQuery){
        .datasets = &dataset, .train_count = 1, .count = 1, .model = &(TokenizerRecord){}});
    if (arguments->verify) {
        dataset_set_vocab_size(dataset, summary.vocab_size ? summary.vocab_size : INT32_MAX);
        dataset_verify(dataset);
    }
    json_t *report = json_object();
    json_put(report, "dataset", json_make_string(path));
    json_put(report, "files", json_integer(summary.file_count));
    json_put(report, "documents", json_integer(summary.document_count));
    json_put(report, "tokens", json_integer(summary.token_count));
    json_put(report, "pairs", json_integer(summary.pair_count));
    json_put(report, "longest", json_integer(summary.max_document_length));
    json_put(report, "vocab", summary.vocab_size ? json_integer(summary.vocab_size) : json_null());
    json_put(report, "tokenizer", json_make_string(summary.tokenizer));
    put_tokenizer_record(report, &tokenizer.record);
    json_put(report, "loss_mask", json_boolean(summary.has_loss_mask));
    json_put(report, "kinds", count_files_by_format(dataset));
    put_splits(report, dataset);
    json_put(report, "lengths", build_length_histogram(dataset));
    if (arguments->show_count > 0)
        *documents =
            decode_documents(dataset, &tokenizer.record, arguments->show_count, arguments->json);
    tokenizer_record_free(&tokenizer.record);
    dataset_close(dataset);
    free(paths[0]);
    return report;
}

static void print_value(const json_t *value, const char *separator) {
    if (json_is_array(value))
        for (size_t i = 0; i < json_array_size(value); i++)
            printf("%s%" JSON_INTEGER_FORMAT, i ? separator : "",
                   json_integer_value(json_array_get(value, i)));
    else if (json_is_integer(value))
        printf("%" JSON_INTEGER_FORMAT, json_integer_value(value));
    else if (json_is_real(value))
        printf("%.10g", json_real_value(value));
    else if (json_is_string(value))
        printf("%s", escape_string(json_string_value(value)).text);
    else
        printf("%s", json_is_null(value) ? "not stated" : json_is_true(value) ? "yes" : "no");
}

static void print_report(json_t *report, int indent) {
    const char *key;
    json_t *value;
    int width = 0;
    json_object_foreach (report, key, value) {
        width = cast_to_int(max64(width, (int64_t)strlen(key)));
    }
    json_object_foreach (report, key, value) {
        if (json_is_object(value)) {
            printf("%*s%s\n", indent, "", escape_string(key).text);
            print_report(value, indent + 2);
        } else {
            printf("%*s%-*s  ", indent, "", width, escape_string(key).text);
            print_value(value, strcmp(key, "stop_token_ids") == 0 ? ", " : " x ");
            printf("\n");
        }
    }
}

int run_inspect_command(World *world, const Arguments *arguments) {
    if (world->rank != 0)
        return 0;
    bool is_checkpoint = is_checkpoint_path(arguments->path);
    if (is_checkpoint && arguments->show_count > 0)
        raise_input_error("--show takes a dataset, and %s is a checkpoint", arguments->path);
    json_t *documents = nullptr;
    json_t *report = is_checkpoint ? build_checkpoint_report(arguments->path, arguments->verify)
                                   : build_dataset_report(arguments, &documents);
    /* In text output, "verified no" would read as a failure. */
    if (arguments->json || arguments->verify)
        json_put(report, "verified", json_boolean(arguments->verify));
    if (arguments->json) {
        if (documents)
            json_put(report, "shown", documents);
        json_print(report);
    } else {
        print_report(report, 0);
        print_documents(documents);
        json_decref(documents);
        json_decref(report);
    }
    return 0;
}
