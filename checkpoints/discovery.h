/* Finds checkpoints and the stored config in a run directory. Local, and changes no file. The
 * caller frees what is returned. */
#pragma once

#include <stdint.h>

#define RUN_CONFIG_FILE "config.yaml"
#define CHECKPOINTS_DIRECTORY "checkpoints"
#define STEP_PREFIX "step-"

/* The first line of a stored config.yaml. It is written before any metrics or checkpoint, so it
 * identifies a run directory. */
#define RUN_CONFIG_MARKER "# Written by longship: this run's config, as resolved.\n"

/* The text of the stored config.yaml, or null. */
char *read_run_config(const char *directory);

/* The newest checkpoint, or null if there is none. */
char *find_newest_checkpoint(const char *directory);

constexpr int NO_STEP = -1;

/* The newest step before `step` that has a checkpoint, or NO_STEP. */
int64_t find_checkpoint_step_before(const char *directory, int64_t step);

/* Returns the path of the checkpoint of `step`, which need not exist. */
char *make_checkpoint_path(const char *directory, int64_t step);

/* Resolves a CHECKPOINT argument: a step directory, or a run directory for its newest step. Any
 * other path raises an input error. `*is_run`, if not null, is set to whether it is a run
 * directory. */
char *resolve_checkpoint_path(const char *path, bool *is_run);

/* Returns the directory of `path` if it contains a config.yaml with RUN_CONFIG_MARKER, else
 * null. */
char *find_run_directory(const char *path);

/* Returns the run directory whose checkpoints/ contains `checkpoint`, or null. */
char *get_run_directory_of_checkpoint(const char *checkpoint);

/* Whether `path` is a step or run directory, even if it is corrupt or has no checkpoint yet. */
bool is_checkpoint_path(const char *path);

/* The steps that have a checkpoint, newest first, and then NO_STEP. */
int64_t *list_saved_steps(const char *run_directory);

bool has_run_config(const char *run_directory);

/* Checkpoints that were copied here without the rest of their run can be resumed. */
bool has_longship_checkpoint(const char *run_directory);
