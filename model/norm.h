/* The RMSNorm sublayer. Local. */
#pragma once

#include "model/sublayer.h"

extern const SublayerType NORM_SUBLAYER;
