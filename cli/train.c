/* `longship train`. From the end of the file up: run_train_command resolves the initial state,
 * execute_run loads it and locks the run directory, and run_steps is the training loop. Every rank
 * runs all of it. */
#include "base/clock.h"
#include "base/strings.h"
#include "cli/commands.h"
#include "engine/job_size.h"
#include "engine/rank_device.h"
#include "engine/step.h"
#include "train/run/disk_space.h"
#include "train/run/divergence.h"
#include "train/run/gradient_dump.h"
#include "train/run/recording.h"
#include "train/run/run_directory.h"
#include "train/run/saving.h"
#include "train/run/summary.h"
#include "train/run/termination.h"
#include "train/run/training_step.h"

#include <inttypes.h>
#include <stdio.h>

/* Starts every save: scheduled, at the last step, on a stop request and on an error. */
static void save_if_due(Run *run) {
    if (!run_is_done(run) && !is_save_due(run))
        return;
    /* Dumped before the save, since a resumed job cannot recompute a saved step's gradients. */
    if (run_is_done(run))
        dump_gradients(run);
    check_state_is_finite(run);
    /* A rerun succeeds once the last step is saved, so its update is checked before the save. */
    if (run_is_at_last_step(run))
        check_last_update(run);
    if (!run->divergence || run->saves_last_update)
        save_start(run);
    /* A stop may have a deadline, so its save precedes this check. Pruning keeps an earlier
     * checkpoint. */
    if (run->stop != NO_STOP)
        check_last_update(run);
}

static void poll_run(Run *run) {
    save_poll(run);
    agree_on_stop(run);
    save_if_due(run);
}

/* During a step, one thread prefetches the next step's batches and another may write a
 * checkpoint. */
static void run_steps(Run *run) {
    request_next_batches(run);
    for (Metrics metrics; !run_is_done(run) && run_train_step(run, &metrics);) {
        check_non_finite_step_count(run);
        save_poll(run);
        agree_on_stop(run);
        if (is_validation_due(run)) {
            /* Validation may be slow, so the save starts before it. */
            record_as_pending(run, &metrics);
            save_if_due(run);
            validate_and_record(run, &metrics, poll_run);
            poll_run(run);
        } else {
            record_step(run, &metrics);
            save_if_due(run);
        }
    }
    save_if_due(run);
}

/* Returns null, or this rank's error in loading the initial state's checkpoint. Collective. */
static char *load_finite_weights(Run *run) {
    const InitialState *initial_state = run->initial_state;
    char *corruption_error =
        engine_set_weights(run->engine, run->config, get_weight_source(initial_state));
    if (!initial_state->checkpoint || step_has_finite_state(run->engine) || corruption_error)
        return corruption_error;
    return format_string("%s has weights or moments that are not finite",
                         initial_state->checkpoint);
}

/* Loads the state, and runs every remaining check that can reject the job. Modifies no file. */
static void load_run_state(Run *run) {
    const Config *config = run->config;
    check_gradient_dump(run);
    warn_of_suspicious_settings(run);

    engine_connect(run->engine, run->world, config);
    /* A resume falls back to earlier checkpoints until no rank detects corruption. */
    char *corruption_error = nullptr;
    do
        corruption_error = load_finite_weights(run);
    while (fall_back_to_earlier_checkpoint(run->initial_state, run->world, config, run->sources,
                                           corruption_error));
    run->state = run->initial_state->state;
    run->non_finite_step_count = run->initial_state->non_finite_step_count;
    run->is_finished = run->initial_state->is_finished;
    run->completed = (CompletedStep){.state = run->state,
                                     .non_finite_step_count = run->non_finite_step_count,
                                     .is_finished = run->is_finished};
    run->completed_step = run->finite_state_step = run->probed_step = run->state.step;
    run->saved_step = run->initial_state->start == START_NEW ? NO_STEP : run->state.step;
    run->config_text = format_config(config);
    check_disk_space(run);

    sources_read_valid_sets(run->sources, run->world, config);
    world_barrier(run->world);
}

