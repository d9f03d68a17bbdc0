#include "train/run/training_step.h"

#include "base/clock.h"
#include "engine/step.h"
#include "model/flops.h"
#include "optimizer/lr_schedule.h"
#include "train/run/divergence.h"
#include "train/run/termination.h"

#include <inttypes.h>
#include <math.h>

/* A skipped step's sequences are not read, so that data.skip_steps also avoids corrupt data. */
void request_next_batches(Run *run) {
    if (run_is_done(run))
        return;
    bool is_skipped = is_step_skipped(run->config, run->state.step + 1);
    prefetcher_start(run->train_prefetcher, run->config->train.rows,
                     is_skipped ? PREFETCH_SKIP : PREFETCH_NEXT);
}

static StepBatches *wait_for_batches(Run *run) {
    error_set_operation("reading data");
    begin_read_only_section(run);
    StepBatches *step_batches = prefetcher_wait(run->train_prefetcher);
    end_read_only_section(run);
    run_keep_error(run, &step_batches->error);
    return step_batches;
}

/* Advances run->state to the step that trains on `step_batches`. */
static void advance_train_state(Run *run, const StepBatches *step_batches) {
    run->state.step++;
    run->state.loader_state = step_batches->loader_state;
    run->is_finished = run->config->train.epochs > 0
                           ? step_batches->is_last
                           : run->state.step >= run->initial_state->total_steps;
}

/* The metrics that are known before the forward pass. */
static Metrics make_initial_metrics(const Run *run, BatchCounts counts) {
    const Config *config = run->config;
    int64_t step = run->state.step;
    int ring_size = run->engine->groups[AXIS_CONTEXT].size;
    return (Metrics){
        .step = step,
        .loss = NAN,
        .grad_norm = NAN,
        .lr = compute_learning_rate(&config->optimizer, step, run->initial_state->total_steps),
        .targets = counts.targets,
        .tokens = run->state.token_count,
        .attended_pairs = counts.pairs,
        .peak_bytes = run->engine->peak_bytes,
        .has_context_parallel = run->engine->mesh.cp > 1,
        .cp_imbalance = (double)counts.max_rank_pairs * ring_size / (double)counts.pairs,
        .cp_traffic = (double)counts.sent_keys / ((double)counts.tokens * (ring_size - 1)),
        .has_experts = config->model.shape.moe.expert_count > 0,
        .aux_loss = NAN,
        .expert_imbalance = NAN,
    };
}

static void warn_of_no_update(Run *run, const char *reason) {
    console_end_line(&run->console);
    warn("step %" PRId64 " %s, and makes no update", run->state.step, reason);
}

/* Forward, backward and AdamW. Fills in the losses, the norm and the FLOP that ran. */
static void compute_gradients_and_update(Run *run, const StepBatches *step_batches,
                                         BatchCounts counts, Metrics *metrics) {
    if (counts.targets == 0) {
        warn_of_no_update(run, "has no target");
        return;
    }
    begin_read_only_section(run);
    StepResult result = compute_step_gradients(run->engine, step_batches->batches, counts);
    end_read_only_section(run);
    metrics->model_flops =
        count_model_flops(&run->config->model.shape, counts.tokens, counts.pairs);
    run->has_gradients = true;
    metrics->loss = result.loss;
    metrics->grad_norm = result.grad_norm;
    metrics->aux_loss = result.balance.aux_loss;
    metrics->expert_imbalance = result.balance.imbalance;
    if (!is_finite_result(result)) {
        warn_of_no_update(run, "has a loss or gradient that is not finite");
        run->non_finite_step_count++;
        return;
    }
    keep_probe_batch(run, step_batches->batches);
    run->non_finite_step_count = 0;
    run->state.update_count++;
    run->state.last_update_step = run->state.step;
    run_optimizer_step(run->engine, (OptimizerStep){.lr = metrics->lr,
                                                    .grad_norm = result.grad_norm,
                                                    .number = run->state.update_count});
}

