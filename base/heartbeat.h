/* The process's progress counter. A long operation records a heartbeat after each unit of work, and
 * never while it is blocked, so the watchdog can distinguish a long step from a stall.
 * Thread-safe. */
#pragma once

#include <stdint.h>

void record_heartbeat(void);

/* Returns the number of heartbeats since the process started. */
int64_t get_heartbeat_count(void);
