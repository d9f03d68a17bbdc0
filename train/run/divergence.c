#include "train/run/divergence.h"

#include "base/strings.h"
#include "engine/step.h"
#include "train/run/run_directory.h"
#include "train/run/saving.h"
#include "train/run/termination.h"

#include <inttypes.h>

/* A run has diverged after this many non-finite steps since the last update. */
constexpr int NON_FINITE_STEP_LIMIT = 5;
constexpr int FINAL_NON_FINITE_STEP_LIMIT = 2;

/* The step of the newest checkpoint before `suspect_step`, or else of the oldest. */
static int64_t choose_rewind_step(const char *run_directory, int64_t suspect_step) {
    int64_t step = find_checkpoint_step_before(run_directory, INT64_MAX);
    while (step >= suspect_step) {
        int64_t older_step = find_checkpoint_step_before(run_directory, step);
        if (older_step == NO_STEP)
            break;
        step = older_step;
    }
    return step;
}

/* An override replaces data.skip_steps, so the result includes its current entries. */
static char *format_skip_steps(const Config *config, int64_t first, int64_t last) {
    char *list = nullptr;
    for (int i = 0; i < config->data.skip_steps.count; i++)
        append_string(&list, "%s%" PRId64, list ? "," : "", config->data.skip_steps.items[i]);
    for (int64_t step = first; step <= last; step++)
        if (!is_step_skipped(config, step))
            append_string(&list, "%s%" PRId64, list ? "," : "", step);
    return list ? list : duplicate_string("");
}

/* The weights are unchanged since the last update, so either that update or the later data may be
 * the cause, unless the update was tested and saved. */
static char *format_recovery_hint(const Run *run) {
    int64_t suspect_step = max64(1, run->state.last_update_step + run->saves_last_update);
    int64_t rewind_step = choose_rewind_step(run->config->run.dir, suspect_step);
    char *skip_steps =
        format_skip_steps(run->config, max64(suspect_step, rewind_step + 1), run->state.step);
    char *hint = nullptr;
    if (rewind_step >= suspect_step)
        append_string(&hint, "Every checkpoint holds that update, so if it is the cause, start "
                             "again in another run.dir. ");
    append_string(&hint, "To recover, add to the command: ");
    if (rewind_step != NO_STEP)
        append_string(&hint, "--rewind %" PRId64 " ", rewind_step);
    append_string(&hint, "'data.skip_steps=[%s]'", skip_steps);
    free(skip_steps);
    return hint;
}

void raise_divergence(const Run *run) {
    error_set_operation("checking the loss");
    raise_runtime_error("training diverged: %s; %s. A lower optimizer.lr may help. %s",
                        run->divergence, describe_saved_steps(run, run->state.step),
                        format_recovery_hint(run));
}

static char *describe_non_finite_steps(int64_t count) {
    return format_string("%" PRId64 " step%s not finite since the last update", count,
                         count == 1 ? " was" : "s were");
}

static bool has_finite_probe_gradients(Run *run) {
    begin_read_only_section(run);
    bool is_finite = step_has_finite_gradients(run->engine, &run->probe_batch);
    end_read_only_section(run);
    run->has_gradients = false;
    return is_finite;
}

void check_non_finite_step_count(Run *run) {
    if (run->non_finite_step_count <
        (run->is_finished ? FINAL_NON_FINITE_STEP_LIMIT : NON_FINITE_STEP_LIMIT))
        return;
    run->divergence = describe_non_finite_steps(run->non_finite_step_count);
    run->saves_last_update = run->probe_batch.ring_plans &&
                             needs_save(run, run->state.last_update_step) &&
                             step_has_finite_state(run->engine) && has_finite_probe_gradients(run);
    if (run->saves_last_update)
        run->completed = run->last_updated;
}

void check_state_is_finite(Run *run) {
    if (run->divergence || run->finite_state_step == run->state.step)
        return;
    error_set_operation("checking the weights");
    if (step_has_finite_state(run->engine))
        run->finite_state_step = run->state.step;
    else
        run->divergence = format_string("the update of step %" PRId64
                                        " left weights or moments that are not finite",
                                        run->state.last_update_step);
}

void check_last_update(Run *run) {
    if (run->divergence || run->probed_step == run->state.step)
        return;
    run->probed_step = run->state.step;
    /* With no update in this job, no batch is known that could show the weights to be usable. */
    if (!run->probe_batch.ring_plans) {
        if (run->non_finite_step_count > 0 && run_is_at_last_step(run))
            run->divergence = describe_non_finite_steps(run->non_finite_step_count);
        return;
    }
    if (!has_finite_probe_gradients(run))
        run->divergence = format_string("after the update of step %" PRId64
                                        ", the loss or gradient on that step's rows is not finite",
                                        run->state.last_update_step);
}

void keep_probe_batch(Run *run, Batch *batches) {
    Batch *selected = batches;
    for (Batch *batch = batches; batch < batches + run->engine->micro_batch_count; batch++)
        if (batch->counts.targets > selected->counts.targets)
            selected = batch;
    Batch spare = run->probe_batch.ring_plans ? run->probe_batch
                                              : batch_create(run->engine->device, selected->shape);
    run->probe_batch = *selected;
    *selected = spare;
}