/* Returns the seconds that the step has waited for its batches since `start_seconds`. */
static double begin_measurement(const Run *run, double start_seconds) {
    Device *device = run->engine->device;
    double data_wait_seconds = get_monotonic_seconds() - start_seconds;
    spans_set_timing(device,
                     trace_includes_step(&run->trace, run->config) ? TIME_EVERYTHING : TIME_WAITS);
    span_add(device, (SpanInfo){"waiting for data", .kind = SPAN_HOST}, start_seconds);
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        run->engine->transport->received[axis] = 0;
    return data_wait_seconds;
}

/* Each value is the maximum over ranks. */
static void measure_exchanges(const Run *run, Metrics *metrics, double data_wait_seconds) {
    enum { BYTES = 0, WAITS = AXIS_COUNT, DATA_WAIT = 2 * AXIS_COUNT, VALUE_COUNT };
    double max_values[VALUE_COUNT] = {[DATA_WAIT] = data_wait_seconds};
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        max_values[BYTES + axis] = (double)run->engine->transport->received[axis];
    SpanList spans = spans_read(run->engine->device);
    for (int64_t i = spans.count - spans.new_count; i < spans.count; i++)
        if (spans.items[i].info.kind == SPAN_WAIT)
            max_values[WAITS + spans.items[i].info.axis] +=
                spans.items[i].end - spans.items[i].begin;
    world_max(run->world, max_values, VALUE_COUNT);
    for (int axis = 0; axis < AXIS_COUNT; axis++) {
        metrics->received_bytes[axis] = (int64_t)max_values[BYTES + axis];
        metrics->wait_seconds[axis] = max_values[WAITS + axis];
    }
    metrics->data_wait_seconds = max_values[DATA_WAIT];
}

static void end_measurement(Run *run, Metrics *metrics, int64_t tokens, double start_seconds) {
    Device *device = run->engine->device;
    double peak_flops = device_get_peak_flops(device, run->engine->model->options.type);
    metrics->seconds = get_monotonic_seconds() - start_seconds;
    metrics->tokens_per_second = (double)tokens / metrics->seconds;
    metrics->utilisation =
        metrics->model_flops / (metrics->seconds * run->world->size * peak_flops);
    span_add(device, (SpanInfo){"step", {{"step", metrics->step}}, .kind = SPAN_HOST},
             start_seconds);
    spans_set_timing(device, TIME_NOTHING);
    trace_end_step(&run->trace, run->engine, run->config, run_is_done(run), &run->error);
}

bool run_train_step(Run *run, Metrics *metrics) {
    double start_seconds = get_monotonic_seconds();
    error_set_step(run->state.step + 1);
    const StepBatches *step_batches = wait_for_batches(run);
    if (agree_on_error(run))
        return false;
    advance_train_state(run, step_batches);
    request_next_batches(run);
    double data_wait_seconds = begin_measurement(run, start_seconds);

    bool is_skipped = is_step_skipped(run->config, run->state.step);
    BatchCounts counts =
        is_skipped ? (BatchCounts){} : count_step_tokens(run->engine, step_batches->batches);
    run->state.token_count += counts.tokens;
    *metrics = make_initial_metrics(run, counts);
    if (!is_skipped)
        compute_gradients_and_update(run, step_batches, counts, metrics);
    run->completed = (CompletedStep){.state = run->state,
                                     .non_finite_step_count = run->non_finite_step_count,
                                     .is_finished = run->is_finished,
                                     .was_step_non_finite = run->non_finite_step_count >
                                                            run->completed.non_finite_step_count};
    run->completed_step = run->state.step;
    if (run->state.last_update_step == run->state.step)
        run->last_updated = run->completed;

    measure_exchanges(run, metrics, data_wait_seconds);
    end_measurement(run, metrics, counts.targets > 0 ? counts.tokens : 0, start_seconds);
    error_set_operation("recording the step");
    return true;
}
