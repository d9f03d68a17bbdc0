/* The settings that one rank's part of the model is built from. */
#pragma once

#include "model/config.h"
#include "model/tensor_names.h"
#include "parallel/context/batch.h"

typedef enum { RECOMPUTE_NONE, RECOMPUTE_KEEP_ATTENTION, RECOMPUTE_FULL } Recompute;

typedef struct {
    ModelConfig config;
    const RoleName *tensor_names;
    DType type; /* of activations */
    BatchShape batch;
    ContextParallelMethod method;
    Sharding sharding;
    int virtual_stage_count; /* per pipeline rank */
    Recompute recompute;
    bool offload, training;
} ModelOptions;

/* RmsNormParams outputs and FFN hidden values are recomputed even if this is true. */
static inline bool saves_all_activations(const ModelOptions *options) {
    return options->training && options->recompute == RECOMPUTE_NONE;
}
