/* Reads index.h5. The integrity header detects accidental corruption, but a crafted file can have a
 * valid one, so every count is also checked before it is used as a size or an index. */
#include "base/heap.h"
#include "base/strings.h"
#include "checkpoints/index_layout.h"
#include "io/hdf5_common.h"
#include "io/hdf5_lock.h"

#include <inttypes.h>
#include <string.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./"

Hdf5File index_open_file(const char *directory, bool is_header_checked) {
    Hdf5File file = hdf5_file_open(directory, INDEX_FILE, is_header_checked);
    int64_t version = 0;
    if (!attribute_try_read(&file, VERSION, H5T_NATIVE_INT64, &version))
        reject_corrupt_file(&file, "cannot read its attribute " VERSION);
    if (version > FORMAT_VERSION)
        raise_input_error("%s has " VERSION " %" PRId64
                          ", and this longship reads up to %d: use a newer one",
                          file.path, version, FORMAT_VERSION);
    return file;
}

char *checkpoint_find_index_corruption(const char *directory) {
    Hdf5File file = hdf5_file_try_open(directory, INDEX_FILE, false);
    char *corruption_error = file.id < 0 ? describe_file_corruption(&file, file.error) : nullptr;
    hdf5_file_close(&file);
    return corruption_error;
}

bool index_has(const Hdf5File *file, const char *name) {
    return check_hdf5_status(file, H5Lexists(file->id, name, file->link_access));
}

/* No list is compressed, so none can be longer than its file. */
static hid_t open_list(const Hdf5File *file, const char *name, hid_t type, int64_t max_count,
                       int64_t *count) {
    hid_t list = check_hdf5_status(file, hdf5_dataset_try_open(file, name)),
          space = check_hdf5_status(file, H5Dget_space(list));
    *count = check_hdf5_status(file, H5Sget_simple_extent_npoints(space));
    check_hdf5_status(file, H5Sclose(space));
    if (*count > max_count)
        raise_input_error("%s: %s has %" PRId64 " entries, and the limit is %" PRId64, file->path,
                          name, *count, max_count);
    if (!is_within_bounds(*count, 1, hdf5_file_get_bytes(file) / (int64_t)H5Tget_size(type)))
        reject_corrupt_file(file, format_string("%s is empty, or longer than the file", name));
    return list;
}

/* One zeroed record follows them, so that a list of bytes is a string. */
static void *read_records(const Hdf5File *file, hid_t list, hid_t type, Range range) {
    void *records = heap_allocate(range.count + 1, H5Tget_size(type));
    hdf5_dataset_read(file, list, type, range, 1, records);
    return records;
}

void *index_read_list(const Hdf5File *file, const char *name, hid_t type, int64_t max_count,
                      int64_t *count) {
    hid_t list = open_list(file, name, type, max_count, count);
    void *records = read_records(file, list, type, (Range){0, *count});
    check_hdf5_status(file, H5Dclose(list));
    return records;
}

/* Whether `range` is a non-empty subrange of [0, total). */
static bool is_subrange(Range range, int64_t total) {
    return is_within_bounds(range.first, 0, total) &&
           is_within_bounds(range.count, 1, total - range.first);
}

static void check_tensor(const CheckpointIndex *index, const StoredTensor *tensor) {
    size_t length = strnlen(tensor->name, STORED_NAME_BYTES);
    if (length == 0 || length == STORED_NAME_BYTES ||
        strspn(tensor->name, NAME_CHARACTERS) != length)
        reject_corrupt_file(&index->file,
                            "it lists a tensor whose name is empty or has invalid characters");
    if (!is_within_bounds(tensor->dimension_count, 1, 2) ||
        !is_within_bounds(tensor->cols, 1, tensor->dimension_count == 1 ? 1 : INT32_MAX) ||
        !is_within_bounds(tensor->rows, 1, MAX_ELEMENTS / tensor->cols))
        reject_corrupt_file(&index->file,
                            format_string("the shape of %s is out of range", tensor->name));
    if (!is_subrange(tensor->shards, index->shard_count) || tensor->shards.count > MAX_FILES)
        reject_corrupt_file(&index->file,
                            format_string("the shards of %s are out of range", tensor->name));
}

