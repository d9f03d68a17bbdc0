#include "train/start/data_tokenizer.h"

#include "base/heartbeat.h"
#include "base/strings.h"
#include "checkpoints/hugging_face/assets.h"
#include "checkpoints/hugging_face/tokenizer_merge.h"
#include "checkpoints/hugging_face/tokenizer_settings.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    Dataset *dataset;
    int64_t index;
    DatasetFile file;
    bool is_training;
} InputFile;

typedef struct {
    const TokenizerQuery *query;
    DataTokenizer result;
    json_t *visited;            /* the set of keys from make_visit_key */
    json_t *templates;          /* chat templates of the first file with conversations */
    const char *templates_path; /* the path of that file */
    InputFile unlabelled;       /* the first token file that declares no tokenizer */
    InputFile shard;            /* an llm.c shard, whose header identifies its vocabulary exactly */
} TokenizerScan;

static bool is_same_label(const char *first, const char *second) {
    return first && second && strcmp(first, second) == 0;
}

static const char *get_label(const TokenizerRecord *record) {
    return record->label ? record->label : "not stated";
}

static TokenizerRecord load_stored_record(InputFile input) {
    TokenizerRecord record = tokenizer_record_copy(input.file.tokenizer);
    record.files = dataset_read_tokenizer_files(input.dataset, input.index);
    return record;
}

/* A file that stores no tokenizer can be checked only by the vocabulary size that it declares. */
static void check_declared_vocab_size(const TokenizerQuery *query, InputFile input,
                                      const TokenizerRecord *tokenizer, int64_t max_vocab) {
    int64_t declared_size = input.file.vocab_size;
    if (!declared_size || query->chosen_label)
        return;
    VocabularySize size = get_vocabulary_size(tokenizer);
    if (size.id_count &&
        (declared_size < size.base_count || declared_size > max64(size.id_count, max_vocab)))
        raise_input_error(
            "%s: %s states a vocabulary of %" PRId64 ", but the tokenizer \"%s\" has %" PRId64
            " ids, so it did not make that file. Make the file again with `longship prepare`, "
            "or name its tokenizer in data.tokenizer",
            input.file.key, input.file.path, declared_size, get_label(tokenizer), size.id_count);
}

/* Loads the tokenizer files for a record that has only a label. If none are found and the model has
 * tokenizer files, clears the label, so that the model's tokenizer applies. */
static void resolve_label(const TokenizerQuery *query, InputFile input, TokenizerRecord *record) {
    const TokenizerRecord *model = query->model;
    bool has_model_files = has_tokenizer_files(&model->files);
    bool is_model_label = is_same_label(record->label, model->label);
    /* A model's record with no digest was itself resolved from this label, at its run's start. */
    if (!(is_model_label && has_model_files && !model->digest)) {
        TokenizerRecord found = tokenizer_record_load(record->label);
        file_set_free(&record->files);
        record->files = found.files;
        free(found.label);
    }
    if (has_tokenizer_files(&record->files)) {
        check_declared_vocab_size(query, input, record, INT64_MAX);
    } else if (has_model_files && is_model_label) {
        file_set_free(&record->files);
        record->files = file_set_copy(&model->files);
    } else if (has_model_files) {
        check_declared_vocab_size(query, input, model, query->model_vocab);
        warn("the data's tokenizer \"%s\" is taken to be the model's, \"%s\": %s stores no "
             "tokenizer to compare, as a file from `longship prepare` would",
             record->label, get_label(model), input.file.path);
        free(record->label);
        record->label = nullptr;
    }
}

static void check_templates(TokenizerScan *scan, InputFile input, const TokenizerRecord *record) {
    json_t *templates = get_chat_templates(&record->files);
    if (!scan->templates) {
        scan->templates = templates;
        scan->templates_path = input.file.path;
        return;
    }
    if (!json_equal(scan->templates, templates))
        raise_input_error(
            "%s: %s and %s hold conversations in different chat templates, and a model is "
            "exported with one: prepare both with the same --chat-template",
            input.file.key, scan->templates_path, input.file.path);
    json_decref(templates);
}

static void add_record(TokenizerScan *scan, InputFile input, const TokenizerRecord *record) {
    DataTokenizer *result = &scan->result;
    if (record->has_conversations)
        check_templates(scan, input, record);
    if (!result->path) {
        result->path = input.file.path;
        result->key = input.file.key;
        result->is_trained_on = input.is_training;
        tokenizer_record_merge(&result->record, record, TOKENIZER_UNKNOWN);
        return;
    }
    TokenizerComparison comparison = compare_tokenizers(&result->record, record);
    if (comparison.relation != TOKENIZER_SAME)
        raise_input_error(
            "%s: %s has the tokenizer \"%s\", but %s has the tokenizer \"%s\": %s. Prepare all "
            "of a run's files with one tokenizer",
            input.file.key, result->path, get_label(&result->record), input.file.path,
            get_label(record), comparison.difference);
    if (input.is_training)
        tokenizer_record_merge(&result->record, record, TOKENIZER_SAME);
}

