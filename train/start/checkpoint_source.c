#include "train/start/checkpoint_source.h"

#include "base/strings.h"
#include "checkpoints/discovery.h"
#include "io/files.h"
#include "train/start/hugging_face.h"

#include <inttypes.h>

/* Broadcasts rank 0's `config_name` and parses its config. `config_name` is used in messages. */
static CheckpointSource broadcast_source(World *world, CheckpointSource source,
                                         const char *config_name) {
    char *text = source.info.config;
    world_broadcast(world, &source.info, sizeof source.info);
    source.info.config = world_broadcast_string(world, text);
    world_broadcast(world, &source.corpus.rules, sizeof source.corpus.rules);
    source.checkpoint = world_broadcast_string(world, source.checkpoint);
    if (source.info.config) {
        char *stored_config_name =
            source.checkpoint ? format_string("the config in %s", source.checkpoint) : nullptr;
        source.config =
            config_parse(source.info.config, stored_config_name ? stored_config_name : config_name);
        free(stored_config_name);
    }
    return source;
}

/* On rank 0, at most one of `checkpoint` (a directory) and `config` (YAML text) is not null. Takes
 * ownership of both. */
static CheckpointSource read_and_broadcast(World *world, char *checkpoint, char *config,
                                           const char *run_directory) {
    CheckpointSource source = {.checkpoint = checkpoint, .info = {.config = config}};
    if (checkpoint) {
        source.info = checkpoint_read_info(checkpoint);
        source.hf_assets = checkpoint_read_hf_assets(checkpoint);
        source.corpus = checkpoint_read_corpus(checkpoint, false);
    }
    char *config_name = format_string("%s/config.yaml", run_directory);
    source = broadcast_source(world, source, config_name);
    free(config_name);
    if (checkpoint)
        source.tokenizer =
            checkpoint_read_tokenizer(source.checkpoint, source.config.data.tokenizer);
    return source;
}

static char *find_rewind_checkpoint(const char *run_directory, int64_t step) {
    char *checkpoint = make_checkpoint_path(run_directory, step);
    if (get_path_kind(checkpoint, ".") == PATH_DIRECTORY)
        return checkpoint;
    free(checkpoint);
    char *newest = find_newest_checkpoint(run_directory);
    raise_input_error("--rewind %" PRId64 ": %s has no checkpoint of that step; %s%s", step,
                      run_directory, newest ? "its newest is " : "it has none at all",
                      newest ? newest : "");
}

/* Returns the newest checkpoint before `step` with a valid index, or null. Takes ownership of
 * `corruption_error`, which describes the checkpoint of `step` and may be null. */
static char *find_valid_checkpoint(const char *run_directory, int64_t step,
                                   char *corruption_error) {
    for (;;) {
        step = find_checkpoint_step_before(run_directory, step);
        if (step == NO_STEP && corruption_error)
            raise_input_error("%s, and %s has no valid checkpoint before it: restore the file, or "
                              "choose another run.dir to start again",
                              corruption_error, run_directory);
        if (step == NO_STEP)
            return nullptr;
        if (corruption_error)
            warn("%s: going back to step %" PRId64, corruption_error, step);
        free(corruption_error);
        char *checkpoint = make_checkpoint_path(run_directory, step);
        corruption_error = checkpoint_find_index_corruption(checkpoint);
        if (!corruption_error)
            return checkpoint;
        free(checkpoint);
    }
}

CheckpointSource find_fallback_checkpoint(World *world, const char *run_directory, int64_t step,
                                          char *corruption_error) {
    return read_and_broadcast(
        world,
        world->rank == 0 ? find_valid_checkpoint(run_directory, step, corruption_error) : nullptr,
        nullptr, run_directory);
}

CheckpointSource find_resume_checkpoint(World *world, const char *run_directory,
                                        int64_t rewind_step) {
    char *checkpoint = nullptr, *config = nullptr;
    if (world->rank == 0) {
        checkpoint = rewind_step >= 0 ? find_rewind_checkpoint(run_directory, rewind_step)
                                      : find_valid_checkpoint(run_directory, INT64_MAX, nullptr);
        config = checkpoint ? nullptr : read_run_config(run_directory);
    }
    return read_and_broadcast(world, checkpoint, config, run_directory);
}

CheckpointSource open_newest_checkpoint(World *world, const char *run_directory) {
    return read_and_broadcast(world,
                              world->rank == 0 ? find_newest_checkpoint(run_directory) : nullptr,
                              nullptr, run_directory);
}

CheckpointSource open_checkpoint_source(World *world, const char *path, bool requires_finished) {
    CheckpointSource model = world->rank == 0 ? open_hf_model(path) : (CheckpointSource){};
    world_broadcast(world, &model.is_hugging_face, sizeof model.is_hugging_face);
    if (model.is_hugging_face)
        return broadcast_source(world, model, path);
    bool is_run = false;
    CheckpointSource source = read_and_broadcast(
        world, world->rank == 0 ? resolve_checkpoint_path(path, &is_run) : nullptr, nullptr, path);
    if (requires_finished && is_run && !source.info.is_finished)
        raise_input_error("model.from: the run in %s has not finished: it is at step %" PRId64
                          " of %" PRId64 ". Finish it, or name a checkpoint directory such as %s",
                          path, source.info.state.step, source.info.total_steps, source.checkpoint);
    return source;
}

void checkpoint_source_free(CheckpointSource *source) {
    free(source->checkpoint);
    checkpoint_info_free(&source->info);
    config_free(&source->config);
    corpus_record_free(&source->corpus);
    file_set_free(&source->hf_assets);
    tokenizer_record_free(&source->tokenizer);
}
