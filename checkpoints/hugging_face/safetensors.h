/* Reads the safetensors of a directory: model.safetensors, or the shards that an index names. A
 * file is a header's length, a JSON header, and then the tensors concatenated. Local. */
#pragma once

#include "checkpoints/hdf5_file.h"
#include "checkpoints/hugging_face/number_format.h"
#include "io/files.h"

#define SINGLE_FILE "model.safetensors"
#define SHARD_INDEX "model.safetensors.index.json"

constexpr int MAX_DIMENSIONS = 3;

typedef struct {
    int dimension_count;
    int64_t sizes[MAX_DIMENSIONS]; /* zeros follow the last */
} SafeTensorShape;

typedef struct {
    char *name;
    const char *path;
    NumberFormat format;
    SafeTensorShape shape;
    Range bytes; /* in the file */
} SafeTensor;

typedef struct {
    StringList paths;
    SafeTensor *tensors; /* sorted by name */
    int64_t count;
} SafeTensors;

/* Reads every header, and checks it against its file's length. */
SafeTensors safetensors_open(const char *directory);
void safetensors_close(SafeTensors *files);

/* Null if there is none. */
const SafeTensor *safetensors_find(const SafeTensors *files, const char *name);

/* Reads only `region` of `tensor`, viewed as a matrix of `cols` columns. */
void safetensors_read(float *destination, const SafeTensor *tensor, int64_t cols,
                      TensorRegion region);
