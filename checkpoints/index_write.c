#include "base/heartbeat.h"
#include "base/strings.h"
#include "checkpoints/index_layout.h"
#include "io/hdf5_lock.h"

#include <math.h>
#include <string.h>

/* A list that is read in ranges has small chunks. */
constexpr int CHUNK_RECORD_COUNT = 1024;
constexpr int CHUNK_BYTES = 1 << 20;

/* HDF5 verifies the list's Fletcher-32 checksums when it reads the list. */
void index_write_list(const Hdf5File *file, const char *name, hid_t type, const void *records,
                      int64_t count) {
    bool is_read_in_ranges = strcmp(name, SHARDS) == 0 || strcmp(name, CHECKSUMS) == 0;
    int64_t max_chunk_records =
        is_read_in_ranges ? CHUNK_RECORD_COUNT : CHUNK_BYTES / (int64_t)H5Tget_size(type);
    hsize_t chunk = (hsize_t)ceil_div(count, ceil_div(count, max_chunk_records));
    hid_t properties = check_hdf5_status(file, H5Pcreate(H5P_DATASET_CREATE));
    check_hdf5_status(file, H5Pset_chunk(properties, 1, &chunk));
    check_hdf5_status(file, H5Pset_fletcher32(properties));
    hid_t space = create_dataspace(file, 1, count, 1);
    hid_t list = hdf5_dataset_create(file, name, type, space, properties);
    hdf5_dataset_write(file, list, type, (Range){0, count}, 1, records);
    check_hdf5_status(file, H5Dclose(list));
    check_hdf5_status(file, H5Sclose(space));
    check_hdf5_status(file, H5Pclose(properties));
}

static void write_manifest(const Hdf5File *file, const Manifest *manifest) {
    hid_t tensor = create_tensor_record_type(file), shard = create_shard_record_type(file);
    index_write_list(file, TENSORS, tensor, manifest->tensors, manifest->tensor_count);
    index_write_list(file, SHARDS, shard, manifest->shards, manifest->shard_count);
    index_write_list(file, CHECKSUMS, H5T_NATIVE_UINT64, manifest->checksums,
                     manifest->checksum_count);
    check_hdf5_status(file, H5Tclose(tensor));
    check_hdf5_status(file, H5Tclose(shard));
}

static void write_files(const Hdf5File *file, const char *group, const FileSet *files) {
    for (int i = 0; i < files->count; i++) {
        FileBuffer content = files->items[i].content;
        char *name = format_string("%s/%s", group, files->items[i].name);
        index_write_list(file, name, H5T_NATIVE_UINT8, content.data, content.bytes);
        free(name);
    }
}

/* The label is data.tokenizer in the config. */
static void write_tokenizer(const Hdf5File *file, const TokenizerRecord *record) {
    attribute_write(file, HAS_CONVERSATIONS, H5T_NATIVE_UINT8,
                    &(uint8_t){record->has_conversations});
    if (record->digest)
        index_write_list(file, TOKENIZER_DIGEST, H5T_NATIVE_UINT8, record->digest,
                         (int64_t)strlen(record->digest));
    if (record->stop_token_count > 0)
        index_write_list(file, STOP_TOKENS, H5T_NATIVE_INT64, record->stop_token_ids,
                         record->stop_token_count);
    write_files(file, TOKENIZER_GROUP, &record->files);
}

/* The config is stored twice: as an attribute for people, and as a list, whose size can be known
 * before it is read. */
static void write_info(const Hdf5File *file, CheckpointInfo info) {
    read_or_write_attributes(file, &info);
    const LoaderState *loader_state = &info.state.loader_state;
    if (loader_state->count > 1) {
        hid_t source = create_source_record_type(file);
        index_write_list(file, SOURCES, source, loader_state->sources, loader_state->count);
        check_hdf5_status(file, H5Tclose(source));
    }
    hid_t text = create_string_type(file, H5T_VARIABLE);
    attribute_write(file, "config", text, (const void *)&info.config);
    check_hdf5_status(file, H5Tclose(text));
    index_write_list(file, CONFIG, H5T_NATIVE_UINT8, info.config, (int64_t)strlen(info.config));
    if (info.provenance.corpus)
        index_write_corpus(file, info.provenance.corpus);
    if (info.hf_assets)
        write_files(file, HF_ASSETS_GROUP, info.hf_assets);
    if (info.provenance.tokenizer)
        write_tokenizer(file, info.provenance.tokenizer);
}

/* HDF5 resolves a relative source name against the index's directory, so a checkpoint can be
 * moved. */
static void write_virtual_dataset(const Hdf5File *file, const StoredTensor *tensor,
                                  const ShardRecord *shards) {
    int dimension_count = (int)tensor->dimension_count;
    hid_t tensor_space = create_dataspace(file, dimension_count, tensor->rows, tensor->cols);
    hid_t properties = check_hdf5_status(file, H5Pcreate(H5P_DATASET_CREATE));
    float fill_value = NAN;
    check_hdf5_status(file, H5Pset_fill_value(properties, H5T_NATIVE_FLOAT, &fill_value));
    for (const ShardRecord *shard = shards; shard < shards + tensor->shards.count; shard++) {
        TensorRegion region = shard->region;
        hid_t source =
            create_dataspace(file, dimension_count, region.rows.count, region.cols.count);
        select_region(file, tensor_space, region);
        check_hdf5_status(file, H5Pset_virtual(properties, tensor_space,
                                               make_rank_file_name(shard->rank).text, tensor->name,
                                               source));
        check_hdf5_status(file, H5Sclose(source));
    }
    check_hdf5_status(file, H5Sselect_all(tensor_space));
    check_hdf5_status(file, H5Dclose(hdf5_dataset_create(file, tensor->name, H5T_IEEE_F32LE,
                                                         tensor_space, properties)));
    check_hdf5_status(file, H5Pclose(properties));
    check_hdf5_status(file, H5Sclose(tensor_space));
}

void index_write_lists(const Hdf5File *file, const CheckpointInfo *info, const Manifest *manifest) {
    int64_t version = FORMAT_VERSION;
    attribute_write(file, VERSION, H5T_NATIVE_INT64, &version);
    if (info)
        write_info(file, *info);
    write_manifest(file, manifest);
}

void index_write(const char *directory, const CheckpointInfo *info, const Manifest *manifest) {
    hdf5_lock();
    Hdf5File file = hdf5_file_create(directory, INDEX_FILE, 0);
    index_write_lists(&file, info, manifest);
    for (int64_t i = 0; i < manifest->tensor_count; i++) {
        const StoredTensor *tensor = &manifest->tensors[i];
        hdf5_yield();
        write_virtual_dataset(&file, tensor, manifest->shards + tensor->shards.first);
        record_heartbeat();
    }
    OutputFile output = hdf5_file_finish(&file);
    hdf5_unlock();
    write_integrity_header(&output, nullptr, 0);
    output_file_close(&output);
}
