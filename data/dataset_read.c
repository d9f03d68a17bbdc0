/* Reads and validates a dataset's tokens, with at most MAX_OPEN_FILES files open. */
#include "base/heartbeat.h"
#include "base/packed_sequence.h"
#include "base/random.h"
#include "data/dataset_internal.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

/* A dataset up to this size is quick to read, so its ids are all checked at start-up. */
constexpr int EAGER_CHECK_TOKENS = 1 << 24;

int64_t get_data_file_bytes(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0)
        raise_input_error("%s became inaccessible while it was in use: %s", path, strerror(errno));
    return status.st_size;
}

/* Called after every read, because HDF5 reads zeros past the end of a truncated file. */
static void require_unchanged(const DataFile *file) {
    int64_t bytes = get_data_file_bytes(file->path);
    if (bytes != file->bytes)
        raise_input_error("%s changed while it was in use: it had %" PRId64
                          " bytes, and has %" PRId64,
                          file->path, file->bytes, bytes);
}

void data_file_check_read(const DataFile *file, bool is_read, const char *name, int64_t offset) {
    require_unchanged(file);
    if (!is_read)
        raise_input_error("%s: cannot read %s from offset %" PRId64
                          ": the file or its disk is corrupt",
                          file->path, name, offset);
}

void data_file_close(DataFile *file) {
    if (!file)
        return;
    file->format->close(file->reader);
    file->reader = nullptr;
}

void *data_file_get_reader(Dataset *dataset, DataFile *file) {
    if (!file->reader) {
        DataFile **slot = &dataset->open_files[dataset->open_count++ % MAX_OPEN_FILES];
        data_file_close(*slot);
        require_unchanged(file);
        file->reader = file->format->open(file->path);
        *slot = file;
    }
    return file->reader;
}

/* Fills dataset->ids. `tokens` is relative to the file's start, as in read_mask. */
static void read_ids(Dataset *dataset, DataFile *file, Range tokens) {
    bool is_read =
        file->format->read_tokens(data_file_get_reader(dataset, file), tokens, dataset->ids);
    data_file_check_read(file, is_read, "tokens", tokens.first);
    int64_t vocab_size = dataset->expected_vocab_size ? dataset->expected_vocab_size
                         : file->metadata.vocab_size  ? file->metadata.vocab_size
                                                      : INT32_MAX;
    for (int64_t i = 0; i < tokens.count; i++)
        if (dataset->ids[i] < 0 || dataset->ids[i] >= vocab_size)
            raise_input_error(
                "%s: token id %" PRId64 " at offset %" PRId64 " is outside the vocabulary of "
                "%" PRId64 " (ids 0 to %" PRId64 "): check %s and the tokenizer",
                file->path, dataset->ids[i], tokens.first + i, vocab_size, vocab_size - 1,
                dataset->expected_vocab_size ? "model.vocab" : "vocab_size");
}

/* Fills dataset->mask, with ones for a file that has none. */
static void read_mask(Dataset *dataset, DataFile *file, Range tokens) {
    double *mask = dataset->mask;
    if (!file->metadata.has_loss_mask) {
        for (int64_t i = 0; i < tokens.count; i++)
            mask[i] = 1;
        return;
    }
    bool is_read = file->format->read_mask(data_file_get_reader(dataset, file), tokens, mask);
    data_file_check_read(file, is_read, "/loss_mask", tokens.first);
    for (int64_t i = 0; i < tokens.count; i++)
        if (mask[i] != 0 && mask[i] != 1)
            raise_input_error("%s: /loss_mask is %g at offset %" PRId64
                              ", but must be 1 for a target and 0 "
                              "for any other token",
                              file->path, mask[i], tokens.first + i);
}

static void verify_file(Dataset *dataset, DataFile *file) {
    for (int64_t first = 0; first < file->metadata.token_count; first += READ_TOKENS) {
        Range chunk = {first, min64(READ_TOKENS, file->metadata.token_count - first)};
        read_ids(dataset, file, chunk);
        read_mask(dataset, file, chunk);
        record_heartbeat();
    }
}

void dataset_verify(Dataset *dataset) {
    for (int64_t i = 0; i < dataset->summary.file_count; i++)
        verify_file(dataset, &dataset->files[i]);
}

void dataset_set_vocab_size(Dataset *dataset, int64_t vocab_size) {
    dataset->expected_vocab_size = min64(vocab_size, INT32_MAX);
    for (int64_t i = 0; i < dataset->summary.file_count; i++) {
        DataFile *file = &dataset->files[i];
        if (file->format == &TEXT_FORMAT && vocab_size < BYTES_VOCAB)
            raise_input_error(
                "%s: %s is text, whose ids need a vocabulary of %d, but model.vocab is %" PRId64,
                dataset->key, file->path, BYTES_VOCAB, vocab_size);
        if (file->format != &TEXT_FORMAT && dataset->summary.token_count <= EAGER_CHECK_TOKENS)
            verify_file(dataset, file);
    }
}

