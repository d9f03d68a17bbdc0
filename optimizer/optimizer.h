/* The optimizer owns the named states of every trainable parameter, and updates the master weights
 * from the reduced gradients. method.h has what differs between optimizers. */
#pragma once

#include "optimizer/config.h"
#include "parallel/fsdp.h"

/* This rank's states for one FusedParameter, each shaped like Shard.master. Unused ones are absent.
 */
typedef struct {
    Tensor tensors[MAX_OPTIMIZER_STATES];
} ShardStates;

typedef struct {
    OptimizerConfig config;
    Fsdp *fsdp;
    ShardStates *states; /* indexed like fsdp->shards */
} Optimizer;

/* Returns the number of states that the configured optimizer has for a trainable `parameter`. */
int count_optimizer_states(const OptimizerConfig *config, const Parameter *parameter);

/* Names the states of every trainable parameter in fsdp->table, unless the job does not train. The
 * functions up to optimizer_step are local. */
Optimizer optimizer_create(const OptimizerConfig *config, Fsdp *fsdp);
void optimizer_free(Optimizer *optimizer);

/* Call after fsdp_allocate_buffers. Also sets every local parameter's state shards. */
void optimizer_allocate_buffers(Optimizer *optimizer, Arena *arena);

void optimizer_zero_states(const Optimizer *optimizer);

/* total (1, 1) fp64 += the sum of this rank's master weights and states, which is finite only if
 * all of them are. */
void optimizer_sum_weights_and_states(const Optimizer *optimizer, Tensor total);

typedef struct {
    double lr;
    double grad_norm; /* global, before clipping */
    int64_t number;   /* of this update, from 1 */
} OptimizerStep;

/* Clips the gradients, updates every trainable parameter and synchronizes the weights. Collective.
 */
void optimizer_step(const Optimizer *optimizer, OptimizerStep step);
