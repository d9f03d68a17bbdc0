/* Opens a dataset: its files, and where their documents start. */
#include "data/dataset.h"

#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/strings.h"
#include "data/dataset_internal.h"
#include "parallel/comm/consistency.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

static void check_offsets(const DataFile *file, const int64_t *offsets) {
    int64_t document_count = file->metadata.document_count;
    if (offsets[0] != 0)
        raise_input_error("%s: /offsets starts at %" PRId64 ", but must start at 0", file->path,
                          offsets[0]);
    for (int64_t i = 1; i <= document_count; i++)
        if (offsets[i] < offsets[i - 1])
            raise_input_error("%s: /offsets decreases from %" PRId64 " to %" PRId64
                              " at entry %" PRId64
                              ", but must never decrease: it holds where each document starts",
                              file->path, offsets[i - 1], offsets[i], i);
    if (offsets[document_count] != file->metadata.token_count)
        raise_input_error("%s: /offsets ends at %" PRId64
                          ", but must end at the count of tokens, %" PRId64
                          ": it has one entry more than there are documents",
                          file->path, offsets[document_count], file->metadata.token_count);
}

/* Grows `starts` and `overlaps` by `extra_count` documents and the end entry. */
static void reserve_documents(Dataset *dataset, int64_t extra_count) {
    int64_t document_count = dataset->summary.document_count;
    dataset->starts =
        heap_resize(dataset->starts, document_count + extra_count + 1, sizeof(int64_t));
    dataset->overlaps =
        heap_resize(dataset->overlaps, document_count + extra_count + 1, sizeof(bool));
    memset(dataset->overlaps + document_count, 0, (size_t)extra_count + 1);
}

static void add_documents(Dataset *dataset, DataFile *file) {
    file->metadata = file->format->describe(data_file_get_reader(dataset, file));
    reserve_documents(dataset, file->metadata.document_count);
    int64_t *starts = dataset->starts + dataset->summary.document_count;
    data_file_check_read(file,
                         file->format->read_offsets(data_file_get_reader(dataset, file), starts),
                         "/offsets", 0);
    check_offsets(file, starts);
    file->first_token = dataset->summary.token_count;
    for (int64_t i = 0; i <= file->metadata.document_count; i++)
        starts[i] += file->first_token;
    dataset->summary.document_count += file->metadata.document_count;
    dataset->summary.token_count += file->metadata.token_count;
    record_heartbeat();
}

static bool is_shard(const DataFile *file) { return file->format == &LLM_C_FORMAT; }

/* The ranks partition one scan, so they must all see the same shards. */
static void require_same_shards(World *world, const LlmCShard *shards, int64_t count) {
    char *lines = nullptr;
    size_t bytes = 0;
    FILE *stream = open_memstream(&lines, &bytes);
    for (int64_t i = 0; stream && i < count; i++)
        fprintf(stream, "%s of %" PRId64 " tokens\n", shards[i].path, shards[i].token_count);
    if (!stream || ferror(stream) || fclose(stream) != 0)
        raise_runtime_error("cannot list the shards: %s", strerror(errno));
    check_rank_consistency(world, "data files", lines, SAME_DATA_ADVICE);
    free(lines);
}

static Delimiters find_delimiters(Dataset *dataset, World *world, const char *run_directory) {
    LlmCShard *shards = NEW(LlmCShard, dataset->summary.file_count);
    int64_t count = 0;
    for (DataFile *file = dataset->files; file < dataset->files + dataset->summary.file_count;
         file++) {
        if (!is_shard(file))
            continue;
        file->metadata = file->format->describe(data_file_get_reader(dataset, file));
        shards[count++] =
            (LlmCShard){file->path, file->metadata.token_count, file->metadata.delimiter};
        if (file->metadata.delimiter != shards[0].delimiter)
            raise_input_error(
                "%s: %s and %s are llm.c shards for different tokenizers: name only one kind",
                dataset->key, shards[0].path, file->path);
        record_heartbeat();
    }
    require_same_shards(world, shards, count);
    Delimiters delimiters =
        count ? find_delimiters_in_shards(world, run_directory, shards, count) : (Delimiters){};
    free(shards);
    return delimiters;
}

/* The shard tokens and delimiters that have been converted to documents. */
typedef struct {
    int64_t token_count, delimiter_count;
} ShardCursor;

/* Adds the documents of the consecutive shards that start at `file`, and returns the file after
 * them. Consecutive shards form one token stream. A document starts at the stream's first token,
 * and at each delimiter that is not its last token. */
static DataFile *add_shards(Dataset *dataset, DataFile *file, ShardCursor *cursor) {
    DatasetSummary *summary = &dataset->summary;
    /* Delimiter offsets count over the shards alone, and document starts over all files. */
    int64_t first = summary->token_count, shift = first - cursor->token_count;
    for (; file < dataset->files + summary->file_count && is_shard(file); file++) {
        file->first_token = summary->token_count;
        summary->token_count += file->metadata.token_count;
    }
    cursor->token_count += summary->token_count - first;

    const Delimiters *delimiters = &dataset->delimiters;
    reserve_documents(dataset, delimiters->count - cursor->delimiter_count + 1);
    if (summary->token_count > first)
        dataset->starts[summary->document_count++] = first;
    for (; cursor->delimiter_count < delimiters->count &&
           delimiters->offsets[cursor->delimiter_count] < cursor->token_count;
         cursor->delimiter_count++) {
        int64_t start = delimiters->offsets[cursor->delimiter_count] + shift;
        if (start == first || start == summary->token_count - 1)
            continue;
        dataset->overlaps[summary->document_count] = true;
        dataset->starts[summary->document_count++] = start;
    }
    dataset->starts[summary->document_count] = summary->token_count;
    return file;
}

