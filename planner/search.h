/* Searches a job's meshes and memory settings. None of them changes the experiment. */
#pragma once

#include "planner/estimate.h"

typedef struct {
    PlanJob job;
    int64_t peak_bytes;
    double seconds;
} Candidate;

typedef struct {
    Candidate *items; /* those that fit, fastest first; one per mesh and CP method */
    int count;
    int mesh_count;            /* valid meshes */
    int tried_mesh_count;      /* before the budget was exhausted */
    int timed_candidate_count; /* including those not in `items` */
} Ranking;

/* The job's configured mesh need not be valid for its rank_count. The caller frees `items`. */
Ranking search_meshes(const PlanJob *job, StepSample *sample);

/* Finds a variant of `job` that fits: on the same mesh, else on the same rank count, else on the
 * first doubled rank count that fits. `seconds` is not estimated; job.rank_count is 0 if none
 * fits. */
Candidate find_fitting_candidate(const PlanJob *job);

/* The space-separated key=value overrides that turn `base` into `target`. The caller frees them. */
char *format_overrides_between(const PlanJob *base, const PlanJob *target);
