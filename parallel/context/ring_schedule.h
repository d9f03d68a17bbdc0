/* The ring schedule: the source rank of each rank's KV block in each ring step, chosen to minimize
 * waiting under the cost model. */
#pragma once

#include "parallel/context/cost.h"

/* In ring step i, rank r attends to the KV block of rank sources[i * rank_count + r]. This is a
 * Latin square: each step is a permutation, and each rank has every source once. Step 0 is the
 * identity. */
typedef struct {
    int *sources; /* the caller frees them */
    ModeledTime modeled_time;
} RingSchedule;

RingSchedule make_ring_schedule(CostModel model, AttentionLoadMatrix loads);