/* Acquires the run lock. The job writes to the run directory only after this point. */
static void start_run(Run *run) {
    const Config *config = run->config;
    if (run->world->rank == 0) {
        run_lock_acquire(&run->lock);
        prepare_run_directory(config->run.dir, run->config_text, run->state.step,
                              run->initial_state->start);
    }
    sources_store_scans(run->sources, config->run.dir);
    world_barrier(run->world);
    print_summary(run);
    run->train_prefetcher =
        prefetcher_open(run->engine, run->sources->train, config->data.document_mask);
    run->valid_prefetcher =
        run->sources->valid_count ? prefetcher_open(run->engine, nullptr, true) : nullptr;
    saver_open(run);
    termination_monitor_open(run);
}

static const char *get_resume_hint(const Run *run) {
    if (!run->config->checkpoint.save)
        return "nothing was saved, as checkpoint.save is false";
    bool is_rewound = run->initial_state->start == START_REWOUND;
    if (run->stop == NO_STOP)
        return is_rewound ? "raise it or leave it out, and drop --rewind, to go on"
                          : "raise it or leave it out to go on";
    return is_rewound ? "run the same command, without --rewind, to go on"
                      : "run the same command to go on";
}

/* Exits with the error's status, and reports which steps are saved. */
static void raise_run_error(Run *run) {
    console_end_line(&run->console);
    if (run->world->rank == 0 && run->divergence)
        raise_divergence(run);
    if (run->world->rank == 0) {
        Error error = {.status = run->error.status};
        snprintf(error.message, sizeof error.message, "%.3000s; %s", run->error.message,
                 describe_saved_steps(run, run->state.step));
        error_raise(&error);
    }
    world_barrier(run->world); /* never returns: rank 0 aborts the job */
}

static void finish_run(Run *run) {
    saver_close(run);
    termination_monitor_close(run);
    keep_unwritten_metrics(run);
    if (agree_on_error(run) || run->divergence)
        raise_run_error(run);
    error_set_operation("finishing");
    /* A STOP file created while the job was stopping for another reason applies to the next job. */
    if (run->world->rank == 0 && (run->stop == NO_STOP || run->stop == STOP_BY_FILE))
        remove_stop_file(run->config->run.dir);
    /* scripts/train.sbatch parses this line. */
    if (!run->is_finished)
        console_print_line(&run->console, "stopped after step %" PRId64 " by %s; %s",
                           run->state.step,
                           run->stop == NO_STOP ? "run.stop_at" : get_stop_reason_name(run->stop),
                           get_resume_hint(run));
    prefetcher_close(run->train_prefetcher);
    if (run->valid_prefetcher)
        prefetcher_close(run->valid_prefetcher);
    if (run->probe_batch.ring_plans)
        batch_free(run->engine->device, &run->probe_batch);
    free(run->config_text);
}

static void execute_run(Run *run, Device *device) {
    check_job_size(run->config, device, run->world, true);
    run->engine = engine_plan(run->config, device, run->world->rank, run->world->size, true);
    load_run_state(run);
    start_run(run);
    if (is_step_pending(run, run->state.step)) /* the previous job's validation is incomplete */
        validate_and_record(run, nullptr, poll_run);
    run_steps(run);
    finish_run(run);
    engine_free(run->engine);
}

int run_train_command(World *world, const Arguments *arguments) {
    double start_seconds = get_monotonic_seconds();
    Config config = config_load(arguments->path, arguments->overrides, arguments->override_count);
    Device *device = open_rank_device(world, &config);
    RunLock lock = world->rank == 0 ? run_lock_check(config.run.dir) : (RunLock){};
    if (world->rank == 0)
        check_run_directory(config.run.dir);
    DataSources sources = {};
    InitialState initial_state =
        resolve_training_state(world, &config, &sources, arguments->rewind, device->has_fast_bf16);
    Run run = {.world = world,
               .config = &config,
               .sources = &sources,
               .initial_state = &initial_state,
               .lock = lock,
               .console = console_open(world),
               .start_seconds = start_seconds};

    if (has_remaining_steps(&initial_state, &config) ||
        is_step_pending(&run, initial_state.state.step))
        execute_run(&run, device);
    else
        console_print_line(&run.console, "%s has %s, at step %" PRId64 ": nothing to do",
                           config.run.dir,
                           initial_state.is_finished ? "finished" : "reached run.stop_at",
                           initial_state.state.step);

    if (world->rank == 0)
        run_lock_release(&run.lock);
    initial_state_free(&initial_state);
    sources_close(&sources);
    device_close(device);
    config_free(&config);
    return run.stop == NO_STOP ? 0 : EXIT_STOPPED_EARLY;
}
