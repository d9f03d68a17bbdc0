#include "checkpoints/format.h"

#include "base/heap.h"
#include "base/random.h"
#include "io/files.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>

StateList list_states(const ParameterTable *table, StateSelection selection) {
    const Parameter *parameters = table->parameters, *end = parameters + table->parameter_count;
    int max_state_count = selection == SELECT_WEIGHTS_AND_OPTIMIZER ? MAX_OPTIMIZER_STATES : 0;
    StateList list = {NEW(StateEntry, (1 + max_state_count) * (int64_t)table->parameter_count), 0};
    for (const Parameter *parameter = parameters; parameter < end; parameter++)
        if (selection != SELECT_GRADIENTS)
            list.entries[list.count++] =
                (StateEntry){parameter, WEIGHT_GROUP, nullptr, &parameter->master};
        else if (parameter->trainable)
            list.entries[list.count++] =
                (StateEntry){parameter, GRADIENT_GROUP, nullptr, &parameter->gradient};
    for (int i = 0; i < max_state_count; i++)
        for (const Parameter *parameter = parameters; parameter < end; parameter++)
            if (i < parameter->state_count)
                list.entries[list.count++] =
                    (StateEntry){parameter, OPTIMIZER_GROUP, parameter->states[i].name,
                                 &parameter->states[i].shard};
    return list;
}

TensorRegion get_parameter_region(const Parameter *parameter) {
    return parameter->is_local ? (TensorRegion){parameter->shard_rows, parameter->local_cols}
                               : (TensorRegion){{0, 0}, {0, 0}};
}

StoredTensor make_stored_tensor(const StateEntry *entry) {
    const Parameter *parameter = entry->parameter;
    StoredTensor tensor = {
        .dimension_count = parameter->dimensions, .rows = parameter->rows, .cols = parameter->cols};
    if (entry->optimizer_state)
        snprintf(tensor.name, sizeof tensor.name, "%s/%s/%s", entry->group, entry->optimizer_state,
                 parameter->name);
    else
        snprintf(tensor.name, sizeof tensor.name, "%s/%s", entry->group, parameter->name);
    return tensor;
}

int64_t count_shard_blocks(const ShardRecord *shard) {
    return ceil_div(shard->region.rows.count, shard->block_rows);
}

/* The area of `region`, modulo 2^64, after hashing each row and column boundary. Regions that tile
 * a tensor still sum to its hashed area. With true areas a gap and an overlap of equal size would
 * cancel; here they do not, so one sum tests the tiling. */
static uint64_t compute_hashed_area(TensorRegion region) {
    Range sides[] = {region.rows, region.cols};
    uint64_t area = 1;
    for (uint64_t axis = 0; axis < 2; axis++) {
        uint64_t first = (uint64_t)sides[axis].first, end = first + (uint64_t)sides[axis].count;
        area *= random_bits(axis, end) - random_bits(axis, first);
    }
    return area;
}

bool do_shards_tile_tensor(const StoredTensor *tensor, const ShardRecord *shards) {
    uint64_t area = 0;
    for (int64_t i = 0; i < tensor->shards.count; i++) {
        if (shards[i].region.rows.count < 1 || shards[i].region.cols.count < 1 ||
            shards[i].block_rows < 1)
            return false;
        area += compute_hashed_area(shards[i].region);
    }
    return area == compute_hashed_area((TensorRegion){{0, tensor->rows}, {0, tensor->cols}});
}

int64_t count_region_elements(TensorRegion region) { return region.rows.count * region.cols.count; }

TensorRegion intersect_regions(TensorRegion a, TensorRegion b) {
    return (TensorRegion){intersect_ranges(a.rows, b.rows), intersect_ranges(a.cols, b.cols)};
}

int64_t count_rows_in_bytes(int64_t bytes, int64_t cols) {
    return max64(1, bytes / (cols * get_dtype_bytes(FP32)));
}

FileName make_rank_file_name(int64_t rank) {
    FileName name;
    snprintf(name.text, sizeof name.text, "rank-%05" PRId64 ".h5", rank);
    return name;
}

bool has_only_checkpoint_files(const char *directory) {
    StringList names = list_directory(directory);
    bool has_only = true;
    for (int i = 0; i < names.count && has_only; i++)
        has_only =
            fnmatch("@(" INDEX_FILE "|rank-+([0-9]).h5)", names.items[i], FNM_EXTMATCH) == 0 &&
            get_path_kind(directory, names.items[i]) == PATH_FILE;
    string_list_free(&names);
    return has_only;
}
