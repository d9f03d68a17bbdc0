/* Opens a Hugging Face model as a CheckpointSource, so that a run can start from either. */
#pragma once

#include "train/start/checkpoint_source.h"

/* Opens the model or config.json that `name` refers to, with info.config set but not yet parsed.
 * Returns a zeroed source if `name` refers to a longship checkpoint. Local. */
CheckpointSource open_hf_model(const char *name);
