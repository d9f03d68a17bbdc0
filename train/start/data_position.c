#include "train/start/data_position.h"

#include "base/bitset.h"
#include "base/heartbeat.h"
#include "base/strings.h"
#include "data/sampler.h"
#include "train/start/data_files.h"
#include "train/start/release_1_0.h"

#include <string.h>

constexpr int NO_SOURCE = -1;

typedef struct {
    DataSources *sources;
    const Config *config;
    const CheckpointSource *previous;
    const CorpusRecord *prior;
    bool is_resume;
    bool is_matched[MAX_SOURCES]; /* indexed by previous source */
    int64_t consumed_capacity;
} Continuation;

/* Returns the lower bound of (`source`, `hash`) in record->consumed. */
static int64_t find_consumed(const CorpusRecord *record, int source, uint64_t hash) {
    ConsumedRange key = {.source = source, .document_hash = hash};
    int64_t low = 0, high = record->consumed_count;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (compare_consumed_ranges(&record->consumed[middle], &key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void locate_consumed_pairs(LoaderSource *source, const DocumentScan *scan,
                           const CorpusRecord *record, int index) {
    int64_t first = find_consumed(record, index, 0), end = find_consumed(record, index + 1, 0);
    int64_t document_count = first < end ? dataset_get_summary(source->dataset).document_count : 0;
    for (int64_t document = 0; document < document_count; document++) {
        uint64_t hash = scan->hashes[document];
        Range pairs = dataset_get_document_pairs(scan->dataset, document);
        for (int64_t i = find_consumed(record, index, hash);
             i < end && record->consumed[i].document_hash == hash; i++) {
            Range local = record->consumed[i].pairs;
            range_list_append(
                &source->consumed_pairs,
                intersect_ranges(pairs, (Range){pairs.first + local.first, local.count}));
            source->consumed_epoch = record->consumed[i].epoch;
        }
        record_heartbeat();
    }
}

static void append_consumed(Continuation *continuation, ConsumedRange range) {
    CorpusRecord *record = &continuation->sources->record;
    if (record->consumed_count == continuation->consumed_capacity) {
        continuation->consumed_capacity += record->consumed_count / 2 + 64;
        record->consumed =
            heap_resize(record->consumed, continuation->consumed_capacity, sizeof range);
    }
    record->consumed[record->consumed_count++] = range;
}

/* Copies the consumed ranges of source `previous_index` that belong to `epoch`. */
static void inherit_consumed(Continuation *continuation, int index, int previous_index,
                             int64_t epoch) {
    const CorpusRecord *prior = continuation->prior;
    for (int64_t i = find_consumed(prior, previous_index, 0);
         i < prior->consumed_count && prior->consumed[i].source == previous_index; i++) {
        ConsumedRange range = prior->consumed[i];
        range.source = index;
        if (range.epoch == epoch)
            append_consumed(continuation, range);
    }
}

/* Replays the epoch of `previous_source` up to `position`, and records the pairs it consumed. */
static void record_consumed(Continuation *continuation, int index, int previous_index,
                            LoaderSource previous_source, SamplerPosition position) {
    const DocumentScan *scan = &continuation->sources->scans[index];
    locate_consumed_pairs(&previous_source, scan, continuation->prior, previous_index);
    Sampler *sampler =
        sampler_open(&previous_source, get_training_options(&continuation->previous->config));
    sampler_seek(sampler, position);
    RangeList consumed = sampler_list_consumed_pairs(sampler);
    for (int64_t i = 0, document = 0; i < consumed.count; i++) {
        Range pairs = dataset_get_document_pairs(scan->dataset, document);
        while (get_range_end(pairs) <= consumed.items[i].first)
            pairs = dataset_get_document_pairs(scan->dataset, ++document);
        Range local = {consumed.items[i].first - pairs.first, consumed.items[i].count};
        append_consumed(continuation, (ConsumedRange){index, cast_to_int(position.epoch),
                                                      scan->hashes[document], local});
    }
    free(consumed.items);
    sampler_close(sampler);
    free(previous_source.consumed_pairs.items);
}

static bool has_same_paths(const Continuation *continuation, int index, int previous_index) {
    PathGroups previous_groups = continuation->previous->config.data.train;
    if (previous_index >= previous_groups.count)
        return false;
    StringList paths = continuation->config->data.train.items[index].paths;
    StringList previous_paths = previous_groups.items[previous_index].paths;
    bool is_equal = paths.count == previous_paths.count;
    for (int i = 0; is_equal && i < paths.count; i++)
        is_equal = strcmp(paths.items[i], previous_paths.items[i]) == 0;
    return is_equal;
}

static bool has_previous_paths(const Continuation *continuation, int index) {
    for (int i = 0; i < continuation->previous->config.data.train.count; i++)
        if (has_same_paths(continuation, index, i))
            return true;
    return false;
}

/* Returns the index of the previous source whose fingerprint `source` has under the previous
 * options. Sources with equal document lengths share a fingerprint, so ties are broken by paths and
 * then by index. */
static int find_previous_source(const Continuation *continuation, int index,
                                const LoaderSource *source) {
    uint64_t fingerprint = compute_source_fingerprint(source, &continuation->previous->config);
    const LoaderState *state = &continuation->previous->info.state.loader_state;
    int found = NO_SOURCE, count = cast_to_int(state->count);
    for (int offset = 0; offset < count; offset++) {
        int candidate = (index + offset) % count;
        if (continuation->is_matched[candidate] ||
            state->sources[candidate].fingerprint != fingerprint)
            continue;
        if (has_same_paths(continuation, index, candidate))
            return candidate;
        found = found == NO_SOURCE ? candidate : found;
    }
    return found;
}

/* Whether equal document lengths identify a source. A resume has already compared the files, or is
 * allowed to keep its position in edited ones. A release 1.0 record cannot identify documents that
 * moved to other files. */
static bool can_match_by_lengths(const Continuation *continuation, int index) {
    if (continuation->is_resume)
        return true;
    char *changes = find_corpus_changes(continuation->prior, &continuation->sources->record);
    bool is_unchanged = !changes;
    free(changes);
    return is_unchanged ||
           (!continuation->prior->file_digests && !has_previous_paths(continuation, index));
}

[[noreturn]] static void reject_changed_source(const Continuation *continuation, int index) {
    const DataSources *sources = continuation->sources;
    char *changes = find_corpus_changes(continuation->prior, &sources->record);
    raise_input_error(
        "train.carry cannot take `data` from %s: %s is not a source of that run, even with "
        "documents added%s%s. Restore its documents, or leave `data` out of train.carry",
        continuation->previous->checkpoint, format_dataset_name(sources->datasets[index]),
        changes ? ": " : "", changes ? changes : "");
}

static bool is_new_source(const Continuation *continuation, int index) {
    if (has_previous_paths(continuation, index))
        return false;
    char *files = format_data_file_list(&continuation->sources->datasets[index], 1);
    const char *previous_files = continuation->prior->files;
    char *shared_path = previous_files ? find_common_data_file(files, previous_files) : nullptr;
    bool is_new = !shared_path;
    free(shared_path);
    free(files);
    return is_new;
}

/* Sets `state`, and returns the index of the previous source, or NO_SOURCE. */
static int continue_source(Continuation *continuation, int index, SourceState *state) {
    DataSources *sources = continuation->sources;
    LoaderSource source = get_training_source(sources, continuation->config, index);
    LoaderSource previous_source = source;
    uint8_t *previous_excluded = nullptr;
    int previous_index = NO_SOURCE;
    if (continuation->prior->rules & RULE_1_0_ROWS) {
        previous_excluded =
            mark_held_out_by_index(dataset_get_summary(source.dataset).document_count,
                                   get_held_out_fraction(&continuation->previous->config));
        previous_source.excluded_documents = previous_excluded;
        previous_source.masked_documents = nullptr;
    }
    if (can_match_by_lengths(continuation, index))
        previous_index = find_previous_source(continuation, index, &previous_source);
    if (previous_index == NO_SOURCE) {
        free(previous_excluded);
        previous_excluded =
            mark_documents(&sources->scans[index], &continuation->prior->trained, false);
        previous_source.excluded_documents = previous_excluded;
        previous_index = find_previous_source(continuation, index, &previous_source);
    }
    if (previous_index != NO_SOURCE) {
        continuation->is_matched[previous_index] = true;
        *state = continuation->previous->info.state.loader_state.sources[previous_index];
        inherit_consumed(continuation, index, previous_index, state->position.epoch);
        if (compute_source_fingerprint(&source, continuation->config) != state->fingerprint) {
            record_consumed(continuation, index, previous_index, previous_source, state->position);
            state->position = (SamplerPosition){.epoch = state->position.epoch};
        }
    }
    free(previous_excluded);
    return previous_index;
}

ContinuedPosition continue_sources(DataSources *sources, const Config *config,
                                   const CheckpointSource *previous, const CorpusRecord *prior,
                                   bool is_resume) {
    Continuation continuation = {sources, config, previous, prior, is_resume, {}, 0};
    const LoaderState *previous_state = &previous->info.state.loader_state;
    ContinuedPosition position = {.loader_state.count = sources->train_count};
    for (int i = 0; i < sources->train_count; i++) {
        int previous_index = continue_source(&continuation, i, &position.loader_state.sources[i]);
        position.is_reordered |= previous_index != i;
        if (previous_index != NO_SOURCE)
            position.continued_count++;
        else if (!is_resume && !is_new_source(&continuation, i))
            reject_changed_source(&continuation, i);
        else if (is_resume && previous_state->count == sources->train_count)
            position.loader_state.sources[i].position.epoch =
                previous_state->sources[i].position.epoch;
    }
    if (!is_resume && position.continued_count == 0)
        reject_changed_source(&continuation, 0);
    CorpusRecord *record = &sources->record;
    if (record->consumed_count > 0)
        qsort(record->consumed, (size_t)record->consumed_count, sizeof(ConsumedRange),
              compare_consumed_ranges);
    return position;
}
