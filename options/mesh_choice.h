/* Builds a mesh from the config's degrees, or rejects them and suggests the nearest valid ones.
 * Local. */
#pragma once

#include "options/config.h"

/* For a job launched on `rank_count` ranks. Raises an input error if the degrees are invalid. */
Mesh choose_mesh(const ParallelConfig *parallel, ModelConfig shape, int rank_count);

/* Only validates the degrees. `ranks_flag` names the flag that sets `rank_count`, for the
 * message. */
void check_mesh(const ParallelConfig *parallel, ModelConfig shape, int rank_count,
                const char *ranks_flag);

/* Whether check_mesh would pass. */
bool is_mesh_valid(const ParallelConfig *parallel, ModelConfig shape, int rank_count);

/* Resets every degree but dp, which is valid for any rank count. */
void reset_mesh_to_data_parallel(ParallelConfig *parallel);

/* Returns the minimum rank count for the degrees. */
int64_t get_min_rank_count(const ParallelConfig *parallel);