/* Files with equal keys are checked once. The caller frees the result. */
static char *make_visit_key(InputFile input) {
    const TokenizerRecord *declared = input.file.tokenizer;
    return format_string("%d %d %" PRId64 " %s %s", declared->has_conversations,
                         is_bytes_tokenizer(declared->label), input.file.vocab_size,
                         declared->digest ? declared->digest : input.file.format_name,
                         declared->digest || !declared->label ? "" : declared->label);
}

static void visit_file(TokenizerScan *scan, InputFile input, bool is_accepted) {
    const TokenizerRecord *declared = input.file.tokenizer;
    if (input.is_training)
        tokenizer_record_add_stop_tokens(&scan->result.record, declared);
    if (is_accepted && !declared->digest)
        return;
    char *key = make_visit_key(input);
    bool is_visited = json_object_get(scan->visited, key);
    REQUIRE(json_object_set_new_nocheck(scan->visited, key, json_true()) == 0);
    free(key);
    if (is_visited)
        return;

    TokenizerRecord record = load_stored_record(input);
    bool has_files = has_tokenizer_files(&record.files);
    if (record.label && !has_files && !is_bytes_tokenizer(record.label))
        resolve_label(scan->query, input, &record);
    if (record.label || has_files)
        add_record(scan, input, &record);
    else if (input.file.vocab_size != BYTES_VOCAB && !scan->unlabelled.dataset)
        scan->unlabelled = input;
    if (strcmp(input.file.format_name, "llm.c") == 0)
        scan->shard = input;
    tokenizer_record_free(&record);
    record_heartbeat();
}

static void reject_mixed_text_and_ids(const TokenizerScan *scan) {
    DatasetFile ids = scan->unlabelled.file;
    if (!scan->unlabelled.dataset || !is_bytes_tokenizer(scan->result.record.label) ||
        (!ids.vocab_size && is_bytes_tokenizer(scan->query->chosen_label)))
        return;
    raise_input_error(
        "%s: %s is text, which has the tokenizer \"bytes\", but %s holds token ids (%s) that "
        "are not stated to be bytes. Name only one kind of file%s",
        ids.key, scan->result.path, ids.path, ids.format_name,
        ids.vocab_size ? "" : ", or set data.tokenizer=bytes if they are");
}

DataTokenizer find_data_tokenizer(const TokenizerQuery *query) {
    TokenizerScan scan = {.query = query, .visited = json_object()};
    for (int i = 0; i < query->count; i++) {
        Dataset *dataset = query->datasets[i];
        bool is_training = i < query->train_count;
        for (int64_t index = 0; index < dataset_get_summary(dataset).file_count; index++)
            visit_file(&scan,
                       (InputFile){dataset, index, dataset_get_file(dataset, index), is_training},
                       is_training ? query->is_train_accepted : query->is_valid_accepted);
    }
    reject_mixed_text_and_ids(&scan);
    if (scan.shard.dataset) {
        check_declared_vocab_size(query, scan.shard, query->model, 0);
        check_declared_vocab_size(query, scan.shard, &scan.result.record, 0);
    }
    json_decref(scan.visited);
    json_decref(scan.templates);
    return scan.result;
}

TokenizerRecord find_labelled_tokenizer(const TokenizerQuery *query, const char *label) {
    for (int i = 0; i < query->count; i++)
        for (int64_t index = 0; index < dataset_get_summary(query->datasets[i]).file_count;
             index++) {
            const TokenizerRecord *declared = dataset_get_file(query->datasets[i], index).tokenizer;
            if (declared->digest && is_same_label(declared->label, label))
                return (TokenizerRecord){
                    .label = duplicate_string(label),
                    .digest = duplicate_string(declared->digest),
                    .files = dataset_read_tokenizer_files(query->datasets[i], index)};
        }
    return tokenizer_record_load(label);
}

static bool needs_inferred_stop_tokens(const Dataset *dataset) {
    DatasetSummary summary = dataset_get_summary(dataset);
    for (int64_t index = 0; summary.has_loss_mask && index < summary.file_count; index++)
        if (!dataset_get_file(dataset, index).tokenizer->digest)
            return true;
    return false;
}

static void infer_from_dataset(TokenizerRecord *record, Dataset *dataset) {
    constexpr int64_t max_document_count = 64;
    constexpr int64_t max_length = 1 << 20;
    int64_t document_count = dataset_get_summary(dataset).document_count, candidate_count = 0;
    int32_t *ids = NEW(int32_t, max_length), candidates[MAX_STOP_TOKENS];
    bool *is_target = NEW(bool, max_length);
    for (int64_t document = 0; document < document_count;
         document += ceil_div(document_count, max_document_count)) {
        int64_t length = dataset_get_document_length(dataset, document);
        if (length > max_length)
            continue;
        dataset_read_document(dataset, document, ids, is_target);
        for (int64_t i = 0; i < length && candidate_count < MAX_STOP_TOKENS; i++)
            if (is_target[i] && (i + 1 == length || !is_target[i + 1]))
                candidates[candidate_count++] = ids[i];
    }
    add_special_stop_tokens(record, candidates, candidate_count);
    free(is_target);
    free(ids);
}

void infer_stop_tokens(TokenizerRecord *record, const TokenizerQuery *query) {
    for (int i = 0; has_tokenizer_files(&record->files) && i < query->train_count; i++)
        if (needs_inferred_stop_tokens(query->datasets[i]))
            infer_from_dataset(record, query->datasets[i]);
}
