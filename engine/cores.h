/* A rank's thread count, from the CPU affinity of the ranks on its node. */
#pragma once

#include "parallel/comm/world.h"

/* Returns this rank's core count divided by the number of ranks that share those cores.
 * Collective. */
int compute_thread_count(World *world);

/* Warns if the launcher's binding leaves cores idle. `requested_count` is run.threads, or 0 for
 * `auto`. Local. */
void warn_if_cores_idle(const World *world, int64_t requested_count);
