#include "train/start/initial_state.h"

#include "base/strings.h"
#include "options/options.h"
#include "options/resolve.h"
#include "train/start/checkpoint_source.h"
#include "train/start/corpus.h"
#include "train/start/release_1_0.h"
#include "train/start/resume.h"
#include "train/start/tokenizer.h"
#include "train/start/warm_start.h"

#include <inttypes.h>
#include <string.h>

static void require_training_keys(const Config *config, int64_t rewind_step) {
    config_require_keys(config, (const char *const[]){"data.train", "data.seq_len", nullptr});
    if (!config->train.steps && !config->train.epochs)
        raise_input_error(
            "%s: missing train.steps or train.epochs, one of which says how long to train",
            config->source);
    if (config->train.carry && !config->model.from)
        raise_input_error("%s: train.carry needs a checkpoint in model.from to carry from",
                          config->source);
    if (config->run.stop_at && config->run.stop_at <= rewind_step)
        raise_input_error("--rewind %" PRId64
                          " leaves no step to make before run.stop_at, which is %" PRId64,
                          rewind_step, config->run.stop_at);
}

static int64_t compute_total_steps(DataSources *sources, const Config *config,
                                   int64_t completed_steps) {
    return config->train.steps ? config->train.steps
                               : completed_steps + sources_count_remaining_steps(sources, config);
}

static InitialState make_resumed_state(DataSources *sources, World *world, const Config *config,
                                       const CheckpointSource *resumed) {
    bool has_same_sequences = resume_data_loaders(sources, world, config, resumed);
    int64_t completed_steps = resumed->info.state.step;
    bool has_same_estimate = has_same_sequences && config->train.epochs &&
                             config->train.epochs == resumed->config.train.epochs &&
                             config->train.rows == resumed->config.train.rows;
    bool is_finished = config->train.steps ? completed_steps >= config->train.steps
                                           : loader_is_done(sources->train);
    return (InitialState){
        .checkpoint = duplicate_string(resumed->checkpoint),
        .loads_optimizer = true,
        .start = START_RESUMED,
        .is_finished = is_finished,
        .state = resumed->info.state,
        .non_finite_step_count = resumed->info.non_finite_step_count,
        .total_steps = has_same_estimate ? resumed->info.total_steps
                                         : compute_total_steps(sources, config, completed_steps),
    };
}

/* Without model.from, `source` is zeroed and no state is inherited. */
static InitialState make_new_run_state(DataSources *sources, World *world, const Config *config,
                                       const CheckpointSource *source) {
    open_loaders(sources, world, config, source, JOB_NEW_RUN);
    TrainState state = inherit_train_state(sources, config, source);
    state.last_update_step = state.step;
    return (InitialState){.checkpoint = duplicate_string(source->checkpoint),
                          .is_hugging_face = source->is_hugging_face,
                          .loads_optimizer = config->train.carry & CARRY_OPTIMIZER,
                          .state = state,
                          .total_steps = compute_total_steps(sources, config, state.step)};
}

/* Fills the `model` keys that the config leaves unset from model.from. */
static void adopt_model(Config *config, CheckpointSource *source) {
    if (source->is_hugging_face && config->train.carry)
        raise_input_error(
            "%s: train.carry needs a checkpoint in model.from, and %s is a Hugging Face model",
            config->source, config->model.from);
    if (source->checkpoint)
        config_adopt_model(config, &source->config, source->checkpoint);
    else
        config_inherit_model(config, &source->config);
    config_check_extension(config, &source->config);
}

/* The training loader must be at its start position. Takes ownership of `hf_assets` and
 * `tokenizer`. */
static void complete_initial_state(InitialState *initial_state, const DataSources *sources,
                                   FileSet *hf_assets, TokenizerRecord tokenizer) {
    initial_state->state.loader_state = loader_get_state(sources->train);
    initial_state->state.data_fingerprint = loader_compute_fingerprint(sources->train);
    initial_state->hf_assets = *hf_assets;
    *hf_assets = (FileSet){};
    initial_state->tokenizer = tokenizer;
}

static TokenizerRecord resolve_training_tokenizer(World *world, const Config *config,
                                                  const DataSources *sources,
                                                  const CheckpointSource *weights, bool is_resume) {
    bool can_replace = !is_resume || is_change_allowed(config, option_find("data.tokenizer"));
    return resolve_run_tokenizer(
        world, config, sources, weights,
        (TokenizerPolicy){.is_resume = is_resume, .can_replace = can_replace});
}

bool fall_back_to_earlier_checkpoint(InitialState *initial_state, World *world,
                                     const Config *config, DataSources *sources,
                                     char *corruption_error) {
    int64_t bytes = 0;
    /* The ranks' null-terminated errors, concatenated: as a C string, the first error. */
    char *first_error =
        world_gather(world, corruption_error,
                     corruption_error ? (int64_t)strlen(corruption_error) + 1 : 0, &bytes);
    free(corruption_error);
    if (bytes == 0) {
        free(first_error);
        return false;
    }
    if (world->rank == 0 && initial_state->start != START_RESUMED)
        reject_corrupt_checkpoint(first_error);
    CheckpointSource resumed =
        find_fallback_checkpoint(world, config->run.dir, initial_state->state.step, first_error);
    resume_check_config(config, &resumed);
    initial_state_free(initial_state);
    *initial_state = make_resumed_state(sources, world, config, &resumed);
    complete_initial_state(initial_state, sources, &resumed.hf_assets,
                           resolve_training_tokenizer(world, config, sources, &resumed, true));
    checkpoint_source_free(&resumed);
    return true;
}

