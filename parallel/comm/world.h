/* The job's processes, and small blocking collectives on host memory. A process started without a
 * launcher is a world of size 1, and never initializes MPI. */
#pragma once

#include "base/error.h"

#include <stdint.h>

constexpr int NO_RANK = -1;

/* State that other threads write for the watchdog. Strings are literals, or null. */
typedef struct {
    _Atomic int64_t remote_heartbeat_count;
    _Atomic int unresponsive_rank;            /* no message for half the timeout, or NO_RANK */
    const char *_Atomic collective;           /* the world collective in progress */
    const char *_Atomic duplicate_collective; /* the same, in a duplicate_world */
    const char *_Atomic transfer;             /* the oldest started, unfinished transfer */
    const char *_Atomic axis;                 /* of `transfer`; written before it */
    _Atomic bool is_stalled;
} WatchdogState;

typedef struct World {
    int rank, size;
    int local_rank, local_size;     /* on this node */
    _Atomic double timeout_seconds; /* maximum time without progress on any rank */
    WatchdogState watchdog;
    struct World *parent;   /* of a duplicate_world: the world that the watchdog reads */
    struct WorldLink *link; /* null without MPI */
} World;

/* Collective, as are the functions below. */
World *world_open(void);
void world_close(World *world);

void world_barrier(World *world);

/* All-reduces in place, with bit-identical results on every rank. */
void world_sum(World *world, double *values, int count);
void world_max(World *world, double *values, int count);

/* From rank 0. */
void world_broadcast(World *world, void *data, int64_t byte_count);

/* Returns rank 0's `text`, which may be null. Takes ownership of `text`, which is null on other
 * ranks. The caller frees the result. */
char *world_broadcast_string(World *world, char *text);

/* gathered (size * byte_count) = every rank's `local`, in rank order. */
void world_all_gather(World *world, void *gathered, const void *local, int64_t byte_count);

/* Returns on rank 0 the concatenation of every rank's `local`, which the caller frees, and null on
 * other ranks. `byte_count` may differ between ranks; *total_bytes = its sum. */
void *world_gather(World *world, const void *local, int64_t byte_count, int64_t *total_bytes);

/* Returns whether any rank's `error` is set. If so, every rank's becomes that of the lowest such
 * rank. */
bool world_broadcast_error(World *world, Error *error);

/* Returns the MPI library's name and version. Local; the caller frees it. */
char *get_mpi_version(void);
