/* Tracks the work queued on NCCL's streams, and orders it against the compute stream with events. A
 * polling thread raises NCCL's asynchronous errors as runtime errors, and reports the running
 * transfer to the watchdog. All functions are local, and must be called from one thread. */
#pragma once

#include "kernels/device.h"
#include "parallel/comm/mesh.h"
#include "parallel/comm/world.h"

#include <nccl.h>

#define NCCL_CHECK(call) nccl_check(call, #call)

void nccl_check(ncclResult_t result, const char *call);

typedef struct NcclTracker NcclTracker;

NcclTracker *nccl_tracker_open(Device *device, WatchdogState *watchdog);
void nccl_tracker_close(NcclTracker *tracker);

/* Starts polling `communicator` for the errors of `axis`. Null stops the polling. */
void nccl_tracker_add_communicator(NcclTracker *tracker, Axis axis, ncclComm_t communicator);

/* Every NCCL call on an axis goes between these two, which do not nest. Work queued on `stream`
 * starts after all work now on the compute stream. `description` is a string literal, for messages.
 * nccl_tracker_end returns a positive ticket. */
void nccl_tracker_begin(NcclTracker *tracker, Axis axis, Stream stream, const char *description);
int64_t nccl_tracker_end(NcclTracker *tracker);

/* Makes the compute stream wait for the work of `ticket`. Does not block the host. */
void nccl_tracker_wait(NcclTracker *tracker, int64_t ticket);
