/* One training step: its batches, gradients, update and metrics. */
#pragma once

#include "train/run/run.h"

/* Starts prefetching the next step's batches, if the job has another step. run_train_step calls it
 * for the following step. Local. */
void request_next_batches(Run *run);

/* Advances run->state by one step, and fills in `metrics`. Returns false, without running the step,
 * if any rank has an error, such as a failed data read. Collective. */
bool run_train_step(Run *run, Metrics *metrics);
