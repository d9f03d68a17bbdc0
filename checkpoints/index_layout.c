#include "checkpoints/index_layout.h"

#include "base/strings.h"

typedef struct {
    const char *name;
    size_t offset;
} Column;

static const Column tensor_columns[] = {
    {"dimensions", offsetof(StoredTensor, dimension_count)},
    {"rows", offsetof(StoredTensor, rows)},
    {"cols", offsetof(StoredTensor, cols)},
    {"first_piece", offsetof(StoredTensor, shards.first)},
    {"pieces", offsetof(StoredTensor, shards.count)},
};

static const Column shard_columns[] = {
    {"tensor", offsetof(ShardRecord, tensor)},
    {"rank", offsetof(ShardRecord, rank)},
    {"first_row", offsetof(ShardRecord, region.rows.first)},
    {"rows", offsetof(ShardRecord, region.rows.count)},
    {"first_col", offsetof(ShardRecord, region.cols.first)},
    {"cols", offsetof(ShardRecord, region.cols.count)},
    {"block_rows", offsetof(ShardRecord, block_rows)},
    {"first_checksum", offsetof(ShardRecord, first_checksum)},
};

static const Column source_columns[] = {
    {"epoch", offsetof(SourceState, position.epoch)},
    {"window", offsetof(SourceState, position.block)},
    {"row", offsetof(SourceState, position.sequence)},
    {"taken", offsetof(SourceState, sampled_count)},
    {"fingerprint", offsetof(SourceState, fingerprint)},
};

static hid_t create_record_type(const Hdf5File *file, size_t bytes, const Column *columns,
                                int count) {
    hid_t type = check_hdf5_status(file, H5Tcreate(H5T_COMPOUND, bytes));
    for (int i = 0; i < count; i++)
        check_hdf5_status(file,
                          H5Tinsert(type, columns[i].name, columns[i].offset, H5T_NATIVE_INT64));
    return type;
}

hid_t create_string_type(const Hdf5File *file, size_t bytes) {
    hid_t type = check_hdf5_status(file, H5Tcopy(H5T_C_S1));
    check_hdf5_status(file, H5Tset_size(type, bytes));
    check_hdf5_status(file, H5Tset_cset(type, H5T_CSET_UTF8));
    return type;
}

hid_t create_tensor_record_type(const Hdf5File *file) {
    hid_t type =
        create_record_type(file, sizeof(StoredTensor), tensor_columns, COUNT_OF(tensor_columns));
    hid_t name = create_string_type(file, STORED_NAME_BYTES);
    check_hdf5_status(file, H5Tinsert(type, "name", offsetof(StoredTensor, name), name));
    check_hdf5_status(file, H5Tclose(name));
    return type;
}

hid_t create_shard_record_type(const Hdf5File *file) {
    return create_record_type(file, sizeof(ShardRecord), shard_columns, COUNT_OF(shard_columns));
}

hid_t create_source_record_type(const Hdf5File *file) {
    return create_record_type(file, sizeof(SourceState), source_columns, COUNT_OF(source_columns));
}

static void read_or_write_attribute(const Hdf5File *file, const char *name, hid_t type,
                                    void *value) {
    if (file->is_writing)
        attribute_write(file, name, type, value);
    else if (!attribute_try_read(file, name, type, value))
        reject_corrupt_file(file, format_string("cannot read its attribute %s", name));
}

static void read_or_write_count(const Hdf5File *file, const char *name, int64_t *count) {
    read_or_write_attribute(file, name, H5T_NATIVE_INT64, count);
    if (!file->is_writing && !is_within_bounds(*count, 0, MAX_COUNT))
        reject_corrupt_file(file, format_string("its attribute %s is out of range", name));
}

static void read_or_write_flag(const Hdf5File *file, const char *name, bool *flag) {
    uint8_t byte = *flag;
    read_or_write_attribute(file, name, H5T_NATIVE_UINT8, &byte);
    *flag = byte != 0;
}

void read_or_write_attributes(const Hdf5File *file, CheckpointInfo *info) {
    TrainState *state = &info->state;
    SamplerPosition *position = &state->loader_state.sources[0].position;
    read_or_write_count(file, "step", &state->step);
    read_or_write_count(file, "updates", &state->update_count);
    read_or_write_count(file, "tokens", &state->token_count);
    read_or_write_count(file, "data_epoch", &position->epoch);
    read_or_write_count(file, "data_window", &position->block);
    read_or_write_count(file, "data_row", &position->sequence);
    read_or_write_attribute(file, "data_fingerprint", H5T_NATIVE_UINT64, &state->data_fingerprint);
    read_or_write_count(file, "total_steps", &info->total_steps);
    read_or_write_flag(file, "finished", &info->is_finished);
    read_or_write_flag(file, "marked", &info->keep_forever);
    /* The last two are optional. */
    if (!file->is_writing && !check_hdf5_status(file, H5Aexists(file->id, "last_update"))) {
        state->last_update_step = state->step;
        return;
    }
    read_or_write_count(file, "last_update", &state->last_update_step);
    read_or_write_count(file, "non_finite_steps", &info->non_finite_step_count);
}