static CheckpointIndex open_index(const char *directory, bool is_header_checked) {
    CheckpointIndex index = {.file = index_open_file(directory, is_header_checked)};
    const Hdf5File *file = &index.file;
    hid_t type = create_tensor_record_type(file);
    index.tensors = index_read_list(file, TENSORS, type, MAX_TENSORS, &index.tensor_count);
    check_hdf5_status(file, H5Tclose(type));
    index.shard_type = create_shard_record_type(file);
    index.shards = open_list(file, SHARDS, index.shard_type, MAX_COUNT, &index.shard_count);
    index.checksums =
        open_list(file, CHECKSUMS, H5T_NATIVE_UINT64, MAX_COUNT, &index.checksum_count);
    for (int64_t i = 0; i < index.tensor_count; i++)
        check_tensor(&index, &index.tensors[i]);
    return index;
}

CheckpointIndex index_open(const char *directory) { return open_index(directory, false); }

CheckpointIndex index_reopen(const char *directory) { return open_index(directory, true); }

void index_close(CheckpointIndex *index) {
    check_hdf5_status(&index->file, H5Tclose(index->shard_type));
    check_hdf5_status(&index->file, H5Dclose(index->shards));
    check_hdf5_status(&index->file, H5Dclose(index->checksums));
    hdf5_file_close(&index->file);
    free(index->tensors);
}

static bool is_valid_shard(const CheckpointIndex *index, const StoredTensor *tensor,
                           const ShardRecord *shard) {
    return is_within_bounds(shard->rank, 0, MAX_FILES - 1) &&
           is_subrange(shard->region.rows, tensor->rows) &&
           is_subrange(shard->region.cols, tensor->cols) &&
           is_within_bounds(shard->block_rows, 1, MAX_ELEMENTS) &&
           is_subrange((Range){shard->first_checksum, count_shard_blocks(shard)},
                       index->checksum_count);
}

ShardRecord *index_read_shards(const CheckpointIndex *index, const StoredTensor *tensor) {
    ShardRecord *shards =
        read_records(&index->file, index->shards, index->shard_type, tensor->shards);
    for (int64_t i = 0; i < tensor->shards.count; i++)
        if (!is_valid_shard(index, tensor, &shards[i]))
            reject_corrupt_file(&index->file,
                                format_string("a shard of %s is out of range", tensor->name));
    if (!do_shards_tile_tensor(tensor, shards))
        reject_corrupt_file(&index->file,
                            format_string("the shards of %s do not cover it", tensor->name));
    return shards;
}

uint64_t *index_read_checksums(const CheckpointIndex *index, const ShardRecord *shard) {
    Range range = {shard->first_checksum, count_shard_blocks(shard)};
    return read_records(&index->file, index->checksums, H5T_NATIVE_UINT64, range);
}

/* Verifying the integrity header of a large index is slow, so it is done outside the lock. */
static bool try_read_integer(const char *directory, const char *name, int64_t *value) {
    char *path = format_string("%s/" INDEX_FILE, directory);
    ReadError error = check_integrity_header(path);
    free(path);
    if (error.text[0])
        return false;
    hdf5_lock();
    Hdf5File file = hdf5_file_try_open(directory, INDEX_FILE, true);
    bool is_read = attribute_try_read(&file, name, H5T_NATIVE_INT64, value) &&
                   H5Lexists(file.id, "manifest", file.link_access) > 0;
    hdf5_file_close(&file);
    hdf5_unlock();
    return is_read;
}

bool is_longship_index(const char *directory) {
    return try_read_integer(directory, VERSION, &(int64_t){});
}

bool index_try_read_keep_forever(const char *directory, bool *keep_forever) {
    int64_t value = 0;
    bool is_read = try_read_integer(directory, "marked", &value);
    *keep_forever = value != 0;
    return is_read;
}

