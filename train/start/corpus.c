#include "train/start/corpus.h"

#include "base/bitset.h"
#include "base/strings.h"
#include "options/options.h"
#include "train/start/data_position.h"
#include "train/start/release_1_0.h"

#include <inttypes.h>

constexpr int64_t MAX_PLAN_SCAN_TOKENS = 1 << 28;

/* Computed on rank 0 and broadcast, as are the bitsets and the consumed pairs. */
typedef struct {
    unsigned rules;
    ContinuedPosition position;
    int64_t overlap_count;
} CorpusPlan;

static int64_t count_documents(const Dataset *dataset) {
    return dataset_get_summary(dataset).document_count;
}

void scan_sources(DataSources *sources, World *world, const Config *config) {
    error_set_operation("scanning the data");
    for (int i = 0; i < sources->count; i++) {
        dataset_set_vocab_size(sources->datasets[i], config->model.shape.vocab_size);
        sources->scans[i] = scan_documents(world, sources->datasets[i], config->run.dir);
    }
    if (world->rank != 0)
        return;
    CorpusRecord *record = &sources->record;
    record->file_digests = NEW(uint64_t, sources_get_summary(sources).file_count);
    for (int i = 0; i < sources->train_count; i++)
        for (int64_t file = 0; file < dataset_get_summary(sources->datasets[i]).file_count; file++)
            record->file_digests[record->file_count++] =
                document_scan_compute_file_digest(&sources->scans[i], file);
}

/* Sets not_trained and not_validated for each dataset, and returns the overlap count. */
static int64_t split_by_content(DataSources *sources, const Config *config,
                                const CheckpointSource *weights, const CorpusRecord *prior,
                                JobKind kind) {
    double fraction = get_held_out_fraction(config);
    bool has_prior_fraction = weights->checkpoint && !prior->is_incomplete &&
                              fraction == get_held_out_fraction(&weights->config);
    Split split = split_documents(&(SplitRequest){
        .train = sources->scans,
        .train_count = sources->train_count,
        .valid = sources->scans + sources->train_count,
        .valid_count = sources->count - sources->train_count,
        .fraction = fraction,
        .overlap = config->data.valid_overlap,
        .prior = prior,
        .prior_name = weights->checkpoint,
        .is_training = kind != JOB_EVALUATION,
        .keeps_prior_split = has_prior_fraction && (fraction > 0 || kind == JOB_RESUME)});
    for (int i = 0; i < sources->count; i++) {
        const DocumentScan *scan = &sources->scans[i];
        sources->not_trained[i] = mark_documents(scan, &split.held_out, true);
        sources->not_validated[i] = mark_documents(scan, &split.validation, false);
    }
    split_free(&split);
    return split.overlap_count;
}

/* On rank 0. */
static CorpusPlan plan_corpus(DataSources *sources, const Config *config,
                              const CheckpointSource *weights, JobKind kind) {
    CorpusRecord prior = {}, *record = &sources->record;
    if (weights->checkpoint && !weights->is_hugging_face)
        prior = checkpoint_read_corpus(weights->checkpoint, true);
    if (prior.is_incomplete)
        complete_corpus_record(&prior, sources, config, weights);
    else if (prior.release_1_0_files)
        add_release_1_0_documents(&prior, sources);
    CorpusPlan plan = {.rules = record->rules & RULE_READS_EVERY_FILE};
    if (kind == JOB_RESUME && keeps_1_0_rows(sources, config, weights)) {
        plan.rules |= RULE_1_0_ROWS;
        split_by_index(sources, config);
    } else {
        plan.overlap_count = split_by_content(sources, config, weights, &prior, kind);
    }
    record->rules = plan.rules;
    if (kind == JOB_RESUME || (kind == JOB_NEW_RUN && config->train.carry & CARRY_DATA))
        plan.position = continue_sources(sources, config, weights, &prior, kind == JOB_RESUME);
    record->trained = prior.trained;
    record->held_out = prior.held_out;
    record->release_1_0_files = duplicate_string(prior.release_1_0_files);
    prior.trained = prior.held_out = (DocumentSet){};
    corpus_record_free(&prior);
    if (kind != JOB_EVALUATION)
        record_split(record, sources->scans, sources->not_trained, sources->train_count);
    if (record->rules & RULE_1_0_ROWS)
        warn_of_1_0_rows(sources, config);
    return plan;
}

static void broadcast_bitset(World *world, uint8_t **bits, int64_t bit_count) {
    if (world->rank != 0)
        *bits = bitset_create(bit_count);
    world_broadcast(world, *bits, bitset_count_bytes(bit_count));
}

static void broadcast_consumed_pairs(World *world, LoaderSource *source) {
    RangeList *pairs = &source->consumed_pairs;
    world_broadcast(world, &source->consumed_epoch, sizeof source->consumed_epoch);
    world_broadcast(world, &pairs->count, sizeof pairs->count);
    if (world->rank != 0)
        pairs->items = NEW(Range, pairs->count);
    world_broadcast(world, pairs->items, pairs->count * (int64_t)sizeof(Range));
}

static void open_training_loader(DataSources *sources, World *world, const Config *config) {
    LoaderSource *mixture = NEW(LoaderSource, sources->train_count);
    for (int i = 0; i < sources->train_count; i++) {
        mixture[i] = get_training_source(sources, config, i);
        if (world->rank == 0)
            locate_consumed_pairs(&mixture[i], &sources->scans[i], &sources->record, i);
        broadcast_consumed_pairs(world, &mixture[i]);
    }
    sources->train =
        loader_open_mixture(mixture, sources->train_count, get_training_options(config));
    for (int i = 0; i < sources->train_count; i++)
        free(mixture[i].consumed_pairs.items);
    free(mixture);
}

