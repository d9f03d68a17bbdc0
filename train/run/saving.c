#include "train/run/saving.h"

#include "base/clock.h"
#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/strings.h"
#include "engine/job_size.h"
#include "parallel/comm/duplicate_world.h"
#include "train/run/run_directory.h"

#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

/* The delay between attempts doubles from the first to the last of these. */
static constexpr double MIN_RETRY_DELAY_SECONDS = 0.25;
static constexpr double MAX_RETRY_DELAY_SECONDS = 8;

typedef struct Saver {
    Run *run;
    const Config *config;
    Device *device;
    const ParameterTable *table;
    World *world;     /* a duplicate, for the writer thread */
    float *host_copy; /* null if host memory is insufficient; saves are then synchronous */
    bool is_pinned;

    CheckpointInfo info; /* of the latest save; initially only `state` is set */
    bool was_step_non_finite;
    double start_seconds;
    double retry_seconds; /* for how long the thread repeats a failed attempt */
    atomic_bool is_retry_cancelled;
    Error error;                 /* of the latest attempt */
    Error metrics_error;         /* of the sync of the metrics, which does not prevent a save */
    int64_t first_unpruned_step; /* PruneOptions.first_step for the next pruning */
    bool has_evicted;
    char *checkpoint_directory; /* non-null while a save is in flight */
    pthread_t thread;
    bool has_thread;
    atomic_bool has_ended;
} Saver;

static bool has_host_memory_on_all_ranks(World *world, const Engine *engine, int64_t bytes) {
    int64_t free_bytes = get_free_host_bytes(engine->device, world) - engine->batch_host_bytes;
    double shortfall_bytes = (double)bytes - 0.9 * (double)free_bytes;
    world_max(world, &shortfall_bytes, 1);
    if (shortfall_bytes > 0)
        warn("asynchronous checkpointing needs %s more host memory on at least one rank; saving "
             "synchronously",
             format_bytes((int64_t)shortfall_bytes).text);
    return shortfall_bytes <= 0;
}

static void allocate_host_copy(Saver *saver, World *world) {
    int64_t bytes = get_checkpoint_host_bytes(saver->table);
    if (!has_host_memory_on_all_ranks(world, saver->run->engine, bytes))
        return;
    float *pinned_copy = device_try_allocate_pinned(saver->device, bytes);
    saver->is_pinned = pinned_copy != nullptr;
    saver->host_copy = pinned_copy ? pinned_copy : heap_allocate(bytes, 1);
    double unpinned_bytes = pinned_copy ? 0 : (double)bytes;
    world_max(world, &unpinned_bytes, 1);
    if (unpinned_bytes > 0)
        warn("a rank cannot pin %s of host memory for a copy of its state, so that copy will take "
             "longer at each save",
             format_bytes((int64_t)unpinned_bytes).text);
    /* Touch the pages now, so that their page faults do not delay a step. */
    checkpoint_copy(saver->device, saver->host_copy, saver->table);
}

void saver_open(Run *run) {
    if (!run->config->checkpoint.save)
        return;
    Saver *saver = run->saver = NEW(Saver, 1);
    saver->run = run;
    saver->config = run->config;
    saver->device = run->engine->device;
    saver->table = &run->engine->model->weights.table;
    saver->world = duplicate_world(run->world);
    allocate_host_copy(saver, run->world);
    saver->info.state = run->state;
    saver->start_seconds = get_monotonic_seconds();
}

CheckpointInfo make_checkpoint_info(const Run *run) {
    const CompletedStep *completed = &run->completed;
    bool is_keep_step = is_multiple(completed->state.step, run->config->checkpoint.keep_every);
    return (CheckpointInfo){.state = completed->state,
                            .total_steps = run->initial_state->total_steps,
                            .non_finite_step_count = completed->non_finite_step_count,
                            .is_finished = completed->is_finished,
                            .keep_forever = completed->is_finished || is_keep_step,
                            .config = run->config_text,
                            .hf_assets = &run->initial_state->hf_assets,
                            .provenance = {&run->initial_state->tokenizer, &run->sources->record}};
}

bool has_save_timer_expired(const Run *run) {
    const Saver *saver = run->saver;
    if (!saver)
        return false;
    double seconds = get_monotonic_seconds() - saver->start_seconds;
    double interval_seconds = 60 * run->config->checkpoint.every_minutes;
    bool has_failed = !saver->checkpoint_directory && saver->error.status != 0;
    return (has_failed && seconds >= run->config->checkpoint.retry_seconds) ||
           (interval_seconds > 0 && seconds >= interval_seconds);
}

bool is_save_due(const Run *run) {
    return run->saver &&
           (run->is_save_timer_due || is_multiple(run->state.step, run->config->checkpoint.every));
}

