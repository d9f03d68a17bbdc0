/* Finds the checkpoint to resume, evaluate or initialize from, and reads its metadata. Rank 0 reads
 * and broadcasts, so that all ranks agree even if their views of the file system differ.
 * Collective. */
#pragma once

#include "checkpoints/checkpoint.h"
#include "options/config.h"

/* Zeroed if there is neither a checkpoint nor a stored config. */
typedef struct {
    char *checkpoint;          /* directory of the weights; null if there is only a config */
    bool is_hugging_face;      /* a Hugging Face model or config.json */
    CheckpointInfo info;       /* only `config` is set unless this is a longship checkpoint */
    Config config;             /* info.config, parsed */
    FileSet hf_assets;         /* on rank 0 */
    TokenizerRecord tokenizer; /* on rank 0 */
    CorpusRecord corpus;       /* on rank 0, without document sets; `rules` on every rank */
} CheckpointSource;

/* Returns the checkpoint of `rewind_step`. If that is negative, returns the newest checkpoint with
 * a valid index, or else only the run's stored config. Rejects a `run_directory` that `train` must
 * not write to. */
CheckpointSource find_resume_checkpoint(World *world, const char *run_directory,
                                        int64_t rewind_step);

/* Returns the newest checkpoint before `step` with a valid index; raises an input error if there is
 * none. Takes ownership of rank 0's `corruption_error`, which describes the checkpoint of
 * `step`. */
CheckpointSource find_fallback_checkpoint(World *world, const char *run_directory, int64_t step,
                                          char *corruption_error);

/* Returns the run's newest checkpoint, or a zeroed source. */
CheckpointSource open_newest_checkpoint(World *world, const char *run_directory);

/* `path` is a checkpoint directory, a run directory (for its newest checkpoint), a Hugging Face
 * model directory or hub name, or a config.json. `requires_finished` rejects an unfinished run. */
CheckpointSource open_checkpoint_source(World *world, const char *path, bool requires_finished);

void checkpoint_source_free(CheckpointSource *source);
