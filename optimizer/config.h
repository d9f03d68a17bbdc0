/* The optimizer's settings, and the registry of optimizers. */
#pragma once

#include <stdint.h>

/* X(kind, value of optimizer.name). optimizer/<name>.c defines the OptimizerMethod <kind>_METHOD.
 */
#define FOR_EACH_OPTIMIZER(X) X(OPTIMIZER_ADAMW, "adamw")

#define ENUMERATE_OPTIMIZER(kind, name) kind,
typedef enum { FOR_EACH_OPTIMIZER(ENUMERATE_OPTIMIZER) } OptimizerKind;

/* Indexed by OptimizerKind, and null-terminated. */
extern const char *const OPTIMIZER_NAMES[];

typedef enum { SCHEDULE_COSINE, SCHEDULE_CONSTANT, SCHEDULE_LINEAR, SCHEDULE_WSD } LrSchedule;

typedef struct {
    OptimizerKind kind;
    double lr, final_lr_ratio, beta1, beta2, eps, weight_decay, clip;
    LrSchedule schedule;
    int64_t warmup, decay_steps;
} OptimizerConfig;