/* Resets each source's sampled_count unless the loader yields the same sequences as the
 * checkpoint's, so that new mixture weights apply from this position. */
static void seek_training_loader(Loader *loader, ContinuedPosition position,
                                 const CheckpointSource *weights) {
    LoaderState state = position.loader_state;
    if (position.is_reordered ||
        loader_compute_fingerprint(loader) != weights->info.state.data_fingerprint)
        for (int64_t i = 0; i < state.count; i++)
            state.sources[i].sampled_count = 0;
    loader_seek(loader, state);
}

/* Opens one set for each entry of data.valid, or else for each source with held-out documents. */
static void open_validation_sets(DataSources *sources, const Config *config) {
    bool is_held_out = get_held_out_fraction(config) > 0;
    LoaderOptions options = {.seq_len = config->data.seq_len,
                             .packing = PACKING_FIT,
                             .overlong = config->data.overlong,
                             .epoch_count = 1};
    sources->valid = NEW(ValidSet, sources->count);
    for (int i = is_held_out ? 0 : sources->train_count; i < sources->count; i++) {
        if (is_held_out && count_included_documents(sources, i, sources->not_validated[i]) == 0)
            continue;
        LoaderSource source = {.dataset = sources->datasets[i],
                               .weight = 1,
                               .excluded_documents = sources->not_validated[i],
                               .subset_description =
                                   is_held_out ? " in what data.valid_fraction holds out" : nullptr,
                               .masked_documents = get_masked_documents(sources, i)};
        sources->valid[sources->valid_count++] = (ValidSet){
            .name = is_held_out ? nullptr : config->data.valid.items[i - sources->train_count].name,
            .loader = loader_open_mixture(&source, 1, options)};
    }
}

void open_loaders(DataSources *sources, World *world, const Config *config,
                  const CheckpointSource *weights, JobKind kind) {
    sources_close_loaders(sources);
    CorpusPlan *plan = NEW(CorpusPlan, 1);
    if (world->rank == 0)
        *plan = plan_corpus(sources, config, weights, kind);
    world_broadcast(world, plan, sizeof *plan);
    sources->record.rules = plan->rules;
    sources->overlap_count = plan->overlap_count;
    sources->continued_count = plan->position.continued_count;
    for (int i = 0; i < sources->count; i++) {
        broadcast_bitset(world, &sources->not_trained[i], count_documents(sources->datasets[i]));
        broadcast_bitset(world, &sources->not_validated[i], count_documents(sources->datasets[i]));
    }
    if (kind != JOB_EVALUATION) {
        open_training_loader(sources, world, config);
        seek_training_loader(sources->train, plan->position, weights);
    }
    open_validation_sets(sources, config);
    free(plan);
}

void open_loaders_for_plan(DataSources *sources, World *world, const Config *config) {
    if (summarize_datasets(sources->datasets, sources->count).token_count > MAX_PLAN_SCAN_TOKENS) {
        open_training_loader(sources, world, config);
        return;
    }
    Config new_run = *config;
    new_run.train.carry = 0;
    for (int i = 0; i < sources->count; i++)
        sources->scans[i] = scan_documents(world, sources->datasets[i], config->run.dir);
    open_loaders(sources, world, &new_run, &(CheckpointSource){}, JOB_NEW_RUN);
}

static void add_overlong(OverlongDocuments *total, const Loader *loader, int source) {
    OverlongDocuments overlong = loader_get_source_summary(loader, source).overlong;
    total->truncated_count += overlong.truncated_count;
    total->dropped_count += overlong.dropped_count;
}

static void describe_overlong(char **lines, OverlongDocuments overlong, const char *split_name) {
    if (overlong.truncated_count + overlong.dropped_count > 0)
        append_string(lines,
                      "overlong %s documents: %" PRId64 " truncated and %" PRId64 " dropped\n",
                      split_name, overlong.truncated_count, overlong.dropped_count);
}

char *describe_data_selection(const DataSources *sources, const Config *config) {
    char *lines = duplicate_string("");
    OverlongDocuments training = {}, validation = {};
    int64_t held_out_count = 0;
    bool overrides_packing = false;
    for (int i = 0; sources->train && i < sources->train_count; i++) {
        held_out_count += count_included_documents(sources, i, nullptr) -
                          count_included_documents(sources, i, sources->not_trained[i]);
        add_overlong(&training, sources->train, i);
        overrides_packing |=
            loader_get_source_summary(sources->train, i).packing != config->data.packing;
    }
    for (int i = 0; i < sources->valid_count; i++)
        add_overlong(&validation, sources->valid[i].loader, 0);
    if (held_out_count > 0)
        append_string(&lines, "%" PRId64 " document%s of data.train %s held out for validation\n",
                      held_out_count, held_out_count == 1 ? "" : "s",
                      held_out_count == 1 ? "is" : "are");
    if (sources->overlap_count > 0)
        append_string(&lines,
                      "validation documents that the weights were trained on: %" PRId64 " %s\n",
                      sources->overlap_count,
                      config->data.valid_overlap == OVERLAP_KEEP ? "kept" : "dropped");
    describe_overlong(&lines, training, "training");
    describe_overlong(&lines, validation, "validation");
    if (overrides_packing)
        append_string(&lines, "a source with masked documents is packed by `fit`, not `split`\n");
    return lines;
}