static void compute_summary(Dataset *dataset) {
    DatasetSummary *summary = &dataset->summary;
    for (const DataFile *file = dataset->files; file < dataset->files + summary->file_count;
         file++) {
        summary->vocab_size = max64(summary->vocab_size, file->metadata.vocab_size);
        summary->has_loss_mask |= file->metadata.has_loss_mask;
        if (!summary->tokenizer)
            summary->tokenizer = file->metadata.tokenizer.label;
    }
    for (int64_t document = 0; document < summary->document_count; document++) {
        summary->pair_count += dataset_get_document_pairs(dataset, document).count;
        summary->max_document_length =
            max64(summary->max_document_length, dataset_get_document_length(dataset, document));
    }
}

/* Each dataset of a mixture keeps some files open, which can exceed the default limit. A failure
 * here is harmless: the file that then cannot be opened is reported. */
static void raise_open_file_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        (void)setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

static void free_delimiters(Dataset *dataset) {
    free(dataset->delimiters.offsets);
    dataset->delimiters = (Delimiters){};
}

Dataset *dataset_open_collective(World *world, const char *run_directory, const char *key,
                                 char *const *paths, int count, PathFilter filter) {
    if (count == 0)
        raise_input_error("%s is not set: expected a file, a directory or a glob", key);
    raise_open_file_limit();
    Dataset *dataset = NEW(Dataset, 1);
    dataset->key = duplicate_string(key);
    dataset->paths = expand_paths(key, paths, count, filter);
    dataset->summary.file_count = dataset->paths.count;
    dataset->files = NEW(DataFile, dataset->paths.count);
    for (int64_t i = 0; i < dataset->paths.count; i++) {
        DataFile *file = &dataset->files[i];
        file->path = dataset->paths.items[i];
        file->format = detect_file_format(key, file->path);
        file->bytes = get_data_file_bytes(file->path);
        record_heartbeat();
    }

    dataset->delimiters = find_delimiters(dataset, world, run_directory);
    ShardCursor cursor = {};
    for (DataFile *file = dataset->files; file < dataset->files + dataset->paths.count;)
        if (is_shard(file))
            file = add_shards(dataset, file, &cursor);
        else
            add_documents(dataset, file++);
    if (!dataset->delimiters.was_scanned || !run_directory || world->rank != 0)
        free_delimiters(dataset);
    compute_summary(dataset);
    return dataset;
}

Dataset *dataset_open(const char *key, char *const *paths, int count) {
    return dataset_open_collective(&(World){.size = 1, .local_size = 1}, nullptr, key, paths, count,
                                   FILTER_DOCUMENTATION);
}

void dataset_store_shard_index(Dataset *dataset, const char *run_directory) {
    if (dataset->delimiters.was_scanned)
        store_delimiters(&dataset->delimiters, run_directory);
    free_delimiters(dataset);
}

void dataset_close(Dataset *dataset) {
    if (!dataset)
        return;
    for (int i = 0; i < MAX_OPEN_FILES; i++)
        data_file_close(dataset->open_files[i]);
    for (int64_t i = 0; i < dataset->summary.file_count; i++)
        tokenizer_record_free(&dataset->files[i].metadata.tokenizer);
    string_list_free(&dataset->paths);
    free(dataset->files);
    free_delimiters(dataset);
    free(dataset->starts);
    free(dataset->overlaps);
    free(dataset->key);
    free(dataset);
}

DatasetSummary dataset_get_summary(const Dataset *dataset) { return dataset->summary; }

DatasetSummary summarize_datasets(Dataset *const *datasets, int count) {
    DatasetSummary total = {};
    for (int i = 0; i < count; i++) {
        DatasetSummary summary = datasets[i]->summary;
        total = (DatasetSummary){.file_count = total.file_count + summary.file_count,
                                 .document_count = total.document_count + summary.document_count,
                                 .token_count = total.token_count + summary.token_count,
                                 .pair_count = total.pair_count + summary.pair_count,
                                 .max_document_length =
                                     max64(total.max_document_length, summary.max_document_length),
                                 .vocab_size = max64(total.vocab_size, summary.vocab_size),
                                 .tokenizer = total.tokenizer ? total.tokenizer : summary.tokenizer,
                                 .has_loss_mask = total.has_loss_mask || summary.has_loss_mask};
    }
    return total;
}

DatasetFile dataset_get_file(const Dataset *dataset, int64_t file) {
    const DataFile *data_file = &dataset->files[file];
    return (DatasetFile){.path = data_file->path,
                         .format_name = data_file->format->name,
                         .token_count = data_file->metadata.token_count,
                         .vocab_size = data_file->metadata.vocab_size,
                         .key = dataset->key,
                         .tokenizer = &data_file->metadata.tokenizer};
}

char *format_dataset_name(const Dataset *dataset) {
    return format_string("%s (%s%s)", dataset->key, dataset->files[0].path,
                         dataset->summary.file_count > 1 ? ", ..." : "");
}

FileSet dataset_read_tokenizer_files(Dataset *dataset, int64_t file_index) {
    DataFile *file = &dataset->files[file_index];
    if (!file->format->read_tokenizer_files)
        return (FileSet){};
    return file->format->read_tokenizer_files(data_file_get_reader(dataset, file));
}

int64_t dataset_get_document_length(const Dataset *dataset, int64_t document) {
    const int64_t *start = dataset->starts + document;
    return start[1] - start[0] + dataset->overlaps[document + 1];
}

Range dataset_get_document_pairs(const Dataset *dataset, int64_t document) {
    return (Range){dataset->starts[document],
                   max64(0, dataset_get_document_length(dataset, document) - 1)};
}
