/* A job to plan, and its memory footprint as counted by the arena allocator. */
#pragma once

#include "engine/engine.h"
#include "planner/hardware.h"

/* Owns no memory, so it can be copied by value and modified. */
typedef struct {
    Config config; /* fully resolved */
    const Hardware *hardware;
    int rank_count;
    Device device; /* only the backend's memory parameters; has no kernels */
} PlanJob;

PlanJob job_create(const Config *config, const Hardware *hardware, int rank_count);

Mesh job_get_mesh(const PlanJob *job);
DType job_get_dtype(const PlanJob *job);
int64_t job_count_micro_batches(const PlanJob *job);
int job_count_ranks_per_node(const PlanJob *job);

/* The multiplier of the hardware's rates for one rank: its core count, or 1 on a GPU. */
double job_count_compute_units(const PlanJob *job);

/* The first rank of pipeline stage `stage`. It has the stage's maximum memory and work, because
 * uneven partitions put the larger shards first. */
int get_stage_first_rank(Mesh mesh, int stage);

typedef struct {
    int rank;    /* the first rank with the largest arena */
    Arena arena; /* that rank's byte counts */
    int64_t offloaded_bytes, checkpoint_bytes, batch_bytes; /* host memory; maxima over ranks */
    int64_t available_bytes;                                /* per rank, for the arena */
    int64_t available_host_bytes;                           /* per rank, excluding the arena */
    int64_t parameter_count;
    BatchShape batch; /* of each stage's first rank */
    bool fits;
} MemoryFootprint;

/* Raises an input error if planning the job would itself take too much time and memory. */
void job_check_size(const PlanJob *job);

/* With `stop_early`, returns at the first stage that does not fit. */
MemoryFootprint job_compute_footprint(const PlanJob *job, bool stop_early);

/* Search costs and budgets measure the planner's work, in units of about one simulated kernel call.
 * They are counted, not timed, so that plans are reproducible across machines. These estimate the
 * cost of one engine_plan, and of simulating one micro-batch through the whole model. */
double estimate_engine_search_cost(const PlanJob *job);
double estimate_micro_batch_search_cost(const PlanJob *job);
