/* The checkpoint format: file names, tensor names, and the records that locate each shard.
 * docs/checkpoints.md describes it, and stored runs depend on it. */
#pragma once

#include "checkpoints/hdf5_file.h"
#include "parallel/parameters.h"

#define INDEX_FILE "index.h5"

constexpr int FORMAT_VERSION = 1;
constexpr int STORED_NAME_BYTES = 128;

/* Limits on an index's counts, far above real use. docs/commands.md lists them. */
constexpr int MAX_TENSORS = 1 << 22;
constexpr int MAX_FILES = 1 << 22;
constexpr int MAX_TEXT_BYTES = 1 << 30;
#define MAX_ELEMENTS (INT64_C(1) << 40) /* in one tensor */
#define MAX_COUNT (INT64_C(1) << 60)    /* of steps, tokens and other counters */

static inline bool is_within_bounds(int64_t value, int64_t min, int64_t max) {
    return value >= min && value <= max;
}

/* The HDF5 groups. An optimizer state is in a subgroup with its name, such as optimizer/m. */
#define WEIGHT_GROUP "model"
#define OPTIMIZER_GROUP "optimizer"
#define GRADIENT_GROUP "gradients"

typedef enum { SELECT_WEIGHTS, SELECT_WEIGHTS_AND_OPTIMIZER, SELECT_GRADIENTS } StateSelection;

/* A parameter's master weight, its gradient, or one of its optimizer states. */
typedef struct {
    const Parameter *parameter;
    const char *group;
    const char *optimizer_state; /* its name in OPTIMIZER_GROUP, and null in the other groups */
    const Tensor *shard;
} StateEntry;

typedef struct {
    StateEntry *entries;
    int64_t count;
} StateList;

/* Returns the selected tensors in storage order, which is the same on every rank. A parameter that
 * is not trainable has only its weight. The caller frees `entries`. */
[[nodiscard]] StateList list_states(const ParameterTable *table, StateSelection selection);

/* Returns this rank's region of the unsharded tensor, which may be empty. */
TensorRegion get_parameter_region(const Parameter *parameter);

/* An unsharded tensor. `shards` is a range of the manifest's shard list. */
typedef struct {
    char name[STORED_NAME_BYTES]; /* with its group: "optimizer/m/model.norm.weight" */
    int64_t dimension_count, rows, cols;
    Range shards;
} StoredTensor;

/* The result's `shards` is empty. */
StoredTensor make_stored_tensor(const StateEntry *entry);

/* The region of a tensor that one rank wrote, under the tensor's name. Each block of `block_rows`
 * rows has a checksum; they are consecutive in the checksum list, from `first_checksum`. */
typedef struct {
    int64_t tensor, rank;
    TensorRegion region;
    int64_t block_rows, first_checksum;
} ShardRecord;

int64_t count_shard_blocks(const ShardRecord *shard);

/* Whether `shards` cover each element of `tensor` exactly once. */
bool do_shards_tile_tensor(const StoredTensor *tensor, const ShardRecord *shards);

int64_t count_region_elements(TensorRegion region);
TensorRegion intersect_regions(TensorRegion a, TensorRegion b);

/* Returns the number of rows of `cols` floats that fit in `bytes`, but at least 1. */
int64_t count_rows_in_bytes(int64_t bytes, int64_t cols);

typedef struct {
    char text[32];
} FileName;
FileName make_rank_file_name(int64_t rank);

/* Whether `directory` contains only an index and rank files. */
bool has_only_checkpoint_files(const char *directory);
