/* Rejects a job whose ranks have different inputs, before they compute wrong results or
 * deadlock. */
#pragma once

#include "parallel/comm/world.h"

/* `lines` describes this rank's `subject` (such as "configs"), one item per line. If it differs
 * from rank 0's on any rank, raises an input error that names the ranks and lines and ends with
 * `advice`. Collective. */
void check_rank_consistency(World *world, const char *subject, const char *lines,
                            const char *advice);
