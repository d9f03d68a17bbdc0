/* A save is a transaction: every file is written and synced in a hidden directory, and one rename
 * commits it. */
#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/strings.h"
#include "checkpoints/checksum.h"
#include "checkpoints/index.h"
#include "checkpoints/stored_shard.h"
#include "io/hdf5_lock.h"
#include "kernels/kernels.h"

#include <errno.h>
#include <math.h>
#include <string.h>

/* A block has one checksum, so it is the minimum that a load reads. */
constexpr int BLOCK_BYTES = 256 << 10;
constexpr int BLOCKS_PER_WRITE = 64;

/* HDF5's metadata, measured and rounded up: for a file, for a shard in its rank's file, and for a
 * tensor and a shard in the index. */
constexpr int FILE_METADATA_BYTES = 16 << 10;
constexpr int SHARD_METADATA_BYTES = 448;
constexpr int INDEXED_TENSOR_BYTES = 576;
constexpr int INDEXED_SHARD_BYTES = 224;

/* The tensors to save, which are read from `device` or from `copy`. */
typedef struct {
    StateList states;
    bool requires_finite_values;
    Device *device;
    const float *copy; /* this rank's shards, concatenated */
} SaveContents;

static int64_t count_saved_elements(const Parameter *parameter) {
    return parameter->is_primary ? count_region_elements(get_parameter_region(parameter)) : 0;
}

/* Lists every tensor and this rank's shards, and allocates their checksums. */
static Manifest plan_manifest(StateList states, int rank) {
    int64_t count = states.count;
    Manifest manifest = {.tensors = NEW(StoredTensor, count),
                         .tensor_count = count,
                         .shards = NEW(ShardRecord, count)};
    for (int64_t i = 0; i < count; i++) {
        const Parameter *parameter = states.entries[i].parameter;
        manifest.tensors[i] = make_stored_tensor(&states.entries[i]);
        TensorRegion region = get_parameter_region(parameter);
        if (count_saved_elements(parameter) == 0)
            continue;
        ShardRecord shard = {.tensor = i,
                             .rank = rank,
                             .region = region,
                             .block_rows = count_rows_in_bytes(BLOCK_BYTES, region.cols.count),
                             .first_checksum = manifest.checksum_count};
        manifest.shards[manifest.shard_count++] = shard;
        manifest.checksum_count += count_shard_blocks(&shard);
    }
    manifest.checksums = NEW(uint64_t, manifest.checksum_count);
    return manifest;
}

static int64_t estimate_rank_file_bytes(const Manifest *manifest) {
    int64_t bytes = FILE_METADATA_BYTES + manifest->shard_count * SHARD_METADATA_BYTES;
    for (int64_t i = 0; i < manifest->shard_count; i++)
        bytes += count_region_elements(manifest->shards[i].region) * get_dtype_bytes(FP32);
    return bytes;
}

static int64_t estimate_file_set_bytes(const FileSet *files) {
    int64_t bytes = 0;
    for (int i = 0; i < files->count; i++)
        bytes += INDEXED_TENSOR_BYTES + files->items[i].content.bytes;
    return bytes;
}

/* Reads only the counts of `manifest`, which are those of all ranks. */
static int64_t estimate_index_bytes(const CheckpointInfo *info, const Manifest *manifest) {
    int64_t bytes = FILE_METADATA_BYTES + manifest->tensor_count * INDEXED_TENSOR_BYTES +
                    manifest->shard_count * INDEXED_SHARD_BYTES +
                    manifest->checksum_count * (int64_t)sizeof(uint64_t);
    if (!info)
        return bytes;
    bytes += 2 * (int64_t)strlen(info->config);
    Provenance provenance = info->provenance;
    bytes += provenance.corpus ? corpus_record_count_bytes(provenance.corpus) : 0;
    bytes += info->hf_assets ? estimate_file_set_bytes(info->hf_assets) : 0;
    bytes += provenance.tokenizer ? estimate_file_set_bytes(&provenance.tokenizer->files) : 0;
    return bytes;
}

static void free_manifest(Manifest *manifest) {
    free(manifest->tensors);
    free(manifest->shards);
    free(manifest->checksums);
}

