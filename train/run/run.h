/* The state of `longship train`, shared by its main loop and the modules that it calls. */
#pragma once

#include "engine/prefetcher.h"
#include "train/run/console.h"
#include "train/run/run_directory.h"
#include "train/run/run_lock.h"
#include "train/run/stop.h"
#include "train/run/trace.h"
#include "train/start/initial_state.h"

/* What a checkpoint records of the steps so far. */
typedef struct {
    TrainState state;
    int64_t non_finite_step_count;
    bool is_finished;
    bool was_step_non_finite;
} CompletedStep;

typedef struct Run {
    World *world;
    const Config *config;
    char *config_text; /* as config.yaml and checkpoints store it */
    DataSources *sources;
    InitialState *initial_state;
    Engine *engine;
    BatchPrefetcher *train_prefetcher;
    BatchPrefetcher *valid_prefetcher; /* null with no validation set */
    RunLock lock;                      /* rank 0's */
    struct Saver *saver;               /* null if checkpoint.save is false */
    struct TerminationMonitor *monitor;
    ConsoleLogger console;
    Trace trace;
    double start_seconds;      /* by get_monotonic_seconds */
    Batch probe_batch;         /* a micro-batch of this job's last update; zeroed before that */
    Metrics unwritten_metrics; /* rank 0's, after a failed write; zeroed otherwise */
    DiskBudget disk_budget;    /* rank 0's */
    /* The first error that left the weights intact. It is this rank's until has_failed is set. */
    Error error;
    _Atomic int64_t completed_step; /* that of `completed`, for other threads */
    _Atomic int64_t saved_step;     /* of the run's newest checkpoint, or NO_STEP */

    /* The rest is the same on every rank. */
    TrainState state;
    int64_t non_finite_step_count;          /* since the last update */
    bool has_gradients;                     /* this job has gradients that are not yet dumped */
    bool is_finished;                       /* the run's last step is done */
    CompletedStep completed;                /* during a step, the one before it */
    int64_t finite_state_step, probed_step; /* the last steps that passed divergence.h's checks */
    bool is_save_timer_due;
    StopReason stop;
    bool has_failed;            /* the ranks have agreed on `error` */
    CompletedStep last_updated; /* the last step of this job that made an update */
    bool saves_last_update;     /* diverged on bad data; `completed` is `last_updated` */
    char *divergence;           /* the reason that training cannot continue, or null */
} Run;

/* Whether running the same command after a save would find nothing to do. */
static inline bool run_is_at_last_step(const Run *run) {
    return run->is_finished || reaches_stop_at(run->config, run->state.step);
}

/* Whether this job takes no more steps. */
static inline bool run_is_done(const Run *run) {
    return run_is_at_last_step(run) || run->stop != NO_STOP || run->has_failed || run->divergence;
}

/* Keeps `error`, which may be zeroed, unless the run has an earlier one. Local. */
static inline void run_keep_error(Run *run, const Error *error) {
    if (run->error.status == 0 && error->status != 0)
        run->error = *error;
}

/* False if `interval` is 0. */
static inline bool is_multiple(int64_t step, int64_t interval) {
    return interval > 0 && step % interval == 0;
}
