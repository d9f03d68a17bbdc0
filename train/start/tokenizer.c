#include "train/start/tokenizer.h"

#include "base/strings.h"
#include "checkpoints/hugging_face/assets.h"
#include "checkpoints/hugging_face/tokenizer_merge.h"
#include "options/options.h"
#include "train/start/data_files.h"
#include "train/start/data_tokenizer.h"

#include <string.h>

void resolve_tokenizer_label(TokenizerRecord *record) {
    if (!record->label || has_tokenizer_files(&record->files))
        return;
    TokenizerRecord found = tokenizer_record_load(record->label);
    tokenizer_record_merge(record, &found, TOKENIZER_UNKNOWN);
    tokenizer_record_free(&found);
}

static bool is_known(const TokenizerRecord *record) {
    return record->label || has_tokenizer_files(&record->files);
}

/* Tokenizers that cannot be compared count as different, unless `model` has tokenizer files. */
static TokenizerComparison compare_with_model(const TokenizerRecord *model,
                                              const TokenizerRecord *other) {
    if (!is_known(model) || !is_known(other))
        return (TokenizerComparison){.relation = TOKENIZER_UNKNOWN};
    TokenizerComparison comparison = compare_tokenizers(model, other);
    if (comparison.relation == TOKENIZER_UNKNOWN && !has_tokenizer_files(&model->files))
        comparison.relation = TOKENIZER_DIFFERENT;
    return comparison;
}

static void set_label(TokenizerRecord *record, const char *label) {
    free(record->label);
    record->label = duplicate_string(label);
}

/* Applies a data.tokenizer that is not the model's label. */
static void apply_chosen_tokenizer(TokenizerRecord *record, const TokenizerQuery *query,
                                   const CheckpointSource *weights, TokenizerPolicy policy) {
    TokenizerRecord chosen = find_labelled_tokenizer(query, query->chosen_label);
    TokenizerComparison comparison = compare_with_model(record, &chosen);
    if (comparison.relation == TOKENIZER_DIFFERENT) {
        if (!policy.can_replace)
            raise_input_error(
                "%s has the tokenizer \"%s\", but data.tokenizer is \"%s\": %s%s",
                weights->checkpoint, record->label, chosen.label, comparison.difference,
                policy.is_resume ? ". To change it, put data.tokenizer in run.allow_changes" : "");
        tokenizer_record_free(record);
    }
    tokenizer_record_merge(record, &chosen,
                           is_known(record) ? comparison.relation : TOKENIZER_SAME);
    set_label(record, chosen.label);
    tokenizer_record_free(&chosen);
}

static void apply_data_tokenizer(TokenizerRecord *record, const TokenizerQuery *query,
                                 const CheckpointSource *weights) {
    DataTokenizer data = find_data_tokenizer(query);
    TokenizerComparison comparison = compare_with_model(record, &data.record);
    if (comparison.relation == TOKENIZER_DIFFERENT)
        raise_input_error(
            "%s: %s has the tokenizer \"%s\", but the model's is \"%s\" (from %s): with the "
            "model's as the first, %s. Make its tokens with `longship prepare` and the model's "
            "tokenizer, or give the model a new one under a new name in data.tokenizer",
            data.key, data.path, data.record.label ? data.record.label : "not stated",
            record->label, weights->checkpoint ? weights->checkpoint : "data.tokenizer",
            comparison.difference);
    if (comparison.relation == TOKENIZER_UNKNOWN && is_known(record) && is_known(&data.record))
        warn("the data's tokenizer \"%s\" is taken to be the model's, \"%s\": %s",
             data.record.label ? data.record.label : "not stated", record->label,
             comparison.difference);
    /* A model.from without weights does not determine the data's special tokens. */
    if (!weights->checkpoint && !is_known(record) && is_known(&data.record))
        file_set_free(&record->files);
    if (data.is_trained_on || !data.path)
        tokenizer_record_merge(record, &data.record, comparison.relation);
    tokenizer_record_free(&data.record);
}

static bool has_same_train_files(const DataSources *sources, const CheckpointSource *weights) {
    char *changes = find_corpus_changes(&weights->corpus, &sources->record);
    bool is_same = !changes;
    free(changes);
    return is_same;
}

static TokenizerQuery make_query(const Config *config, const DataSources *sources,
                                 const TokenizerRecord *model) {
    bool is_given = is_option_given(option_find("data.tokenizer"), config);
    return (TokenizerQuery){.datasets = sources->datasets,
                            .train_count = sources->train_count,
                            .count = sources->count,
                            .model = model,
                            .model_vocab = config->model.shape.vocab_size,
                            .chosen_label = is_given ? config->data.tokenizer : nullptr};
}

void check_data_tokenizer(const Config *config, const DataSources *sources) {
    const TokenizerRecord no_model = {};
    TokenizerQuery query = make_query(config, sources, &no_model);
    DataTokenizer data = find_data_tokenizer(&query);
    tokenizer_record_free(&data.record);
}

static TokenizerRecord build_record(const Config *config, const DataSources *sources,
                                    const CheckpointSource *weights, TokenizerPolicy policy) {
    TokenizerRecord record = tokenizer_record_copy(&weights->tokenizer);
    resolve_tokenizer_label(&record);
    TokenizerQuery query = make_query(config, sources, &record);
    /* An evaluation of a release 1.0 run reads that run's files, even text mixed with token ids. */
    bool has_run_files = policy.is_resume || sources->record.rules & RULE_READS_EVERY_FILE;
    query.is_train_accepted = has_run_files && has_same_train_files(sources, weights);
    query.is_valid_accepted =
        policy.is_resume && is_option_equal(option_find("data.valid"), config, &weights->config);
    if (query.chosen_label && !(record.label && strcmp(record.label, query.chosen_label) == 0))
        apply_chosen_tokenizer(&record, &query, weights, policy);
    apply_data_tokenizer(&record, &query, weights);
    infer_stop_tokens(&record, &query);
    if (config->data.tokenizer)
        set_label(&record, config->data.tokenizer);
    return record;
}

TokenizerRecord resolve_run_tokenizer(World *world, const Config *config,
                                      const DataSources *sources, const CheckpointSource *weights,
                                      TokenizerPolicy policy) {
    TokenizerRecord record =
        world->rank == 0 ? build_record(config, sources, weights, policy) : (TokenizerRecord){};
    /* Otherwise another rank could report an id out of range before rank 0 reports its cause. */
    world_barrier(world);
    return record;
}
