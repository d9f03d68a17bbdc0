/* Estimates a step's time and traffic by simulating the job's ranks.
 *
 * One rank of each pipeline stage is timed, with the work of the stage's slowest rank in every
 * micro-batch. The schedule's exchanges then align the stages on a common clock. */
#pragma once

#include "planner/simulated_rank.h"

typedef struct {
    double seconds[TIME_PART_COUNT]; /* mean over stages; they sum to the step's time */
    double received[AXIS_COUNT];     /* bytes; maximum over ranks */
} StepCost;

typedef struct {
    StepCost mean, steps[MAX_SAMPLED_STEPS]; /* of the sample's steps */
    double seconds;                          /* of the mean step */
    bool covers_every_rank;    /* bytes were counted on all ranks, not one per stage */
    bool covers_every_layout;  /* every micro-batch was partitioned (stride 1) */
    int64_t micro_batch_count; /* maximum simulated; the rest are extrapolated */
    double search_cost;        /* of this estimate, excluding its profiles */
} Estimate;

/* Simulates as much of the step as `search_budget` (job.h) approximately allows. With
 * `allows_every_rank`, bytes are counted on every rank if the budget suffices. */
Estimate estimate_step(const PlanJob *job, const MemoryFootprint *footprint, StepSample *sample,
                       double search_budget, bool allows_every_rank);

/* Over the sampled sequences, as in metrics.jsonl. `traffic` is NaN if ring_size is 1. */
typedef struct {
    double imbalance, traffic;
} ContextParallelRatios;

/* Pass the `search_budget` of an earlier estimate_step to reuse its cached profiles. */
ContextParallelRatios compute_context_parallel_ratios(const PlanJob *job,
                                                      const MemoryFootprint *footprint,
                                                      StepSample *sample, double search_budget);
