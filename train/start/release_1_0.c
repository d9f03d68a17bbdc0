#include "train/start/release_1_0.h"

#include "base/bitset.h"
#include "base/heartbeat.h"
#include "base/random.h"
#include "data/permutation.h"
#include "options/options.h"
#include "train/start/data_files.h"

#include <inttypes.h>
#include <math.h>

/* Collective, because only rank 0 has previous->corpus.files. */
static int64_t count_unlisted_files(World *world, const DataSources *sources,
                                    const CheckpointSource *previous) {
    int64_t count = 0;
    if (previous->corpus.files) {
        FileMatch *matches = match_data_files(previous->corpus.files, sources->record.files);
        for (int64_t file = 0; file < sources_get_summary(sources).file_count; file++)
            count += matches[file] == FILE_UNLISTED;
        free(matches);
    }
    world_broadcast(world, &count, sizeof count);
    return count;
}

DataSources open_sources_of_run(World *world, const Config *config, bool is_training,
                                const CheckpointSource *run) {
    DataSources sources = sources_open(world, config, is_training, run->corpus.rules);
    int64_t unlisted_count =
        run->corpus.rules & RULE_READS_EVERY_FILE ? count_unlisted_files(world, &sources, run) : 0;
    if (unlisted_count == 0)
        return sources;
    DataSources filtered = sources_open(world, config, is_training, 0);
    bool has_new_extra_file = count_unlisted_files(world, &filtered, run) < unlisted_count;
    sources_close(has_new_extra_file ? &sources : &filtered);
    return has_new_extra_file ? filtered : sources;
}

/* The held-out documents are a prefix of one fixed permutation. */
uint8_t *mark_held_out_by_index(int64_t document_count, double fraction) {
    uint8_t *held_out = bitset_create(document_count);
    uint64_t key = random_key(0, "held out");
    int64_t held_out_count = llround(fraction * (double)document_count);
    for (int64_t i = 0; i < held_out_count; i++) {
        bitset_add(held_out, permute_index(key, document_count, i));
        if (i % (1 << 20) == 0)
            record_heartbeat();
    }
    return held_out;
}

bool keeps_1_0_rows(const DataSources *sources, const Config *config,
                    const CheckpointSource *resumed) {
    static const char *const keys[] = {"data.valid",   "data.seq_len",  "data.packing",
                                       "data.shuffle", "data.overlong", "data.valid_overlap",
                                       "train.seed"};
    char *changes = find_corpus_changes(&resumed->corpus, &sources->record);
    bool keeps_rows = resumed->corpus.rules & RULE_1_0_ROWS && !changes &&
                      sources->train_count == resumed->info.state.loader_state.count &&
                      get_held_out_fraction(config) == get_held_out_fraction(&resumed->config);
    free(changes);
    for (int i = 0; i < COUNT_OF(keys); i++)
        keeps_rows &= is_option_equal(option_find(keys[i]), config, &resumed->config);
    return keeps_rows;
}

void split_by_index(DataSources *sources, const Config *config) {
    for (int i = 0; i < sources->count; i++) {
        int64_t document_count = dataset_get_summary(sources->datasets[i]).document_count;
        sources->not_trained[i] =
            mark_held_out_by_index(document_count, get_held_out_fraction(config));
        sources->not_validated[i] = bitset_create(document_count);
        for (int64_t document = 0; i < sources->train_count && document < document_count;
             document++)
            if (!bitset_has(sources->not_trained[i], document))
                bitset_add(sources->not_validated[i], document);
    }
}

void warn_of_1_0_rows(const DataSources *sources, const Config *config) {
    int64_t overlap_count = 0, cut_count = 0;
    for (int i = 0; i < sources->count; i++) {
        const DocumentScan *scan = &sources->scans[i];
        for (int64_t document = 0; document < dataset_get_summary(scan->dataset).document_count;
             document++) {
            overlap_count += !bitset_has(sources->not_validated[i], document) &&
                             document_set_has(&sources->record.trained, scan->hashes[document]);
            cut_count +=
                bitset_has(scan->masked_documents, document) &&
                (config->data.packing == PACKING_SPLIT ||
                 dataset_get_document_pairs(scan->dataset, document).count > config->data.seq_len);
        }
        record_heartbeat();
    }
    if (overlap_count > 0)
        warn("this run keeps the split of release 1.0, in which %" PRId64 " validation documents "
             "are trained on too: data.valid_overlap=drop leaves them out",
             overlap_count);
    if (cut_count > 0)
        warn("this run keeps the rows of release 1.0, which may cut %" PRId64 " masked documents "
             "from their context: data.overlong=drop or truncate ends that",
             cut_count);
}

static bool is_previous_source(const LoaderSource *source, const CheckpointSource *previous) {
    uint64_t fingerprint = compute_source_fingerprint(source, &previous->config);
    const LoaderState *state = &previous->info.state.loader_state;
    for (int64_t i = 0; i < state->count; i++)
        if (state->sources[i].fingerprint == fingerprint)
            return true;
    return false;
}

