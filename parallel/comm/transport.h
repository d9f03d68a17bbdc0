/* Asynchronous communication on device memory. Transfers are posted together as a list. Lists match
 * in posting order: what one list sends to a peer, one list on that peer receives. The ranks'
 * posting order must be deadlock-free even if each list blocks until it completes. */
#pragma once

#include "kernels/spans.h"
#include "parallel/comm/mesh.h"
#include "parallel/comm/world.h"

typedef enum { TRANSPORT_AUTO, TRANSPORT_MPI, TRANSPORT_NCCL } TransportKind;

/* Collectives are in place, on a tensor with one equal shard of rows per rank of the group. */
typedef enum {
    SEND,
    RECEIVE,
    ALL_GATHER,     /* shard i = rank i's shard i */
    REDUCE_SCATTER, /* local shard = the sum over ranks, in fp32; other shards are undefined */
    ALL_REDUCE,     /* tensor = the sum over ranks, in fp32, bit-identical on all; any row count */
} TransferKind;

typedef struct {
    TransferKind operation;
    Tensor tensor; /* contiguous; if empty, both ranks skip the transfer */
    int peer;      /* for SEND and RECEIVE: an index in the group, possibly group->index */
} Transfer;

typedef struct Transport Transport;

/* A zeroed TransferRequest is complete. */
typedef struct {
    Transport *transport;
    int64_t ticket;
    Axis axis;
} TransferRequest;

/* Starts after all work queued on the compute stream. `transfers` is either all sends and receives,
 * or all collectives. Does nothing in a group of size 1. */
TransferRequest transfer_start(const ProcessGroup *group, const Transfer *transfers, int count);

/* Later work on the compute stream sees the results, and may reuse the buffers. Requests may be
 * waited for in any order. */
void transfer_wait(TransferRequest request);

/* Starts one collective and waits for it. */
void transfer_run_blocking(const ProcessGroup *group, TransferKind operation, Tensor tensor);

/* Connects the group of each axis. TRANSPORT_AUTO selects NCCL if every rank has a separate GPU.
 * Collective over the world. */
Transport *transport_open(TransportKind kind, World *world, Device *device,
                          ProcessGroup groups[AXIS_COUNT]);
void transport_close(Transport *transport);

/* The interface of the MPI and NCCL transports. `start` receives only groups of size 2 or more, and
 * non-empty lists of non-empty tensors. It returns a positive ticket. */
struct Transport {
    const char *name;
    Device *device;
    int64_t received[AXIS_COUNT]; /* cumulative bytes, assuming ring collectives */
    int64_t (*start)(Transport *, const ProcessGroup *, const Transfer *, int count);
    void (*wait)(Transport *, int64_t ticket);
    void (*close)(Transport *); /* completes pending transfers, and frees the transport */
};

/* Returns the span of a transfer list. Its name, such as "an all-gather", is also used in
 * messages. */
SpanInfo make_transfer_span_info(const ProcessGroup *group, const Transfer *transfers, int count);

/* Collective over the world. In a build without NCCL, nccl_transport_open raises an input error. */
Transport *mpi_transport_open(World *world, Device *device);
Transport *nccl_transport_open(World *world, Device *device, const ProcessGroup groups[AXIS_COUNT]);

/* Returns a string such as "NCCL 2.28.9", or null in a build without NCCL. The caller frees it. */
char *get_nccl_version(void);
