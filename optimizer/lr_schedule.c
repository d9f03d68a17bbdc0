#include "optimizer/lr_schedule.h"

#include "base/integers.h"

#include <math.h>

double compute_learning_rate(const OptimizerConfig *config, int64_t step, int64_t total_steps) {
    if (step <= config->warmup)
        return config->lr * (double)step / (double)config->warmup;
    int64_t decay_steps = config->decay_steps;
    if (decay_steps == 0)
        decay_steps = config->schedule == SCHEDULE_WSD ? ceil_div(total_steps, 10) : total_steps;
    decay_steps = min64(decay_steps, total_steps - config->warmup);
    int64_t elapsed_steps = step - (total_steps - decay_steps);
    if (config->schedule == SCHEDULE_CONSTANT || decay_steps <= 0 || elapsed_steps <= 0)
        return config->lr;

    double progress = fmin(1, (double)elapsed_steps / (double)decay_steps);
    double decay_factor =
        config->schedule == SCHEDULE_COSINE ? (1 + cos(M_PI * progress)) / 2 : 1 - progress;
    return config->lr * (config->final_lr_ratio + (1 - config->final_lr_ratio) * decay_factor);
}
