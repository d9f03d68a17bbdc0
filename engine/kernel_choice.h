/* Selects a run's GPU kernels for attention and experts: Hopper, cuDNN or portable. */
#pragma once

#include "engine/engine.h"

/* Checks and enables the kernels. Returns newline-terminated lines for the start-up summary, or
 * null on the CPU. The caller frees the result. Collective. */
char *choose_gpu_kernels(const Engine *engine, bool allows_hopper);
