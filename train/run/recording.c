#include "train/run/recording.h"

#include "train/run/termination.h"

#include <stdlib.h>

bool is_validation_due(const Run *run) {
    return run->valid_prefetcher && !run->divergence &&
           (run->is_finished || is_multiple(run->state.step, run->config->run.valid_every));
}

/* A run of train.epochs may go past the estimate of its length. */
static ProgressEstimate estimate_progress(const Run *run) {
    int64_t step = run->state.step, stop_at = run->config->run.stop_at;
    int64_t total_steps =
        run->is_finished ? step : max64(run->initial_state->total_steps, step + 1);
    int64_t last_step = run_is_done(run) ? step
                        : stop_at > 0    ? min64(total_steps, stop_at)
                                         : total_steps;
    return (ProgressEstimate){.total_steps = total_steps, .remaining_steps = last_step - step};
}

typedef struct {
    const char *directory;
    const Metrics *metrics;
    const ValidationResult *validation;
} MetricsWrite;

static void append_line(void *context) {
    const MetricsWrite *request = context;
    metrics_append(request->directory, request->metrics);
}

static void write_pending_line(void *context) {
    const MetricsWrite *request = context;
    metrics_write_pending(request->directory, request->metrics);
}

static void append_pending_line(void *context) {
    const MetricsWrite *request = context;
    metrics_append_pending(request->directory, request->validation);
}

/* A job that has lost the lock must not save, so that error is not caught. */
static bool try_metrics_write(Run *run, void (*write_line)(void *), MetricsWrite request) {
    run_lock_confirm(&run->lock);
    request.directory = run->config->run.dir;
    return error_try(&run->error, write_line, &request);
}

void record_step(Run *run, const Metrics *metrics) {
    if (run->world->rank != 0)
        return;
    if (!try_metrics_write(run, append_line, (MetricsWrite){.metrics = metrics}))
        run->unwritten_metrics = *metrics;
    console_print_step(&run->console, metrics, nullptr, estimate_progress(run));
}

void record_as_pending(Run *run, const Metrics *metrics) {
    if (run->world->rank == 0 &&
        !try_metrics_write(run, write_pending_line, (MetricsWrite){.metrics = metrics}))
        run->unwritten_metrics = *metrics;
}

void keep_unwritten_metrics(Run *run) {
    if (run->unwritten_metrics.step > 0 && run->unwritten_metrics.step == run->saved_step)
        try_metrics_write(run, write_pending_line,
                          (MetricsWrite){.metrics = &run->unwritten_metrics});
}

static void record_pending(Run *run, const Metrics *metrics, const ValidationResult *validation) {
    if (run->world->rank != 0)
        return;
    try_metrics_write(run, append_pending_line, (MetricsWrite){.validation = validation});
    if (metrics)
        console_print_step(&run->console, metrics, validation, estimate_progress(run));
    else if (validation)
        console_print_validation(run->state.step, validation);
}

typedef struct {
    Run *run;
    void (*poll_run)(Run *);
} ValidationContext;

static bool should_continue_validation(void *context, const Error *read_error) {
    const ValidationContext *validation = context;
    Run *run = validation->run;
    end_read_only_section(run);
    run_keep_error(run, read_error);
    validation->poll_run(run);
    begin_read_only_section(run);
    return !run->has_failed && !run->divergence;
}

void validate_and_record(Run *run, const Metrics *metrics, void (*poll_run)(Run *)) {
    /* A resume may have removed the validation sets, or the line may be pending after a failed
     * write. */
    if (!is_validation_due(run)) {
        record_pending(run, metrics, nullptr);
        return;
    }
    error_set_step(run->state.step);
    begin_read_only_section(run);
    /* The training prefetcher reads the datasets that contain the held-out documents. */
    prefetcher_wait(run->train_prefetcher);
    ValidationResult validation =
        run_validation(run->engine, run->valid_prefetcher, run->sources->valid,
                       run->sources->valid_count, run->config->data.valid_rows,
                       (ValidationCallbacks){.context = &(ValidationContext){run, poll_run},
                                             .should_continue = should_continue_validation});
    end_read_only_section(run);
    if (!run->has_failed)
        record_pending(run, metrics, run->divergence ? nullptr : &validation);
    free(validation.named);
}

bool is_step_pending(const Run *run, int64_t step) {
    bool is_pending = run->world->rank == 0 && has_pending_metrics(run->config->run.dir, step);
    world_broadcast(run->world, &is_pending, sizeof is_pending);
    return is_pending;
}
