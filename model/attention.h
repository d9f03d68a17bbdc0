/* The self-attention sublayer. Collective over the tensor, Ulysses and context axes. */
#pragma once

#include "model/sublayer.h"

extern const SublayerType ATTENTION_SUBLAYER;
