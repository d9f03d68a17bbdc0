/* Loads on any mesh: each local shard is assembled from the stored shards that it overlaps. */
#include "base/heap.h"
#include "base/strings.h"
#include "checkpoints/index.h"
#include "checkpoints/stored_shard.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

constexpr int STAGING_BYTES = 16 << 20; /* per transfer to a GPU */
constexpr int MAX_OPEN_FILES = 64;      /* the rank count may exceed RLIMIT_NOFILE */

typedef struct CheckpointReader {
    const char *directory;
    CheckpointIndex index;
    int64_t next_tensor; /* the tensor after the one last found */
    struct {
        int64_t rank;
        Hdf5File file;
    } open_files[MAX_OPEN_FILES];
    bool *is_header_checked; /* indexed by rank */
    float *staging;          /* host buffer for transfers to the device */
    int64_t staging_capacity;
    bool requires_finite_values;
    char *corruption_error; /* the first one found; it stops further reads */
} Reader;

static Reader *reader_open(const char *directory, CheckpointIndex index) {
    Reader *reader = NEW(Reader, 1);
    reader->directory = directory;
    reader->index = index;
    reader->is_header_checked = NEW(bool, MAX_FILES);
    return reader;
}

/* Returns `reader->corruption_error`, which the caller frees. */
static char *reader_close(Reader *reader) {
    char *corruption_error = reader->corruption_error;
    for (int i = 0; i < MAX_OPEN_FILES; i++)
        hdf5_file_close(&reader->open_files[i].file);
    index_close(&reader->index);
    free(reader->is_header_checked);
    free(reader->staging);
    free(reader);
    return corruption_error;
}

static const Hdf5File *open_rank_file(Reader *reader, int64_t rank) {
    int64_t slot = rank % MAX_OPEN_FILES;
    Hdf5File *file = &reader->open_files[slot].file;
    if (!file->path || reader->open_files[slot].rank != rank) {
        hdf5_file_close(file);
        *file = hdf5_file_try_open(reader->directory, make_rank_file_name(rank).text,
                                   reader->is_header_checked[rank]);
        reader->open_files[slot].rank = rank;
        reader->is_header_checked[rank] = file->id >= 0;
    }
    return file;
}

static bool matches_shard_record(const Hdf5File *file, hid_t dataset, const StoredTensor *tensor,
                                 TensorRegion region) {
    hsize_t sizes[H5S_MAX_RANK] = {1, 1};
    hid_t space = check_hdf5_status(file, H5Dget_space(dataset));
    int64_t dimension_count =
        check_hdf5_status(file, H5Sget_simple_extent_dims(space, sizes, nullptr));
    check_hdf5_status(file, H5Sclose(space));
    return dimension_count == tensor->dimension_count && sizes[0] == (hsize_t)region.rows.count &&
           sizes[1] == (hsize_t)region.cols.count &&
           is_within_bounds((int64_t)H5Dget_offset(dataset), 0,
                            hdf5_file_get_bytes(file) -
                                count_region_elements(region) * get_dtype_bytes(FP32));
}

/* Reads and verifies the blocks of `shard` that overlap `requested`. With a null `destination`,
 * only verifies. */
static void read_shard(Reader *reader, float *destination, TensorRegion requested,
                       const StoredTensor *tensor, const ShardRecord *shard) {
    if (reader->corruption_error ||
        count_region_elements(intersect_regions(requested, shard->region)) == 0)
        return;
    const Hdf5File *file = open_rank_file(reader, shard->rank);
    hid_t dataset = file->id < 0 ? file->id : hdf5_dataset_try_open(file, tensor->name);
    if (dataset < 0) {
        reader->corruption_error =
            describe_file_corruption(file, file->id < 0 ? file->error : get_hdf5_error());
        return;
    }
    ReadError error = {.text = "a tensor is not stored as the index says"};
    if (matches_shard_record(file, dataset, tensor, shard->region)) {
        uint64_t *checksums = index_read_checksums(&reader->index, shard);
        StoredShard stored = {.shard = shard,
                              .checksums = checksums,
                              .file = {hdf5_file_get_descriptor(file), hdf5_file_get_bytes(file)},
                              .offset = (int64_t)H5Dget_offset(dataset),
                              .requires_finite_values = reader->requires_finite_values};
        error = stored_shard_read(destination, requested, &stored);
        free(checksums);
    }
    if (error.text[0])
        reader->corruption_error = describe_file_corruption(file, error);
    check_hdf5_status(file, H5Dclose(dataset));
}

static void load_region(Reader *reader, const StoredTensor *tensor, TensorRegion region,
                        Device *device, Tensor destination) {
    REQUIRE(destination.type == FP32 && destination.cols == region.cols.count &&
            tensor_is_contiguous(destination));
    ShardRecord *shards = index_read_shards(&reader->index, tensor);
    bool is_direct = device->has_host_memory;
    int64_t chunk_rows =
        is_direct ? region.rows.count
                  : min64(region.rows.count, count_rows_in_bytes(STAGING_BYTES, destination.cols));
    if (!is_direct && reader->staging_capacity < chunk_rows * destination.cols) {
        reader->staging_capacity = chunk_rows * destination.cols;
        reader->staging = heap_resize(reader->staging, reader->staging_capacity, sizeof(float));
    }
    for (int64_t first = 0; first < region.rows.count && !reader->corruption_error;
         first += chunk_rows) {
        int64_t count = min64(chunk_rows, region.rows.count - first);
        TensorRegion requested = {{region.rows.first + first, count}, region.cols};
        for (int64_t i = 0; i < tensor->shards.count; i++)
            read_shard(reader, is_direct ? destination.data : reader->staging, requested, tensor,
                       &shards[i]);
        if (!is_direct)
            device_write(device, slice_rows(destination, first, count), reader->staging);
    }
    free(shards);
}

