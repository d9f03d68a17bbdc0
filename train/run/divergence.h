/* Detects weights that cannot be trained on. Each check sets run->divergence, which ends the job
 * with no further save. Collective, unless it says otherwise. */
#pragma once

#include "train/run/run.h"

/* Call after each step. Detects too many non-finite steps since the last update. If that update
 * passes the checks and is unsaved, sets run->saves_last_update so that it is still saved. */
void check_non_finite_step_count(Run *run);

/* Call before a save. Detects a non-finite weight or moment. */
void check_state_is_finite(Run *run);

/* Call at a job's end, when no later step tests the last update. Detects a non-finite loss or
 * gradient on run->probe_batch, where both were finite before that update. Overwrites the
 * gradients. */
void check_last_update(Run *run);

/* Call before the update of a finite step. Swaps one of `batches` with run->probe_batch, for
 * check_last_update. Local. */
void keep_probe_batch(Run *run, Batch *batches);

/* Raises a runtime error with the arguments that skip the non-finite steps. Rank 0 only. */
[[noreturn]] void raise_divergence(const Run *run);
