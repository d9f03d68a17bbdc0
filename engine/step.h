/* One training step: the forward and backward passes, the gradient norm and the optimizer step.
 * All functions are collective, and return the same result on every rank. */
#pragma once

#include "engine/engine.h"
#include "model/balance.h"

#include <math.h>

/* Returns the counts of a step's micro-batches, summed over all data-parallel ranks. */
BatchCounts count_step_tokens(Engine *engine, const Batch *batches);

typedef struct {
    double loss, grad_norm;
    BalanceReport balance; /* zeros for a model without experts */
} StepResult;

static inline bool is_finite_result(StepResult result) {
    return isfinite(result.loss) && isfinite(result.grad_norm);
}

/* Parameter.gradient = the gradient of the mean loss plus the load-balancing loss. */
StepResult compute_step_gradients(Engine *engine, const Batch *batches, BatchCounts counts);

/* Updates the router biases and the trainable parameters. */
void run_optimizer_step(Engine *engine, OptimizerStep step);

/* Whether every master weight and optimizer state is finite. */
bool step_has_finite_state(Engine *engine);

/* Whether the loss and the gradient are finite on one micro-batch per data-parallel rank.
 * Overwrites the gradients, and does not update the weights. */
bool step_has_finite_gradients(const Engine *engine, const Batch *batch);
