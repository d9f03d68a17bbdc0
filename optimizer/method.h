/* The interface that each optimizer implements. To add one, define its OptimizerMethod in a new
 * file, as adamw.c does, and list it in FOR_EACH_OPTIMIZER (config.h). An element-wise optimizer
 * also defines its arithmetic in kernels/update_rules.h. */
#pragma once

#include "kernels/update_rules.h"
#include "optimizer/optimizer.h"

/* One update of this rank's shard of a trainable FusedParameter. */
typedef struct {
    const Optimizer *optimizer;
    OptimizerStep step;
    float gradient_scale; /* from clipping; the method multiplies the gradient by it */
    /* The members, with their unsharded shapes and their regions of the tensors below. */
    const Parameter *parameters;
    int parameter_count;
    const Shard *shard;
    const Tensor *states; /* shaped like shard->master, in the order of get_state_names */
} ShardUpdate;

typedef struct {
    /* Returns the null-terminated names of the fp32 states of `parameter`, which have its shape and
     * start as zeros. Checkpoints store them under these names, so two optimizers may share a name
     * only if it has one meaning. All members of a FusedParameter must have the same states. */
    const char *const *(*get_state_names)(const Parameter *parameter);

    /* Updates shard->master, shard->weight and the states. Called in table order on the ranks for
     * which the FusedParameter is local, so it may be collective over their groups. */
    void (*update)(const ShardUpdate *update);
} OptimizerMethod;

#define DECLARE_OPTIMIZER_METHOD(kind, name) extern const OptimizerMethod kind##_METHOD;
FOR_EACH_OPTIMIZER(DECLARE_OPTIMIZER_METHOD)

/* Implements OptimizerMethod.update with one kernel that applies `rule`. Local. */
void apply_elementwise_update(const ShardUpdate *update, UpdateRule rule);
