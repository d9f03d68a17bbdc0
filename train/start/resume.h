/* The resume rules: what a job inherits from its run's checkpoint, and which changes to the config
 * or the data are rejected, so that a new experiment does not resume an old one by accident.
 * initial_state.c calls them, and checkpoint_source.h finds the checkpoint. Local unless marked. */
#pragma once

#include "options/options.h"
#include "train/start/checkpoint_source.h"
#include "train/start/sources.h"

/* Fills unset keys of `config` with the values that the run resolved when it started. */
void resume_inherit_config(Config *config, const CheckpointSource *resumed);

/* Rejects a resolved `config` that cannot resume the run, and names every conflicting key. */
void resume_check_config(const Config *config, const CheckpointSource *resumed);

/* Opens the loaders at the checkpoint's position, or rejects data that has changed. Returns whether
 * the training loader's fingerprint equals the checkpoint's. Collective. */
bool resume_data_loaders(DataSources *sources, World *world, const Config *config,
                         const CheckpointSource *resumed);

/* Whether run.allow_changes covers `option`. */
bool is_change_allowed(const Config *config, const Option *option);
