/* The mixture-of-experts sublayer. It drops no token, and pads no expert to a capacity. Collective
 * over the tensor, Ulysses, context and expert axes. The token dispatch is in
 * parallel/expert_parallel.h. */
#pragma once

#include "model/sublayer.h"

extern const SublayerType MOE_SUBLAYER;