InitialState resolve_training_state(World *world, Config *config, DataSources *sources,
                                    int64_t rewind_step, bool has_fast_bf16) {
    require_training_keys(config, rewind_step);
    CheckpointSource resumed = find_resume_checkpoint(world, config->run.dir, rewind_step),
                     source = {};
    if (resumed.info.config)
        resume_inherit_config(config, &resumed);
    if (!resumed.checkpoint && config->model.from) {
        source = open_checkpoint_source(world, config->model.from, true);
        adopt_model(config, &source);
    }
    config_resolve_precision(config, PRECISION_BF16, has_fast_bf16);

    *sources = open_sources_of_run(world, config, true, &resumed);
    config_resolve(config, sources_get_summary(sources));
    if (resumed.info.config)
        resume_check_config(config, &resumed);
    CheckpointSource *weights = resumed.checkpoint ? &resumed : &source;
    TokenizerRecord tokenizer =
        resolve_training_tokenizer(world, config, sources, weights, resumed.checkpoint != nullptr);
    scan_sources(sources, world, config);

    InitialState initial_state = resumed.checkpoint
                                     ? make_resumed_state(sources, world, config, &resumed)
                                     : make_new_run_state(sources, world, config, &source);
    complete_initial_state(&initial_state, sources, &weights->hf_assets, tokenizer);
    if (rewind_step != NO_REWIND) {
        initial_state.start = START_REWOUND;
        initial_state.non_finite_step_count = 0;
    }
    checkpoint_source_free(&resumed);
    checkpoint_source_free(&source);
    /* With no steps left the checkpoint is never loaded, so verify it here. Otherwise a corrupt one
     * would be reported as a finished run. */
    while (!has_remaining_steps(&initial_state, config) &&
           fall_back_to_earlier_checkpoint(
               &initial_state, world, config, sources,
               checkpoint_verify(initial_state.checkpoint, world->rank, world->size, true)))
        continue;
    return initial_state;
}

static CheckpointSource open_evaluation_weights(World *world, const Config *config,
                                                const char *checkpoint) {
    if (checkpoint)
        return open_checkpoint_source(world, checkpoint, false);
    CheckpointSource newest = open_newest_checkpoint(world, config->run.dir);
    if (newest.checkpoint && config->model.from &&
        !is_option_equal(option_find("model.from"), config, &newest.config))
        warn("model.from is not used, as %s has a checkpoint: to use it, pass --checkpoint %s",
             config->run.dir, config->model.from);
    if (newest.checkpoint)
        return newest;
    if (!config->model.from)
        raise_input_error(
            "no weights to evaluate: %s has no checkpoint; pass --checkpoint or set model.from",
            config->run.dir);
    return open_checkpoint_source(world, config->model.from, false);
}

InitialState resolve_evaluation_state(World *world, Config *config, DataSources *sources,
                                      const char *checkpoint, bool has_fast_bf16) {
    if (!config->data.valid.count && !(config->data.valid_fraction > 0 && config->data.train.count))
        raise_input_error(
            "%s: nothing to evaluate on; set data.valid, or data.train with data.valid_fraction",
            config->source);
    CheckpointSource weights = open_evaluation_weights(world, config, checkpoint);
    if (!weights.checkpoint)
        raise_input_error(
            "no weights to evaluate: %s has only a model config; name the model's directory",
            weights.config.source);
    config_adopt_model(config, &weights.config, weights.checkpoint);
    if (!config->data.seq_len)
        config->data.seq_len = weights.config.data.seq_len;
    config_require_keys(config, (const char *const[]){"data.seq_len", nullptr});
    /* `auto` uses the training precision where the hardware allows, so that the loss equals the
     * run's valid_loss. */
    config_resolve_precision(config, weights.config.train.precision, has_fast_bf16);

    bool reads_run_files = !config->data.valid.count &&
                           is_option_equal(option_find("data.train"), config, &weights.config);
    *sources = reads_run_files ? open_sources_of_run(world, config, false, &weights)
                               : sources_open(world, config, false, 0);
    config_resolve(config, sources_get_summary(sources));
    /* data.tokenizer can replace only the tokenizer of the config's own model.from. */
    bool can_replace =
        config->model.from && (!checkpoint || strcmp(checkpoint, config->model.from) == 0);
    TokenizerRecord tokenizer = resolve_run_tokenizer(
        world, config, sources, &weights, (TokenizerPolicy){.can_replace = can_replace});
    scan_sources(sources, world, config);
    open_loaders(sources, world, config, &weights, JOB_EVALUATION);
    InitialState initial_state = {.checkpoint = duplicate_string(weights.checkpoint),
                                  .is_hugging_face = weights.is_hugging_face,
                                  .tokenizer = tokenizer,
                                  .state = weights.info.state,
                                  .total_steps = weights.info.total_steps};
    checkpoint_source_free(&weights);
    return initial_state;
}

void initial_state_free(InitialState *initial_state) {
    free(initial_state->checkpoint);
    initial_state->checkpoint = nullptr;
    file_set_free(&initial_state->hf_assets);
    tokenizer_record_free(&initial_state->tokenizer);
}