static char *format_shape(const StoredTensor *tensor) {
    return tensor->dimension_count == 1
               ? format_string("(%" PRId64 ")", tensor->rows)
               : format_string("(%" PRId64 ", %" PRId64 ")", tensor->rows, tensor->cols);
}

[[noreturn]] static void reject_missing_tensor(const char *directory, const char *name) {
    if (strncmp(name, OPTIMIZER_GROUP "/", strlen(OPTIMIZER_GROUP "/")) != 0)
        raise_input_error("%s has no tensor %s, which this model needs", directory, name);
    raise_input_error(
        "%s has no optimizer state %s: it was saved with another optimizer.name, or without "
        "training that parameter. To load only its weights, start a new run.dir with "
        "model.from, and without `optimizer` in train.carry",
        directory, name);
}

/* Tensors are usually requested in storage order, so the search starts at `next_tensor`. */
static const StoredTensor *find_tensor(Reader *reader, const StoredTensor *expected) {
    const CheckpointIndex *index = &reader->index;
    for (int64_t searched_count = 0; searched_count < index->tensor_count; searched_count++) {
        const StoredTensor *tensor = &index->tensors[reader->next_tensor];
        reader->next_tensor = (reader->next_tensor + 1) % index->tensor_count;
        if (strcmp(tensor->name, expected->name) != 0)
            continue;
        if (tensor->dimension_count != expected->dimension_count ||
            tensor->rows != expected->rows || tensor->cols != expected->cols)
            raise_input_error("%s: %s has the shape %s there, but %s in this model",
                              reader->directory, tensor->name, format_shape(tensor),
                              format_shape(expected));
        return tensor;
    }
    reject_missing_tensor(reader->directory, expected->name);
}

char *load_checkpoint(Device *device, const char *directory, const ParameterTable *table,
                      bool loads_optimizer) {
    Reader *reader = reader_open(directory, index_reopen(directory));
    StateList states =
        list_states(table, loads_optimizer ? SELECT_WEIGHTS_AND_OPTIMIZER : SELECT_WEIGHTS);
    for (int64_t i = 0; i < states.count; i++) {
        const StateEntry *entry = &states.entries[i];
        StoredTensor expected = make_stored_tensor(entry);
        const StoredTensor *tensor = find_tensor(reader, &expected);
        TensorRegion region = get_parameter_region(entry->parameter);
        if (count_region_elements(region) > 0)
            load_region(reader, tensor, region, device, *entry->shard);
    }
    free(states.entries);
    return reader_close(reader);
}

CheckpointReader *checkpoint_open(const char *directory) {
    return reader_open(directory, index_open(directory));
}

void checkpoint_read(CheckpointReader *reader, float *destination, const TensorShape *shape,
                     Range rows) {
    StoredTensor requested = {
        .dimension_count = shape->dimension_count, .rows = shape->rows, .cols = shape->cols};
    snprintf(requested.name, sizeof requested.name, "%s/%s", WEIGHT_GROUP, shape->name);
    const StoredTensor *tensor = find_tensor(reader, &requested);
    ShardRecord *shards = index_read_shards(&reader->index, tensor);
    for (int64_t i = 0; i < tensor->shards.count; i++)
        read_shard(reader, destination, (TensorRegion){rows, {0, shape->cols}}, tensor, &shards[i]);
    free(shards);
    if (reader->corruption_error)
        reject_corrupt_checkpoint(reader->corruption_error);
}

void checkpoint_close(CheckpointReader *reader) { free(reader_close(reader)); }

char *checkpoint_verify(const char *directory, int part_index, int part_count,
                        bool requires_finite_values) {
    Reader *reader = reader_open(directory, index_reopen(directory));
    reader->requires_finite_values = requires_finite_values;
    for (int64_t i = 0; i < reader->index.tensor_count; i++) {
        const StoredTensor *tensor = &reader->index.tensors[i];
        ShardRecord *shards = index_read_shards(&reader->index, tensor);
        for (int64_t j = 0; j < tensor->shards.count; j++)
            if (shards[j].rank % part_count == part_index)
                read_shard(reader, nullptr, shards[j].region, tensor, &shards[j]);
        free(shards);
    }
    return reader_close(reader);
}

TensorShape *checkpoint_read_shapes(const char *directory, int64_t *count) {
    CheckpointIndex index = index_open(directory);
    TensorShape *shapes = NEW(TensorShape, index.tensor_count);
    const char *group = WEIGHT_GROUP;
    size_t length = strlen(group);
    *count = 0;
    for (int64_t i = 0; i < index.tensor_count; i++) {
        const StoredTensor *tensor = &index.tensors[i];
        if (strncmp(tensor->name, group, length) != 0 || tensor->name[length] != '/')
            continue;
        TensorShape *shape = &shapes[(*count)++];
        *shape = (TensorShape){.dimension_count = cast_to_int(tensor->dimension_count),
                               .rows = tensor->rows,
                               .cols = tensor->cols};
        snprintf(shape->name, NAME_BYTES, "%.*s", NAME_BYTES - 1, tensor->name + length + 1);
    }
    index_close(&index);
    return shapes;
}