CheckpointSize estimate_checkpoint_size(World *world, const CheckpointInfo *info,
                                        const ParameterTable *table) {
    StateList states = list_states(table, SELECT_WEIGHTS_AND_OPTIMIZER);
    Manifest manifest = plan_manifest(states, 0);
    free(states.entries);
    double rank_bytes = (double)estimate_rank_file_bytes(&manifest);
    double totals[] = {rank_bytes, (double)manifest.shard_count, (double)manifest.checksum_count};
    world_sum(world, totals, COUNT_OF(totals));
    manifest.shard_count = (int64_t)totals[1];
    manifest.checksum_count = (int64_t)totals[2];
    /* Only rank 0 has the HF assets, so its index is the largest. */
    double maxima[] = {rank_bytes, (double)estimate_index_bytes(info, &manifest)};
    world_max(world, maxima, COUNT_OF(maxima));
    free_manifest(&manifest);
    return (CheckpointSize){.total_bytes = (int64_t)(totals[0] + maxima[1]),
                            .max_file_bytes = (int64_t)fmax(maxima[0], maxima[1])};
}

/* RLIMIT_FSIZE also applies to HDF5's in-memory file, whose writes must not fail. */
static void check_file_size_limit(const char *directory, const char *name, int64_t bytes) {
    int64_t limit_bytes = get_file_size_limit();
    if (bytes > limit_bytes)
        raise_runtime_error("cannot write %s/%s: %s: it needs %s, and `ulimit -f` allows %s",
                            directory, name, strerror(EFBIG), format_bytes(bytes).text,
                            format_bytes(limit_bytes).text);
}

/* HDF5 only allocates the datasets, and `extents` receives each shard's byte range, so the HDF5
 * lock is not held while the values are written. */
static OutputFile create_rank_file(const char *directory, const Manifest *manifest,
                                   Range *extents) {
    hdf5_lock();
    Hdf5File file = hdf5_file_create(directory, make_rank_file_name(manifest->shards[0].rank).text,
                                     manifest->shard_count);
    hid_t properties = check_hdf5_status(&file, H5Pcreate(H5P_DATASET_CREATE));
    check_hdf5_status(&file, H5Pset_alloc_time(properties, H5D_ALLOC_TIME_EARLY));
    check_hdf5_status(&file, H5Pset_fill_time(properties, H5D_FILL_TIME_NEVER));
    for (int64_t i = 0; i < manifest->shard_count; i++) {
        const StoredTensor *tensor = &manifest->tensors[manifest->shards[i].tensor];
        TensorRegion region = manifest->shards[i].region;
        hid_t space = create_dataspace(&file, (int)tensor->dimension_count, region.rows.count,
                                       region.cols.count);
        hid_t dataset = hdf5_dataset_create(&file, tensor->name, H5T_IEEE_F32LE, space, properties);
        extents[i] = (Range){check_hdf5_status(&file, (int64_t)H5Dget_offset(dataset)),
                             count_region_elements(region) * get_dtype_bytes(FP32)};
        check_hdf5_status(&file, H5Dclose(dataset));
        check_hdf5_status(&file, H5Sclose(space));
        hdf5_yield();
    }
    check_hdf5_status(&file, H5Pclose(properties));
    OutputFile output = hdf5_file_finish_with_holes(&file, extents, manifest->shard_count);
    hdf5_unlock();
    return output;
}

/* Computes the shard's `checksums`, and advances `contents->copy` past it. */
static void write_shard(OutputFile *file, int64_t offset, SaveContents *contents,
                        const ShardRecord *shard, uint64_t *checksums) {
    const StateEntry *entry = &contents->states.entries[shard->tensor];
    Tensor values = *entry->shard;
    int64_t rows = shard->region.rows.count, cols = shard->region.cols.count;
    REQUIRE(values.type == FP32 && values.cols == cols);
    int64_t chunk_rows = min64(rows, BLOCKS_PER_WRITE * shard->block_rows),
            row_bytes = cols * get_dtype_bytes(FP32);
    SCOPED_BUFFER(staging, heap_allocate(contents->copy ? 0 : chunk_rows, (size_t)row_bytes));
    for (int64_t first = 0; first < rows; first += chunk_rows) {
        int64_t count = min64(chunk_rows, rows - first);
        const float *chunk = contents->copy ? contents->copy : (const float *)staging;
        if (contents->copy)
            contents->copy += count * cols;
        else
            device_read(contents->device, staging, slice_rows(values, first, count));
        if (contents->requires_finite_values && !are_all_finite(chunk, count * cols))
            raise_runtime_error("the state of %s is not finite", entry->parameter->name);
        for (int64_t row = 0; row < count; row += shard->block_rows)
            *checksums++ = compute_checksum(chunk + row * cols,
                                            min64(shard->block_rows, count - row) * row_bytes);
        output_file_write(file, chunk, (Range){offset + first * row_bytes, count * row_bytes});
    }
}

