/* The sequences of a job's first steps, from the real packer, and their context-parallel
 * partitions. Only document lengths are read. */
#pragma once

#include "options/config.h"
#include "parallel/context/batch.h"
#include "parallel/context/ring_schedule.h"

constexpr int MAX_SAMPLED_STEPS = 8;

/* One micro-batch, partitioned over the ring ranks: the attention load of each (query rank, KV
 * rank), and the ring step that computes it. Holds counts, not tokens. */
typedef struct MicroBatchProfile {
    AttentionLoadMatrix load;
    RingSchedule ring_schedule;
    AttentionLoadTotals totals;
    int64_t tokens;
    int busiest_rank;     /* the ring rank with the highest attention cost */
    double wait_fraction; /* time waiting for ring peers, as a fraction of that cost */

    uint64_t key; /* cache key: a hash of the segment lengths and the shape */
    struct MicroBatchProfile *previous;
} MicroBatchProfile;

typedef struct {
    int step_count;
    int64_t sequence_count;    /* of a step */
    SequenceSegments *sources; /* (step_count, sequence_count); one entry if !has_data */
    bool has_data;
    double tokens, pairs;        /* of the mean step */
    MicroBatchProfile *profiles; /* the cache, as a linked list */
    double search_cost;          /* of building `profiles`; see job.h */
} StepSample;

/* With a null `loader`, each sequence is one document of data.seq_len tokens. */
StepSample step_sample_create(const Config *config, Loader *loader);
void step_sample_free(StepSample *sample);

/* A step's sequences, assigned to `count` micro-batches as the prefetcher assigns them. */
typedef struct {
    StepSample *sample;
    BatchShape shape;
    const SequenceSegments *sources;
    int64_t *work;             /* attended pairs of each sequence */
    int64_t *sequence_indices; /* (count, shape.sequence_count) */
    int64_t count;
    int64_t stride; /* each profiled micro-batch represents this many consecutive ones */
} MicroBatchAssignment;

/* Chooses `stride` so that building the profiles costs about `search_budget`. */
MicroBatchAssignment assign_micro_batches_of_step(StepSample *sample, int step, BatchShape shape,
                                                  int64_t count, double search_budget);
void assignment_free(MicroBatchAssignment *assignment);

/* The attended pairs of micro-batch `index`. */
double assignment_count_pairs(const MicroBatchAssignment *assignment, int64_t index);

/* The profile of micro-batch `index`, or of its representative. The sample owns it. */
const MicroBatchProfile *assignment_get_profile(const MicroBatchAssignment *assignment,
                                                int64_t index);

/* The factor that scales the attention work of `profile` to a micro-batch with `pairs`. */
static inline double profile_get_scale(const MicroBatchProfile *profile, double pairs) {
    return profile->totals.pairs > 0 ? pairs / (double)profile->totals.pairs : 1;
}

/* ring_steps (shape.ring_size) =. Those of `ring_rank`, with ranks rotated so that it becomes
 * shape.ring_rank. */
void profile_count_ring_steps(RingStep *ring_steps, const MicroBatchProfile *profile, int ring_rank,
                              BatchShape shape);

/* The attention load of the queries of `ring_rank` in `ring_step`. */
AttentionLoad profile_get_load(const MicroBatchProfile *profile, int ring_rank, int ring_step);
