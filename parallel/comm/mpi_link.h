/* The MPI state shared by the world, its control thread and the MPI transport. */
#pragma once

#include "parallel/comm/world.h"

#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>

typedef struct WorldLink {
    MPI_Comm collectives, transfers, messages;
    pthread_t control_thread;
    atomic_bool is_closing;
    atomic_flag is_ending;
} WorldLink;

#define MPI_CHECK(call) mpi_check(call, #call)
void mpi_check(int status, const char *call);

/* Polls `requests` until all complete, sleeping between polls. Only the watchdog limits the
 * wait. */
void mpi_wait_for_requests(MPI_Request *requests, int count);

/* The control thread's entry point; `context` is the World. Returns once this rank and all its
 * neighbors are closing. */
void *run_control_thread(void *context);
enum { TAG_INPUT_ERROR, TAG_HEARTBEAT };
constexpr int INPUT_ERROR_BYTES = 4096;

/* MPI counts are int, so longer messages are split into chunks of this size. */
constexpr int MPI_CHUNK_BYTES = 1 << 30;
