/* The state that a new training phase inherits from model.from besides the weights. Local. */
#pragma once

#include "train/start/checkpoint_source.h"
#include "train/start/sources.h"

/* Returns the counters selected by train.carry. The training loader must be at its start
 * position. */
TrainState inherit_train_state(const DataSources *sources, const Config *config,
                               const CheckpointSource *source);
