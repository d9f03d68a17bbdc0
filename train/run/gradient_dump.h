/* run.dump_gradients: the last step's gradients, in the form of a checkpoint. */
#pragma once

#include "train/run/run.h"

/* With run.dump_gradients, raises an input error at start-up if the dump's directory exists and may
 * not be replaced. Local. */
void check_gradient_dump(const Run *run);

/* With run.dump_gradients, writes the last gradients that this job computed, once. A failure
 * becomes the run's error. Collective. */
void dump_gradients(Run *run);
