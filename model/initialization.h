/* Initial weights. No value depends on the rank, so every mesh starts from the same model. */
#pragma once

#include "kernels/device.h"
#include "parallel/parameters.h"

/* Sets each master weight from `seed`, its name and its index in the unsharded tensor. Local. */
void weights_initialize(Device *device, const ParameterTable *table, uint64_t seed,
                        double standard_deviation);