/* One attempt at a save. Its phases are local, so that error_try can catch their errors. */
typedef struct {
    const char *directory, *partial_directory;
    const CheckpointInfo *info;
    SaveContents contents;
    Manifest manifest;
} Transaction;

static void write_rank_file(void *context) {
    Transaction *transaction = context;
    const Manifest *manifest = &transaction->manifest;
    check_file_size_limit(transaction->partial_directory,
                          make_rank_file_name(manifest->shards[0].rank).text,
                          estimate_rank_file_bytes(manifest));
    Range *extents = error_add_cleanup(free, NEW(Range, manifest->shard_count));
    OutputFile file = create_rank_file(transaction->partial_directory, manifest, extents);
    for (int64_t i = 0; i < manifest->shard_count; i++) {
        const ShardRecord *shard = &manifest->shards[i];
        write_shard(&file, extents[i].first, &transaction->contents, shard,
                    manifest->checksums + shard->first_checksum);
    }
    write_integrity_header(&file, extents, manifest->shard_count);
    output_file_close(&file);
    error_remove_cleanup(extents);
    free(extents);
}

/* Frees `local_list`. On rank 0, returns all ranks' lists concatenated, and updates `*count`. */
static void *gather_list(World *world, void *local_list, int64_t *count, int64_t record_bytes) {
    int64_t bytes = 0;
    void *gathered_list = world_gather(world, local_list, *count * record_bytes, &bytes);
    *count = bytes / record_bytes;
    free(local_list);
    return gathered_list;
}

static int compare_shard_records(const void *left, const void *right) {
    const ShardRecord *a = left, *b = right;
    return cast_to_int(a->tensor != b->tensor ? a->tensor - b->tensor : a->rank - b->rank);
}

/* Sets `first_checksum` of each gathered shard, and the `shards` range of each tensor. */
static void link_manifest(Manifest *manifest) {
    int64_t checksum_count = 0, shard_count = 0;
    for (int64_t i = 0; i < manifest->shard_count; i++) {
        ShardRecord *shard = &manifest->shards[i];
        shard->first_checksum = checksum_count;
        checksum_count += count_shard_blocks(shard);
        manifest->tensors[shard->tensor].shards.count++;
    }
    qsort(manifest->shards, (size_t)manifest->shard_count, sizeof(ShardRecord),
          compare_shard_records);
    for (int64_t i = 0; i < manifest->tensor_count; i++) {
        StoredTensor *tensor = &manifest->tensors[i];
        tensor->shards.first = shard_count;
        if (!do_shards_tile_tensor(tensor, manifest->shards + shard_count))
            raise_runtime_error("internal error: the shards of tensor %s overlap or leave gaps",
                                tensor->name);
        shard_count += tensor->shards.count;
    }
}

static void discard_partial_directory(void *context) {
    remove_directory(((const Transaction *)context)->partial_directory);
}

static void make_partial_directory(void *context) {
    discard_partial_directory(context);
    make_directory(((const Transaction *)context)->partial_directory);
}

/* `directory` may exist: it holds earlier gradients, or an attempt whose last sync failed. */
static void commit_transaction(void *context) {
    Transaction *transaction = context;
    link_manifest(&transaction->manifest);
    check_file_size_limit(transaction->partial_directory, INDEX_FILE,
                          estimate_index_bytes(transaction->info, &transaction->manifest));
    index_write(transaction->partial_directory, transaction->info, &transaction->manifest);
    sync_path(transaction->partial_directory);
    if (can_replace_gradient_dump(transaction->directory))
        remove_directory(transaction->directory);
    rename_durably(transaction->partial_directory, transaction->directory);
}

/* Runs `phase` where `is_participant` is true. Returns whether it succeeded on all those ranks. */
static bool run_phase(World *world, bool is_participant, void (*phase)(void *),
                      Transaction *transaction, Error *error) {
    if (is_participant)
        error_try(error, phase, transaction);
    return !world_broadcast_error(world, error);
}