DataFile *dataset_find_file(const Dataset *dataset, int64_t token) {
    int64_t low = 0, high = dataset->summary.file_count;
    while (high - low > 1) {
        int64_t middle = low + (high - low) / 2;
        if (dataset->files[middle].first_token <= token)
            low = middle;
        else
            high = middle;
    }
    return &dataset->files[low];
}

/* Fills dataset->ids and dataset->mask with a prefix of `tokens`, which counts over all files.
 * Returns the number of tokens read. */
static int64_t read_chunk(Dataset *dataset, Range tokens) {
    DataFile *file = dataset_find_file(dataset, tokens.first);
    int64_t first = tokens.first - file->first_token;
    Range chunk = {first,
                   min64(READ_TOKENS, min64(tokens.count, file->metadata.token_count - first))};
    REQUIRE(chunk.count > 0);
    read_ids(dataset, file, chunk);
    read_mask(dataset, file, chunk);
    return chunk.count;
}

void dataset_read_document(Dataset *dataset, int64_t document, int32_t *ids, bool *is_target) {
    int64_t length = dataset_get_document_length(dataset, document);
    for (int64_t read_count = 0; read_count < length;) {
        int64_t count = read_chunk(
            dataset, (Range){dataset->starts[document] + read_count, length - read_count});
        for (int64_t i = 0; i < count; i++, read_count++) {
            ids[read_count] = (int32_t)dataset->ids[i];
            is_target[read_count] = read_count > 0 && dataset->mask[i] == 1;
        }
    }
}

/* Each token is one pair's input and the previous pair's target, possibly in another shard. */
void dataset_read(Dataset *dataset, Range pairs, int32_t *inputs, int32_t *targets) {
    for (int64_t read_count = 0; read_count <= pairs.count;) {
        int64_t count =
            read_chunk(dataset, (Range){pairs.first + read_count, pairs.count + 1 - read_count});
        for (int64_t i = 0; i < count; i++, read_count++) {
            if (read_count < pairs.count)
                inputs[read_count] = (int32_t)dataset->ids[i];
            if (read_count > 0)
                targets[read_count - 1] =
                    dataset->mask[i] == 1 ? (int32_t)dataset->ids[i] : NO_TOKEN;
        }
    }
}

bool dataset_has_target(Dataset *dataset, Range pairs) {
    DataFile *file = dataset_find_file(dataset, pairs.first);
    for (int64_t read_count = 0; read_count < pairs.count; read_count += READ_TOKENS) {
        Range targets = {pairs.first - file->first_token + 1 + read_count,
                         min64(READ_TOKENS, pairs.count - read_count)};
        read_mask(dataset, file, targets);
        for (int64_t i = 0; i < targets.count; i++)
            if (dataset->mask[i] == 1)
                return true;
        record_heartbeat();
    }
    return false;
}

int64_t dataset_find_document_after(const Dataset *dataset, int64_t token) {
    int64_t low = 0, high = dataset->summary.document_count;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (dataset->starts[middle] <= token)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

Range dataset_get_file_documents(const Dataset *dataset, int64_t file_index) {
    const DataFile *file = &dataset->files[file_index];
    int64_t first = dataset_find_document_after(dataset, file->first_token - 1);
    int64_t end =
        dataset_find_document_after(dataset, file->first_token + file->metadata.token_count - 1);
    return (Range){first, end - first};
}

const char *dataset_get_document_path(const Dataset *dataset, int64_t document) {
    return dataset_find_file(dataset, dataset->starts[document])->path;
}

uint64_t dataset_hash_lengths(const Dataset *dataset, int64_t file_index) {
    const DataFile *file = &dataset->files[file_index];
    int64_t first = file->first_token,
            end = dataset_find_document_after(dataset, first + file->metadata.token_count - 1);
    uint64_t hash = random_bits(0, (uint64_t)file->metadata.token_count);
    for (int64_t document = dataset_find_document_after(dataset, first); document < end; document++)
        hash = random_bits(hash, (uint64_t)(dataset->starts[document] - first));
    return hash;
}

uint64_t dataset_hash_tokens(Dataset *dataset, int64_t file_index, Range tokens, uint64_t hash) {
    DataFile *file = &dataset->files[file_index];
    for (int64_t read_count = 0; read_count < tokens.count; read_count += READ_TOKENS) {
        Range chunk = {tokens.first + read_count, min64(READ_TOKENS, tokens.count - read_count)};
        void *reader = data_file_get_reader(dataset, file);
        bool has_mask = file->metadata.has_loss_mask;
        if (file->format->read_tokens(reader, chunk, dataset->ids) &&
            (!has_mask || file->format->read_mask(reader, chunk, dataset->mask)))
            for (int64_t i = 0; i < chunk.count; i++)
                hash = random_bits(hash, (uint64_t)dataset->ids[i] << 1 |
                                             (!has_mask || dataset->mask[i] == 1));
        record_heartbeat();
    }
    return hash;
}
