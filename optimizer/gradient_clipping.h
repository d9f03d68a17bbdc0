/* Gradient clipping by the global L2 norm. Local. */
#pragma once

#include "kernels/device.h"
#include "parallel/parameters.h"

/* total (1, 1) fp64 += the squares of this rank's primary gradient shards. The sum of `total` over
 * all ranks is the squared global norm. */
void accumulate_squared_gradients(Device *device, Tensor total, const ParameterTable *table);

/* Returns the factor that limits `grad_norm` to `max_norm`. A `max_norm` of 0 disables clipping. */
float compute_clipping_scale(double grad_norm, double max_norm);
