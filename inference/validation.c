#include "inference/validation.h"

#include "base/heap.h"
#include "engine/executor.h"

#include <math.h>

Range get_position_bin(int bin) {
    int64_t first = bin == 0 ? 0 : (int64_t)1 << (bin - 1);
    return (Range){first, max64(first, 1)};
}

static int find_position_bin(int32_t position) {
    return position == 0 ? 0 : 32 - __builtin_clz((unsigned)position);
}

typedef struct {
    double losses[POSITION_BIN_COUNT], targets[POSITION_BIN_COUNT];
} LossSums;

static void add_losses(LossSums *sums, const Batch *batch) {
    const int32_t *targets = batch->host.targets.data, *positions = batch->host.positions.data;
    for (int64_t i = 0; i < batch->shape.tokens; i++) {
        if (targets[i] == NO_TOKEN)
            continue;
        sums->losses[find_position_bin(positions[i])] += batch->losses[i];
        sums->targets[find_position_bin(positions[i])]++;
    }
}

static MeanLoss make_mean_loss(double loss_sum, double target_count) {
    return (MeanLoss){target_count > 0 ? loss_sum / target_count : NAN, (int64_t)target_count};
}

/* Returns null if `callbacks` cancels the validation. */
static const StepBatches *wait_for_batches(BatchPrefetcher *prefetcher,
                                           ValidationCallbacks callbacks) {
    error_set_operation("reading data");
    const StepBatches *buffer = prefetcher_wait(prefetcher);
    if (callbacks.should_continue)
        return callbacks.should_continue(callbacks.context, &buffer->error) ? buffer : nullptr;
    if (buffer->error.status != 0)
        error_raise(&buffer->error);
    return buffer;
}

/* Returns false if `callbacks` cancels the validation. */
static bool sum_losses(LossSums *sums, Engine *engine, BatchPrefetcher *prefetcher,
                       int64_t max_sequence_count, ValidationCallbacks callbacks) {
    int64_t sequences_per_step =
        engine->model->options.batch.sequence_count * engine->micro_batch_count * engine->mesh.dp;
    int64_t remaining_count = max_sequence_count > 0 ? max_sequence_count : INT64_MAX;
    prefetcher_start(prefetcher, min64(sequences_per_step, remaining_count), PREFETCH_FIRST);
    while (remaining_count > 0) {
        const StepBatches *buffer = wait_for_batches(prefetcher, callbacks);
        if (!buffer)
            return false;
        remaining_count = buffer->is_last ? 0 : remaining_count - sequences_per_step;
        if (remaining_count > 0)
            prefetcher_start(prefetcher, min64(sequences_per_step, remaining_count), PREFETCH_NEXT);
        execute_evaluation(engine, buffer->batches);
        stream_synchronize(engine->device, engine->device->compute);
        for (int i = 0; engine_computes_loss(engine) && i < engine->micro_batch_count; i++)
            add_losses(sums, &buffer->batches[i]);
        if (callbacks.on_batch_done)
            callbacks.on_batch_done(callbacks.context, buffer->sequence_count);
    }

    world_sum(engine->world, sums->losses, POSITION_BIN_COUNT);
    world_sum(engine->world, sums->targets, POSITION_BIN_COUNT);
    return true;
}

static Losses compute_mean_losses(const LossSums *sums, const char *name) {
    Losses means = {.name = name};
    double loss_sum = 0, target_count = 0;
    for (int bin = 0; bin < POSITION_BIN_COUNT; bin++) {
        means.by_position[bin] = make_mean_loss(sums->losses[bin], sums->targets[bin]);
        loss_sum += sums->losses[bin];
        target_count += sums->targets[bin];
    }
    means.all = make_mean_loss(loss_sum, target_count);
    return means;
}

ValidationResult run_validation(Engine *engine, BatchPrefetcher *prefetcher, const ValidSet *sets,
                                int set_count, int64_t max_sequence_count,
                                ValidationCallbacks callbacks) {
    error_set_operation("validation");
    ValidationResult validation = {.named = NEW(Losses, set_count)};
    LossSums total = {};
    for (const ValidSet *set = sets; set < sets + set_count; set++) {
        prefetcher->loader = set->loader;
        LossSums sums = {};
        if (!sum_losses(&sums, engine, prefetcher, max_sequence_count, callbacks))
            break;
        if (set->name)
            validation.named[validation.named_count++] = compute_mean_losses(&sums, set->name);
        for (int bin = 0; bin < POSITION_BIN_COUNT; bin++) {
            total.losses[bin] += sums.losses[bin];
            total.targets[bin] += sums.targets[bin];
        }
    }
    validation.total = compute_mean_losses(&total, nullptr);
    return validation;
}
