/* The learning-rate schedule. */
#pragma once

#include "optimizer/config.h"

/* `step` counts from 1. The rate rises linearly to lr at step `warmup`, decays to
 * lr x final_lr_ratio at step `total_steps`, and is constant after that. */
double compute_learning_rate(const OptimizerConfig *config, int64_t step, int64_t total_steps);
