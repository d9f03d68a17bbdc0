/* Rejects an oversized job before engine_plan, whose time and memory grow with the tensor and
 * micro-batch counts. All functions are local. */
#pragma once

#include "engine/engine.h"

/* Returns the node's free host memory per rank. */
int64_t get_free_host_bytes(Device *device, const World *world);

/* Rejects a model with more tensors than a checkpoint can store. */
void check_tensor_count(const Config *config);

/* Rejects a step whose micro-batches need more than `host_bytes` on a rank. */
void check_batch_host_bytes(const Config *config, const Device *device, int rank_count,
                            int64_t host_bytes);

/* Rejects a model whose state, evenly sharded, needs more than `free_bytes` on a rank. */
void check_state_bytes(const Config *config, int64_t free_bytes, int rank_count, bool is_training);

/* Runs the checks above against the currently free memory. */
void check_job_size(const Config *config, Device *device, const World *world, bool is_training);
