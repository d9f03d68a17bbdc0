/* Decides how a job starts: it resumes its run's checkpoint, or begins from random weights, a
 * Hugging Face model or another run. Applies the rules of resume.h and warm_start.h, and resolves
 * the config. */
#pragma once

#include "checkpoints/checkpoint.h"
#include "engine/engine.h"
#include "train/start/sources.h"

typedef enum {
    START_NEW,     /* the run has no checkpoint */
    START_RESUMED, /* from the run's newest valid checkpoint */
    START_REWOUND, /* from the checkpoint chosen by --rewind */
} StartKind;

typedef struct {
    char *checkpoint;              /* directory of the weights; null for random initialization */
    bool is_hugging_face;          /* `checkpoint` is a Hugging Face model */
    FileSet hf_assets;             /* on rank 0: of the model that the first phase started from */
    TokenizerRecord tokenizer;     /* on rank 0: of the weights and data.train together */
    bool loads_optimizer;          /* also load the optimizer states from `checkpoint` */
    StartKind start;               /* unless START_NEW, `checkpoint` belongs to this run */
    bool is_finished;              /* `checkpoint` is of this run's last step */
    TrainState state;              /* the state to continue from */
    int64_t total_steps;           /* length of the learning rate schedule */
    int64_t non_finite_step_count; /* since the last update; reset by a rewind */
} InitialState;

constexpr int NO_REWIND = -1;

static inline WeightSource get_weight_source(const InitialState *initial_state) {
    return (WeightSource){initial_state->checkpoint, initial_state->is_hugging_face,
                          initial_state->loads_optimizer};
}

static inline bool reaches_stop_at(const Config *config, int64_t step) {
    return config->run.stop_at > 0 && step >= config->run.stop_at;
}

static inline bool has_remaining_steps(const InitialState *initial_state, const Config *config) {
    return !initial_state->is_finished && !reaches_stop_at(config, initial_state->state.step);
}

/* Opens the data, resolves every unset key of `model`, `data` and `train`, and rejects a config
 * that cannot resume the run in run.dir. Modifies no file. Collective. */
InitialState resolve_training_state(World *world, Config *config, DataSources *sources,
                                    int64_t rewind_step, bool has_fast_bf16);

/* Takes ownership of this rank's `corruption_error` for initial_state->checkpoint, which may be
 * null. If any rank has one, switches `initial_state` to the run's previous checkpoint and returns
 * true. Raises an input error instead if the user chose the checkpoint or there is no other.
 * Modifies no file. Collective. */
bool fall_back_to_earlier_checkpoint(InitialState *initial_state, World *world,
                                     const Config *config, DataSources *sources,
                                     char *corruption_error);

/* As resolve_training_state, for `eval`: `checkpoint` if it is not null, else run.dir's newest,
 * else model.from. */
InitialState resolve_evaluation_state(World *world, Config *config, DataSources *sources,
                                      const char *checkpoint, bool has_fast_bf16);

void initial_state_free(InitialState *initial_state);
