#include "train/start/warm_start.h"

#include <inttypes.h>

static void require_later_step(const char *key, int64_t value, const CheckpointSource *source) {
    if (value && value <= source->info.state.step)
        raise_input_error("%s is %" PRId64
                          ", but with `step` in train.carry it counts from the first phase's "
                          "start, and must be greater than step %" PRId64 " of %s",
                          key, value, source->info.state.step, source->checkpoint);
}

static void require_remaining_epochs(const DataSources *sources, const Config *config,
                                     const CheckpointSource *source) {
    if (loader_is_done(sources->train))
        raise_input_error("train.epochs is %" PRId64
                          ", but with `data` in train.carry it counts from the first phase's "
                          "start, and %s has already finished %" PRId64,
                          config->train.epochs, source->checkpoint,
                          loader_get_state(sources->train).sources[0].position.epoch);
}

TrainState inherit_train_state(const DataSources *sources, const Config *config,
                               const CheckpointSource *source) {
    TrainState state = {};
    if (config->train.carry & CARRY_OPTIMIZER)
        state.update_count = source->info.state.update_count;
    if (config->train.carry & CARRY_STEP) {
        require_later_step("train.steps", config->train.steps, source);
        require_later_step("run.stop_at", config->run.stop_at, source);
        state.step = source->info.state.step;
        state.token_count = source->info.state.token_count;
    }
    if (config->train.carry & CARRY_DATA)
        require_remaining_epochs(sources, config, source);
    return state;
}