/* Takes ownership of contents.states. */
static void save_contents(World *world, const char *directory, const CheckpointInfo *info,
                          SaveContents contents, Error *caller_error) {
    SCOPED_BUFFER(partial, make_partial_path(directory));
    Transaction transaction = {directory, partial, info, contents,
                               plan_manifest(contents.states, world->rank)};
    Manifest *manifest = &transaction.manifest;
    Error error = {};
    bool is_root = world->rank == 0;
    if (run_phase(world, is_root, make_partial_directory, &transaction, &error) &&
        run_phase(world, manifest->shard_count > 0, write_rank_file, &transaction, &error)) {
        manifest->shards =
            gather_list(world, manifest->shards, &manifest->shard_count, sizeof(ShardRecord));
        manifest->checksums =
            gather_list(world, manifest->checksums, &manifest->checksum_count, sizeof(uint64_t));
        run_phase(world, is_root, commit_transaction, &transaction, &error);
    }
    /* Frees the disk for other writers. If this fails too, the next start deletes the files. */
    if (error.status != 0 && is_root)
        error_try(&error, discard_partial_directory, &transaction);
    free_manifest(manifest);
    free(contents.states.entries);
    if (caller_error)
        *caller_error = error;
    else if (error.status != 0)
        error_raise(&error);
}

void checkpoint_save(World *world, Device *device, const char *directory,
                     const CheckpointInfo *info, const ParameterTable *table, Error *error) {
    save_contents(world, directory, info,
                  (SaveContents){list_states(table, SELECT_WEIGHTS_AND_OPTIMIZER),
                                 .requires_finite_values = true, .device = device},
                  error);
}

int64_t get_checkpoint_host_bytes(const ParameterTable *table) {
    int64_t element_count = 0;
    for (int i = 0; i < table->parameter_count; i++) {
        const Parameter *parameter = &table->parameters[i];
        element_count += (1 + parameter->state_count) * count_saved_elements(parameter);
    }
    return element_count * get_dtype_bytes(FP32);
}

static void copy_state(Device *device, float *destination, const ParameterTable *table,
                       Stream stream, bool uses_cpu_kernel) {
    StateList states = list_states(table, SELECT_WEIGHTS_AND_OPTIMIZER);
    for (int64_t i = 0; i < states.count; i++) {
        const Parameter *parameter = states.entries[i].parameter;
        if (count_saved_elements(parameter) == 0)
            continue;
        Tensor values = slice_rows(*states.entries[i].shard, 0, parameter->shard_rows.count);
        if (uses_cpu_kernel)
            copy_tensor(device, make_tensor_view(destination, FP32, values.rows, values.cols),
                        values);
        else
            device_download(device, stream, destination, values);
        destination += count_saved_elements(parameter);
        record_heartbeat();
    }
    free(states.entries);
    stream_synchronize(device, stream);
}

void checkpoint_copy(Device *device, float *destination, const ParameterTable *table) {
    /* The CPU's kernel uses all of its threads. */
    copy_state(device, destination, table, device->compute, device->has_host_memory);
}

void checkpoint_copy_concurrently(Device *device, float *destination, const ParameterTable *table,
                                  Event state_ready) {
    Stream stream = stream_create(device);
    stream_wait(device, stream, state_ready);
    copy_state(device, destination, table, stream, false);
    stream_destroy(device, stream);
}

void checkpoint_save_copy(World *world, const float *source, const char *directory,
                          const CheckpointInfo *info, const ParameterTable *table, Error *error) {
    save_contents(world, directory, info,
                  (SaveContents){list_states(table, SELECT_WEIGHTS_AND_OPTIMIZER),
                                 .requires_finite_values = true, .copy = source},
                  error);
}

bool can_replace_gradient_dump(const char *directory) {
    PathKind kind = get_path_kind(directory, nullptr);
    return kind == PATH_ABSENT || (kind == PATH_DIRECTORY && has_only_checkpoint_files(directory) &&
                                   is_longship_index(directory));
}

void save_gradient_dump(World *world, Device *device, const char *directory,
                        const ParameterTable *table, Error *error) {
    save_contents(world, directory, nullptr,
                  (SaveContents){list_states(table, SELECT_GRADIENTS), .device = device}, error);
}
