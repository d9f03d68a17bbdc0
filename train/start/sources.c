#include "train/start/sources.h"

#include "base/bitset.h"
#include "base/heartbeat.h"
#include "base/strings.h"
#include "data/sampler.h"
#include "options/options.h"
#include "parallel/comm/consistency.h"
#include "train/start/data_files.h"

#include <inttypes.h>

double get_held_out_fraction(const Config *config) {
    return config->data.valid.count ? 0 : config->data.valid_fraction;
}

static void open_groups(DataSources *sources, World *world, const Config *config,
                        const char *option, PathGroups groups, PathFilter filter) {
    for (int i = 0; i < groups.count; i++) {
        const PathGroup *group = &groups.items[i];
        char *key =
            group->name ? format_string("%s.%s", option, group->name) : duplicate_string(option);
        sources->datasets[sources->count++] = dataset_open_collective(
            world, config->run.dir, key, group->paths.items, group->paths.count, filter);
        free(key);
    }
}

/* Long sequences of short documents do not extend a model's context, and the loss does not show
 * that. Within the model's existing context, packing them is ordinary fine-tuning. */
static void warn_of_short_documents(const DataSources *sources, const Config *config) {
    int64_t max_length = sources_get_summary(sources).max_document_length;
    /* Until the config is resolved, an unset model.max_length has the value of model.from. */
    bool extends_context =
        config->model.from && (is_option_given(option_find("model.max_length"), config) ||
                               config->data.seq_len > config->model.max_length);
    if (extends_context && config->data.document_mask && max_length <= config->data.seq_len / 2)
        warn("data.seq_len is %" PRId64 ", but the longest document in data.train has %" PRId64
             " tokens, so no context beyond that is trained",
             config->data.seq_len, max_length);
}

static PathFilter choose_path_filter(const Config *config, unsigned rules, bool is_training_data) {
    if (rules & RULE_READS_EVERY_FILE)
        return FILTER_NOTHING;
    if (!is_training_data)
        return FILTER_DOCUMENTATION;
    return config->data.valid_overlap == OVERLAP_KEEP ? FILTER_UNNAMED_VALIDATION_FILES
                                                      : FILTER_VALIDATION_FILES;
}

DataSources sources_open(World *world, const Config *config, bool is_training, unsigned rules) {
    PathGroups train = config->data.train, valid = config->data.valid;
    if (is_training && config->train.epochs && train.items[0].weight > 0)
        raise_input_error("%s: with weights in data.train each source has epochs of its own, so "
                          "set train.steps instead of train.epochs",
                          config->source);
    int capacity = train.count + valid.count;
    DataSources sources = {.datasets = NEW(Dataset *, capacity),
                           .scans = NEW(DocumentScan, capacity),
                           .not_trained = NEW(uint8_t *, capacity),
                           .not_validated = NEW(uint8_t *, capacity),
                           .record.rules = rules & RULE_READS_EVERY_FILE};
    if (is_training || !valid.count)
        open_groups(&sources, world, config, "data.train", train,
                    choose_path_filter(config, rules, true));
    sources.train_count = sources.count;
    open_groups(&sources, world, config, "data.valid", valid,
                choose_path_filter(config, rules, false));

    sources.record.files = format_data_file_list(sources.datasets, sources.train_count);
    check_rank_consistency(world, "data files", sources.record.files, SAME_DATA_ADVICE);
    char *valid_files = format_data_file_list(sources.datasets + sources.train_count, valid.count);
    check_rank_consistency(world, "validation files", valid_files, SAME_DATA_ADVICE);
    if (is_training && valid.count && config->data.valid_fraction > 0)
        warn("data.valid is set, so data.valid_fraction holds nothing out of data.train");
    if (is_training)
        warn_of_short_documents(&sources, config);
    free(valid_files);
    return sources;
}

DatasetSummary sources_get_summary(const DataSources *sources) {
    return summarize_datasets(sources->datasets,
                              sources->train_count ? sources->train_count : sources->count);
}

