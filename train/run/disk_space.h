/* The start-up check that the job's checkpoints fit their disk and the limit on file size. */
#pragma once

#include "train/run/run.h"

/* Raises an input error unless all scheduled saves fit. Sets run->disk_budget, within which timed
 * saves replace older checkpoints. Changes no file. Collective. */
void check_disk_space(Run *run);
