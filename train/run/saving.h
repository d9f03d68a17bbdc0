/* Schedules a run's saves and pruning. A step waits only for a copy to host memory, which a
 * background thread then writes. At most one save is in flight. Collective, unless stated
 * otherwise. */
#pragma once

#include "train/run/run.h"

/* Allocates host memory for the copy. With checkpoint.save false it does nothing, and no save is
 * ever due or started. */
void saver_open(Run *run);

/* Waits until the last completed step is saved, unless the run has diverged. If that still fails
 * after checkpoint.retry_seconds, it becomes the run's error. */
void saver_close(Run *run);

/* What a save of the last completed step would record. It borrows from `run`. Local. */
CheckpointInfo make_checkpoint_info(const Run *run);

/* By this rank's clock: a timed save is due, or another attempt after a failed one. Local. */
bool has_save_timer_expired(const Run *run);

/* By checkpoint.every, or by the timer as of the last agree_on_stop. Local. */
bool is_save_due(const Run *run);

/* Whether the run saves, and has started no save of `step` or a later one. Local. */
bool needs_save(const Run *run, int64_t step);

/* Starts a save of the last completed step, unless one has been started. */
void save_start(Run *run);

/* Like save_start, from a second thread while the main thread is in a forward or backward pass.
 * `state_ready` follows the last update on the compute stream. Waits for one attempt. */
void save_concurrently(Run *run, Event state_ready);

/* Prints "saved" for a save that has ended. Local. */
void save_poll(Run *run);

/* Names the newest checkpoint and the steps up to `step` that it lacks. The caller frees the text.
 * Local, from any thread. */
char *describe_saved_steps(const Run *run, int64_t step);
