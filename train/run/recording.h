/* Records each step in metrics.jsonl and on the console, with its validation if it has one.
 *
 * A step with validation may be saved before its line is complete. The line is therefore pending,
 * in a separate file, until the validation ends. If the job is killed meanwhile, the job that
 * resumes from that step finds the line, and validates before it trains. A line that could not be
 * written is left pending in the same way. A failed write is stored in run->error. */
#pragma once

#include "train/run/run.h"

/* For the last completed step. Local. */
bool is_validation_due(const Run *run);

/* Both are local, and have no effect except on rank 0. */
void record_step(Run *run, const Metrics *metrics);
void record_as_pending(Run *run, const Metrics *metrics);

/* After the job's last save: leaves a line that could not be written as pending. Local. */
void keep_unwritten_metrics(Run *run);

/* Completes the pending line, unless an error ends the job first. `metrics` is null if an earlier
 * job took the step. `poll_run` is called between batches, to act on stops and errors. Collective.
 */
void validate_and_record(Run *run, const Metrics *metrics, void (*poll_run)(Run *));

/* Whether the run directory has a pending line of `step`. Collective. */
bool is_step_pending(const Run *run, int64_t step);