LoaderOptions get_training_options(const Config *config) {
    return (LoaderOptions){.seq_len = config->data.seq_len,
                           .packing = config->data.packing,
                           .shuffle = config->data.shuffle,
                           .seed = (uint64_t)config->train.seed,
                           .overlong = config->data.overlong,
                           .epoch_count = config->train.epochs};
}

uint64_t compute_source_fingerprint(const LoaderSource *source, const Config *config) {
    Sampler *sampler = sampler_open(source, get_training_options(config));
    uint64_t fingerprint = sampler_compute_fingerprint(sampler);
    sampler_close(sampler);
    return fingerprint;
}

LoaderSource get_training_source(const DataSources *sources, const Config *config, int index) {
    double weight = config->data.train.items[index].weight;
    return (LoaderSource){.dataset = sources->datasets[index],
                          .weight = weight > 0 ? weight : 1,
                          .excluded_documents = sources->not_trained[index],
                          .subset_description =
                              get_held_out_fraction(config) > 0
                                  ? " in what data.valid_fraction leaves for training"
                                  : nullptr,
                          .masked_documents = get_masked_documents(sources, index)};
}

const uint8_t *get_masked_documents(const DataSources *sources, int index) {
    return sources->record.rules & RULE_1_0_ROWS ? nullptr : sources->scans[index].masked_documents;
}

int64_t count_included_documents(const DataSources *sources, int index, const uint8_t *excluded) {
    const Dataset *dataset = sources->datasets[index];
    int64_t count = 0, document_count = dataset_get_summary(dataset).document_count;
    for (int64_t document = 0; document < document_count; document++)
        count += !bitset_has(excluded, document) &&
                 dataset_get_document_pairs(dataset, document).count > 0;
    record_heartbeat();
    return count;
}

void sources_read_valid_sets(const DataSources *sources, const World *world, const Config *config) {
    int64_t max_sequence_count = config->data.valid_rows > 0 ? config->data.valid_rows : INT64_MAX;
    PackedSequence sequence = packed_sequence_create(config->data.seq_len);
    for (const ValidSet *set = sources->valid; set < sources->valid + sources->valid_count; set++)
        for (int64_t i = 0; i < max_sequence_count && !loader_is_done(set->loader); i++) {
            loader_read_next(set->loader, i % world->size == world->rank ? &sequence : nullptr);
            record_heartbeat();
        }
    packed_sequence_free(&sequence);
}

void sources_store_scans(DataSources *sources, const char *run_directory) {
    for (int i = 0; i < sources->count; i++) {
        dataset_store_shard_index(sources->datasets[i], run_directory);
        document_scan_store(&sources->scans[i], run_directory);
    }
}

void sources_close_loaders(DataSources *sources) {
    loader_close(sources->train);
    for (int i = 0; i < sources->valid_count; i++)
        loader_close(sources->valid[i].loader);
    free(sources->valid);
    sources->train = nullptr;
    sources->valid = nullptr;
    sources->valid_count = 0;
    for (int i = 0; i < sources->count; i++) {
        free(sources->not_trained[i]);
        free(sources->not_validated[i]);
        sources->not_trained[i] = sources->not_validated[i] = nullptr;
    }
    corpus_record_free_documents(&sources->record);
}

void sources_close(DataSources *sources) {
    sources_close_loaders(sources);
    for (int i = 0; i < sources->count; i++) {
        document_scan_free(&sources->scans[i]);
        dataset_close(sources->datasets[i]);
    }
    corpus_record_free(&sources->record);
    free(sources->scans);
    free((void *)sources->not_trained);
    free((void *)sources->not_validated);
    free((void *)sources->datasets);
    *sources = (DataSources){};
}

int64_t sources_count_remaining_steps(DataSources *sources, const Config *config) {
    if (loader_is_done(sources->train))
        return 0;
    return max64(1, ceil_div(loader_count_remaining_sequences(sources->train), config->train.rows));
}

double sources_estimate_epochs(const DataSources *sources, int source, const Config *config,
                               int64_t step_count) {
    double pair_count =
        (double)step_count * (double)config->train.rows * (double)config->data.seq_len;
    return loader_get_source_fraction(sources->train, source) * pair_count /
           (double)loader_get_source_summary(sources->train, source).pair_count;
}
