/* Reads one shard's values from its file, and verifies each block. HDF5 only supplies the offset:
 * it would serialize the threads, and a checksum costs about as much as a read. */
#pragma once

#include "checkpoints/format.h"
#include "io/raw_file.h"

typedef struct {
    const ShardRecord *shard;
    const uint64_t *checksums;
    RawFile file;
    int64_t offset; /* of its first value */
    bool requires_finite_values;
} StoredShard;

bool are_all_finite(const float *values, int64_t count);

/* Reads the blocks that overlap `requested`, and copies the overlap to `destination`, which holds
 * that region contiguously. With a null `destination`, only verifies. */
ReadError stored_shard_read(float *destination, TensorRegion requested, const StoredShard *stored);
