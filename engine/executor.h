/* Runs a pipeline schedule on a rank's micro-batches. Both functions are asynchronous with respect
 * to the device, and collective over the world. */
#pragma once

#include "engine/engine.h"

/* engine->totals[TOTAL_LOSS] += the losses; FSDP's gradients += those of `scale` times their
 * sum. */
void execute_training(Engine *engine, const Batch *batches, float scale);

/* Batch.losses = each token's loss, on the ranks where engine_computes_loss is true. */
void execute_evaluation(Engine *engine, const Batch *batches);