/* Only a later finite step shows that an update was valid. So a checkpoint from before the last
 * update is kept unless the run has finished, and a non-finite step prunes nothing. */
static void prune_checkpoints(void *context) {
    Saver *saver = context;
    const CheckpointInfo *info = &saver->info;
    bool is_final = info->is_finished && saver->run->saved_step == info->state.step;
    saver->first_unpruned_step = prune_run_checkpoints(
        saver->config->run.dir,
        (PruneOptions){.first_step = saver->first_unpruned_step,
                       .keep_count = saver->config->checkpoint.keep,
                       .keep_one_before = is_final ? INT64_MAX : info->state.last_update_step});
}

/* Start-up checks disk space only for the scheduled saves. With timed saves as well, fewer than
 * checkpoint.keep checkpoints may fit. */
static void free_disk_space(void *context) {
    Saver *saver = context;
    Run *run = saver->run;
    const char *directory = saver->config->run.dir;
    prune_checkpoints(saver);
    int64_t step =
        evict_checkpoint(directory, run->disk_budget, saver->info.state.last_update_step);
    if (step == NO_STEP)
        return;
    run->saved_step = find_checkpoint_step_before(directory, INT64_MAX);
    if (!saver->has_evicted)
        warn("run.dir %s has disk space for a checkpoint count of only %" PRId64
             ", so each save now first deletes an older one, regardless of checkpoint.keep. "
             "Free some space to keep more",
             directory, run->disk_budget.max_checkpoint_count);
    saver->has_evicted = true;
}

static void try_pruning(Saver *saver, void (*prune)(void *)) {
    Error error = {};
    if (saver->world->rank == 0 && !saver->was_step_non_finite && !error_try(&error, prune, saver))
        warn("%s; the next save prunes again", error.message);
}

static void sync_metrics(void *context) { metrics_sync(((Saver *)context)->config->run.dir); }

static bool try_write_checkpoint(Saver *saver) {
    saver->metrics_error.status = 0;
    if (saver->world->rank == 0)
        error_try(&saver->metrics_error, sync_metrics, saver);
    if (saver->host_copy)
        checkpoint_save_copy(saver->world, saver->host_copy, saver->checkpoint_directory,
                             &saver->info, saver->table, &saver->error);
    else
        checkpoint_save(saver->world, saver->device, saver->checkpoint_directory, &saver->info,
                        saver->table, &saver->error);
    return saver->error.status == 0;
}

/* Returns whether the ranks agree to make another attempt. */
static bool wait_for_retry(Saver *saver, double delay_seconds, double deadline) {
    double now = get_monotonic_seconds(), retry_time = fmin(now + delay_seconds, deadline);
    for (; !saver->is_retry_cancelled && get_monotonic_seconds() < retry_time; record_heartbeat())
        sleep_seconds(0.01);
    double is_abandoned = saver->is_retry_cancelled || now >= deadline;
    world_max(saver->world, &is_abandoned, 1);
    return is_abandoned == 0;
}

static bool write_with_retries(Saver *saver) {
    if (try_write_checkpoint(saver))
        return true;
    if (saver->retry_seconds > 0)
        warn("%s; the state is still in memory, and the save is retried for %g s "
             "(checkpoint.retry_seconds)",
             saver->error.message, saver->retry_seconds);
    double deadline = get_monotonic_seconds() + saver->retry_seconds;
    double delay_seconds = MIN_RETRY_DELAY_SECONDS;
    while (wait_for_retry(saver, delay_seconds, deadline)) {
        if (try_write_checkpoint(saver))
            return true;
        delay_seconds = fmin(2 * delay_seconds, MAX_RETRY_DELAY_SECONDS);
    }
    return false;
}

static void *write_and_prune(void *context) {
    Saver *saver = context;
    error_set_thread_task(saver->info.state.step, "saving a checkpoint");
    /* First prune what the last save had to keep, so that the disk needs space for only
     * checkpoint.keep + 1 checkpoints. */
    try_pruning(saver, free_disk_space);
    if (write_with_retries(saver)) {
        saver->run->saved_step = saver->info.state.step;
        try_pruning(saver, prune_checkpoints);
    }
    error_set_thread_task(0, nullptr);
    saver->has_ended = true;
    return nullptr;
}

char *describe_saved_steps(const Run *run, int64_t step) {
    int64_t saved_step = run->saved_step;
    int64_t first_unsaved = max64(saved_step, run->initial_state->state.step) + 1;
    char *text = duplicate_string("the run has no checkpoint");
    if (saved_step != NO_STEP) {
        SCOPED_BUFFER(directory, make_checkpoint_path(run->config->run.dir, saved_step));
        free(text);
        text = format_string("step %" PRId64 " is saved in %s", saved_step, directory);
    }
    if (first_unsaved == step)
        append_string(&text, ", and step %" PRId64 " is not saved", step);
    else if (first_unsaved < step)
        append_string(&text, ", and steps %" PRId64 " to %" PRId64 " are not saved", first_unsaved,
                      step);
    return text;
}