/* Only a mixture has the SOURCES list. A single source's position is in the attributes. */
static void read_sources(const Hdf5File *file, TrainState *state) {
    LoaderState *loader_state = &state->loader_state;
    loader_state->count = 1;
    loader_state->sources[0].fingerprint = state->data_fingerprint;
    if (!index_has(file, SOURCES))
        return;
    hid_t type = create_source_record_type(file);
    SourceState *sources = index_read_list(file, SOURCES, type, MAX_SOURCES, &loader_state->count);
    memcpy(loader_state->sources, sources, (size_t)loader_state->count * sizeof *sources);
    free(sources);
    check_hdf5_status(file, H5Tclose(type));
    for (const SourceState *source = loader_state->sources;
         source < loader_state->sources + loader_state->count; source++)
        if (!source->fingerprint || !is_within_bounds(source->position.epoch, 0, MAX_COUNT) ||
            !is_within_bounds(source->position.block, 0, MAX_COUNT) ||
            !is_within_bounds(source->position.sequence, 0, MAX_COUNT) ||
            !is_within_bounds(source->sampled_count, 0, MAX_COUNT))
            reject_corrupt_file(file, "a position in its list of sources is unset or out of range");
}

char *index_read_text(const Hdf5File *file, const char *name) {
    int64_t length = 0;
    char *text = index_read_list(file, name, H5T_NATIVE_UINT8, MAX_TEXT_BYTES, &length);
    if ((int64_t)strlen(text) != length)
        reject_corrupt_file(file, format_string("%s is truncated", name));
    return text;
}

CheckpointInfo checkpoint_read_info(const char *directory) {
    Hdf5File file = index_open_file(directory, false);
    if (index_has(&file, GRADIENT_GROUP))
        raise_input_error(
            "%s holds gradients, not a checkpoint: expected a run directory or a step directory",
            directory);
    CheckpointInfo info = {};
    read_or_write_attributes(&file, &info);
    read_sources(&file, &info.state);
    info.config = index_read_text(&file, CONFIG);
    hdf5_file_close(&file);
    return info;
}

static FileSet read_files(const Hdf5File *file, const char *group) {
    char *names = hdf5_try_list(file->id, group);
    if (!names)
        reject_corrupt_file(file, format_string("cannot list its group %s", group));
    FileSet files = {};
    for (const char *name = names; *name; name += strlen(name) + 1) {
        if (get_file_role(name) == ROLE_NONE)
            continue;
        char *path = format_string("%s/%s", group, name);
        FileBuffer content = {};
        content.data =
            index_read_list(file, path, H5T_NATIVE_UINT8, MAX_TEXT_BYTES, &content.bytes);
        file_set_put(&files, name, content);
        free(path);
    }
    free(names);
    return files;
}

FileSet checkpoint_read_hf_assets(const char *directory) {
    Hdf5File file = index_open_file(directory, false);
    FileSet hf_assets = read_files(&file, HF_ASSETS_GROUP);
    hdf5_file_close(&file);
    return hf_assets;
}

static void read_stop_tokens(const Hdf5File *file, TokenizerRecord *record) {
    int64_t count = 0;
    int64_t *ids = index_read_list(file, STOP_TOKENS, H5T_NATIVE_INT64, MAX_STOP_TOKENS, &count);
    for (int64_t i = 0; i < count; i++) {
        if (!is_within_bounds(ids[i], 0, INT32_MAX))
            reject_corrupt_file(file, "an id in " STOP_TOKENS " is out of range");
        tokenizer_record_add_stop_token(record, ids[i]);
    }
    free(ids);
}

TokenizerRecord checkpoint_read_tokenizer(const char *directory, const char *label) {
    Hdf5File file = index_open_file(directory, false);
    uint8_t has_conversations = 0;
    bool has_record =
        attribute_try_read(&file, HAS_CONVERSATIONS, H5T_NATIVE_UINT8, &has_conversations);
    TokenizerRecord record = {
        .label = duplicate_string(label),
        .digest =
            index_has(&file, TOKENIZER_DIGEST) ? index_read_text(&file, TOKENIZER_DIGEST) : nullptr,
        .files = read_files(&file, has_record ? TOKENIZER_GROUP : HF_ASSETS_GROUP),
        .has_conversations = has_conversations};
    if (index_has(&file, STOP_TOKENS))
        read_stop_tokens(&file, &record);
    hdf5_file_close(&file);
    return record;
}

void checkpoint_info_free(CheckpointInfo *info) {
    free(info->config);
    info->config = nullptr;
}
