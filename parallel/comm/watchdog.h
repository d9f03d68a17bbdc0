/* Aborts a stalled job. A job is not stalled while any rank records heartbeats (base/heartbeat.h),
 * however long the other ranks wait for it. */
#pragma once

#include "parallel/comm/world.h"

/* Starts the watchdog thread. It calls neither MPI nor CUDA, which can block during a stall. It
 * runs until the process exits, because a library can hang in its exit handler. Local. */
void watchdog_start(World *world);

/* Kills this process after `seconds`, even if its threads are blocked. For a failing process. */
void watchdog_set_deadline(int seconds);

/* The delay between a stalled rank's message and the abort, so that other ranks can print
 * theirs. */
constexpr int STALL_GRACE_SECONDS = 2;