static void wait_for_save(Run *run) {
    Saver *saver = run->saver;
    if (!saver->checkpoint_directory)
        return;
    error_set_operation("saving a checkpoint");
    REQUIRE(!saver->has_thread || pthread_join(saver->thread, nullptr) == 0);
    if (saver->error.status == 0) {
        run_keep_error(run, &saver->metrics_error);
        console_print_line(&run->console, "saved %s", saver->checkpoint_directory);
    } else if (!run_is_done(run)) {
        SCOPED_BUFFER(saved_steps, describe_saved_steps(run, run->completed.state.step));
        console_end_line(&run->console);
        warn("%s; %s. Training continues, and will save again", saver->error.message, saved_steps);
    }
    free(saver->checkpoint_directory);
    saver->checkpoint_directory = nullptr;
}

/* Waits for the attempt in progress, and for no later one. */
static void cancel_retries(Run *run) {
    run->saver->is_retry_cancelled = true;
    wait_for_save(run);
}

bool needs_save(const Run *run, int64_t step) {
    return run->saver && run->saver->info.state.step < step;
}

/* The copy, if there is one, holds the last completed step. */
static void start_writer(Run *run, double retry_seconds) {
    Saver *saver = run->saver;
    saver->info = make_checkpoint_info(run);
    saver->was_step_non_finite = run->completed.was_step_non_finite;
    saver->checkpoint_directory =
        make_checkpoint_path(run->config->run.dir, saver->info.state.step);
    saver->start_seconds = get_monotonic_seconds();
    saver->retry_seconds = retry_seconds;
    saver->is_retry_cancelled = saver->has_ended = false;
    saver->has_thread =
        saver->host_copy && pthread_create(&saver->thread, nullptr, write_and_prune, saver) == 0;
    if (!saver->has_thread) {
        write_and_prune(saver);
        wait_for_save(run);
    }
}

void save_start(Run *run) {
    Saver *saver = run->saver;
    if (!needs_save(run, run->completed.state.step))
        return;
    /* Newer state supersedes a failing save, unless checkpoint.keep_every asks for that step. */
    if (saver->info.keep_forever && !run_is_done(run))
        wait_for_save(run);
    cancel_retries(run);
    error_set_operation("saving a checkpoint");
    if (saver->host_copy)
        checkpoint_copy(saver->device, saver->host_copy, saver->table);
    /* Without a copy, retries would block the steps. saver_close retries a job's last save. */
    bool should_retry = saver->host_copy && !run_is_done(run);
    start_writer(run, should_retry ? run->config->checkpoint.retry_seconds : 0);
}

void save_concurrently(Run *run, Event state_ready) {
    Saver *saver = run->saver;
    if (!needs_save(run, run->completed.state.step))
        return;
    cancel_retries(run);
    if (saver->host_copy)
        checkpoint_copy_concurrently(saver->device, saver->host_copy, saver->table, state_ready);
    start_writer(run, 0);
    wait_for_save(run);
}

void save_poll(Run *run) {
    if (run->saver && run->saver->has_ended)
        wait_for_save(run);
}

/* A save that began before the job's end may have exhausted retry_seconds, so it is restarted. */
static void finish_last_save(Run *run) {
    Saver *saver = run->saver;
    if (needs_save(run, run->completed.state.step)) {
        REQUIRE(run->divergence);
        wait_for_save(run); /* a save in flight has the last valid state */
        return;
    }
    cancel_retries(run);
    if (saver->error.status == 0)
        return;
    Error first_error = saver->error;
    start_writer(run, run->config->checkpoint.retry_seconds);
    wait_for_save(run);
    if (saver->error.status == 0)
        return;
    agree_on_error(run);
    SCOPED_BUFFER(message, format_string("%s%s%s", run->error.message,
                                         run->has_failed ? "; then " : "", first_error.message));
    snprintf(run->error.message, sizeof run->error.message, "%s", message);
    run->error.status = EXIT_RUNTIME_ERROR;
    run->has_failed = true;
}

void saver_close(Run *run) {
    Saver *saver = run->saver;
    if (!saver)
        return;
    finish_last_save(run);
    if (saver->is_pinned)
        device_release_pinned(saver->device, saver->host_copy);
    else
        free(saver->host_copy);
    free_duplicate_world(saver->world);
    free(saver);
    run->saver = nullptr;
}