/* Splits the FILE_IN_ORDER files as one source of the previous run. Records nothing if the
 * resulting fingerprint matches none of that run's sources. */
static void reproduce_split(CorpusRecord *record, const DocumentScan *scan,
                            const FileMatch *matches, const CheckpointSource *previous) {
    DatasetSummary summary = dataset_get_summary(scan->dataset);
    int64_t count = 0, index = 0;
    for (int64_t file = 0; file < summary.file_count; file++)
        if (matches[file] == FILE_IN_ORDER)
            count += dataset_get_file_documents(scan->dataset, file).count;
    uint8_t *held_out = mark_held_out_by_index(count, get_held_out_fraction(&previous->config));
    uint8_t *excluded = bitset_create(summary.document_count);
    for (int64_t file = 0; file < summary.file_count; file++) {
        Range documents = dataset_get_file_documents(scan->dataset, file);
        for (int64_t document = documents.first; document < get_range_end(documents); document++)
            if (matches[file] != FILE_IN_ORDER || bitset_has(held_out, index++))
                bitset_add(excluded, document);
    }
    bool is_reproduced = is_previous_source(
        &(LoaderSource){.dataset = scan->dataset, .excluded_documents = excluded}, previous);
    for (int64_t file = 0; is_reproduced && file < summary.file_count; file++) {
        Range documents = dataset_get_file_documents(scan->dataset, file);
        for (int64_t i = documents.first;
             matches[file] == FILE_IN_ORDER && i < get_range_end(documents); i++)
            document_set_add(bitset_has(excluded, i) ? &record->held_out : &record->trained,
                             scan->hashes[i]);
    }
    free(held_out);
    free(excluded);
}

/* If the checkpoint has no file list, assumes that the same paths matched the same files. */
static FileMatch *match_files(const DataSources *sources, int index, const char *previous_files,
                              bool has_same_paths) {
    Dataset *dataset = sources->datasets[index];
    char *files = format_data_file_list(&dataset, 1);
    const char *assumed_files = has_same_paths && index < sources->train_count ? files : "";
    FileMatch *matches = match_data_files(previous_files ? previous_files : assumed_files, files);
    free(files);
    return matches;
}

/* Adds the documents of listed or edited files that are in neither split of `known`. */
static void add_listed_documents(DocumentSet *undecided, const DocumentScan *scan,
                                 const FileMatch *matches, const CorpusRecord *known) {
    for (int64_t file = 0; file < dataset_get_summary(scan->dataset).file_count; file++) {
        Range documents = dataset_get_file_documents(scan->dataset, file);
        for (int64_t i = documents.first;
             matches[file] != FILE_UNLISTED && i < get_range_end(documents); i++)
            if (!document_set_has(&known->held_out, scan->hashes[i]) &&
                !document_set_has(&known->trained, scan->hashes[i]))
                document_set_add(undecided, scan->hashes[i]);
        record_heartbeat();
    }
}

/* Frees `documents`. */
static void move_to_trained(CorpusRecord *record, DocumentSet *documents) {
    for (int64_t i = 0; i < documents->count; i++)
        document_set_add(&record->trained, documents->hashes[i]);
    document_set_sort(&record->trained);
    document_set_subtract(&record->held_out, &record->trained);
    document_set_free(documents);
}

void add_release_1_0_documents(CorpusRecord *record, const DataSources *sources) {
    DocumentSet undecided = {};
    for (int i = 0; i < sources->count; i++) {
        FileMatch *matches = match_files(sources, i, record->release_1_0_files, false);
        /* A later phase may have reused the path, so only content identifies a file. */
        for (int64_t file = 0; file < dataset_get_summary(sources->datasets[i]).file_count; file++)
            if (matches[file] == FILE_EDITED)
                matches[file] = FILE_UNLISTED;
        add_listed_documents(&undecided, &sources->scans[i], matches, record);
        free(matches);
    }
    move_to_trained(record, &undecided);
}

void complete_corpus_record(CorpusRecord *record, const DataSources *sources, const Config *config,
                            const CheckpointSource *previous) {
    bool has_same_paths = is_option_equal(option_find("data.train"), config, &previous->config);
    FileMatch **matches = NEW(FileMatch *, sources->count);
    for (int i = 0; i < sources->count; i++) {
        matches[i] = match_files(sources, i, record->files, has_same_paths);
        reproduce_split(record, &sources->scans[i], matches[i], previous);
    }
    document_set_sort(&record->trained);
    document_set_sort(&record->held_out);

    DocumentSet undecided = {};
    bool has_edited_file = false;
    for (int i = 0; i < sources->count; i++) {
        for (int64_t file = 0; file < dataset_get_summary(sources->datasets[i]).file_count; file++)
            has_edited_file |= matches[i][file] == FILE_EDITED;
        add_listed_documents(&undecided, &sources->scans[i], matches[i], record);
        free(matches[i]);
    }
    record->is_incomplete =
        undecided.count > 0 && (has_edited_file || get_held_out_fraction(&previous->config) > 0);
    move_to_trained(record, &undecided);
    free((void *)matches);
}
