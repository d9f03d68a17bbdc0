/* A World with the same ranks and a separate communicator, for a second thread. Its collectives
 * never match those of `world`, so the two threads need no common order. Collective over
 * `world`. */
#pragma once

#include "parallel/comm/world.h"

World *duplicate_world(World *world);
void free_duplicate_world(World *duplicate);
