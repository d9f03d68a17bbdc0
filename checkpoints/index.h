/* index.h5. Other programs read each unsharded tensor as a virtual dataset. longship does not,
 * because a missing source raises no error: it reads the manifest, whose checksums also bind each
 * rank file to this checkpoint. */
#pragma once

#include "checkpoints/checkpoint.h"
#include "checkpoints/format.h"

typedef struct {
    StoredTensor *tensors;
    ShardRecord *shards;
    uint64_t *checksums;
    int64_t tensor_count, shard_count, checksum_count;
} Manifest;

/* `info` is null for gradients. */
void index_write(const char *directory, const CheckpointInfo *info, const Manifest *manifest);

/* Writes the index except its virtual datasets, without validation: the fuzzer writes arbitrary
 * lists with it. */
void index_write_lists(const Hdf5File *file, const CheckpointInfo *info, const Manifest *manifest);

/* Shard records and checksums are read on demand: both lists grow with the rank count. */
typedef struct {
    Hdf5File file;
    StoredTensor *tensors;
    int64_t tensor_count, shard_count, checksum_count;
    hid_t shards, checksums, shard_type;
} CheckpointIndex;

CheckpointIndex index_open(const char *directory);

/* Skips the integrity header check, which reads the entire file. One rank does that for the job. */
CheckpointIndex index_reopen(const char *directory);
void index_close(CheckpointIndex *index);

/* The caller frees the results. The shards are verified to tile `tensor`. */
ShardRecord *index_read_shards(const CheckpointIndex *index, const StoredTensor *tensor);
uint64_t *index_read_checksums(const CheckpointIndex *index, const ShardRecord *shard);

/* These raise no error: they return false for an unreadable index. They acquire the HDF5 lock. */
bool is_longship_index(const char *directory);
bool index_try_read_keep_forever(const char *directory, bool *keep_forever);
