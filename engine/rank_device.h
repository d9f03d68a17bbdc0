/* Selects a rank's device and thread count. */
#pragma once

#include "options/config.h"

/* Also sets the world's timeout, and rejects ranks with different builds or configs. Collective. */
Device *open_rank_device(World *world, const Config *config);
