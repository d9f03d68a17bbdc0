#include "parallel/comm/transport.h"

#include "base/heap.h"
#include "base/random.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static int64_t count_received_bytes(const ProcessGroup *group, Transfer transfer) {
    int rank_count = group->size;
    int64_t bytes = get_tensor_bytes(transfer.tensor),
            remote_bytes = bytes * (rank_count - 1) / rank_count;
    switch (transfer.operation) {
    case SEND:
        return 0;
    case RECEIVE:
        return transfer.peer == group->index ? 0 : bytes;
    case ALL_REDUCE:
        return 2 * remote_bytes;
    default:
        return remote_bytes;
    }
}

SpanInfo make_transfer_span_info(const ProcessGroup *group, const Transfer *transfers, int count) {
    static const char *const names[] = {[SEND] = "a send",
                                        [RECEIVE] = "a receive",
                                        [ALL_GATHER] = "an all-gather",
                                        [REDUCE_SCATTER] = "a reduce-scatter",
                                        [ALL_REDUCE] = "an all-reduce"};
    const char *name = names[transfers[0].operation];
    int64_t sent_bytes = 0, received_bytes = 0;
    for (int i = 0; i < count; i++) {
        Transfer mirrored = transfers[i];
        if (mirrored.operation == SEND || mirrored.operation == RECEIVE)
            mirrored.operation = mirrored.operation == SEND ? RECEIVE : SEND;
        sent_bytes += count_received_bytes(group, mirrored);
        received_bytes += count_received_bytes(group, transfers[i]);
        if (mirrored.operation != transfers[i].operation &&
            mirrored.operation == transfers[0].operation)
            name = "a send and a receive";
    }
    return (SpanInfo){name,
                      {{"sent_bytes", sent_bytes}, {"received_bytes", received_bytes}},
                      .kind = SPAN_EXCHANGE,
                      .axis = group->axis};
}

static void check_transfer(const ProcessGroup *group, Transfer transfer) {
    REQUIRE(tensor_is_contiguous(transfer.tensor));
    if (transfer.operation == SEND || transfer.operation == RECEIVE)
        REQUIRE(transfer.peer >= 0 && transfer.peer < group->size);
    if (transfer.operation == ALL_GATHER || transfer.operation == REDUCE_SCATTER)
        REQUIRE(transfer.tensor.rows % group->size == 0);
    if (transfer.operation == REDUCE_SCATTER || transfer.operation == ALL_REDUCE)
        REQUIRE(transfer.tensor.type == FP32);
}

TransferRequest transfer_start(const ProcessGroup *group, const Transfer *transfers, int count) {
    if (group->size == 1)
        return (TransferRequest){};
    Transport *transport = group->transport;
    Transfer *nonempty = NEW(Transfer, count);
    int nonempty_count = 0;
    for (int i = 0; i < count; i++) {
        check_transfer(group, transfers[i]);
        transport->received[group->axis] += count_received_bytes(group, transfers[i]);
        if (get_element_count(transfers[i].tensor) > 0)
            nonempty[nonempty_count++] = transfers[i];
    }
    TransferRequest request = {};
    if (nonempty_count > 0)
        request = (TransferRequest){
            transport, transport->start(transport, group, nonempty, nonempty_count), group->axis};
    free(nonempty);
    return request;
}

void transfer_wait(TransferRequest request) {
    if (!request.transport)
        return;
    Device *device = request.transport->device;
    span_begin(device,
               (SpanInfo){get_axis_name(request.axis), .kind = SPAN_WAIT, .axis = request.axis});
    request.transport->wait(request.transport, request.ticket);
    span_end(device);
}

void transfer_run_blocking(const ProcessGroup *group, TransferKind operation, Tensor tensor) {
    Transfer transfer = {.operation = operation, .tensor = tensor};
    transfer_wait(transfer_start(group, &transfer, 1));
}

/* Returns null if NCCL can be used. Collective, with the same result on every rank. */
static const char *get_nccl_unsupported_reason(World *world, const Device *device) {
    /* NCCL treats ranks with different NCCL_HOSTID as on different hosts, and therefore on
     * different GPUs. scripts/gpu-check uses this to run NCCL on one GPU. */
    const char *host_id = getenv("NCCL_HOSTID");
    constexpr int IDENTITY_BYTES = sizeof device->identity + 16;
    char identity[IDENTITY_BYTES] = "", *identities = heap_allocate(world->size, IDENTITY_BYTES);
    snprintf(identity, IDENTITY_BYTES, "%s%016" PRIx64, device->identity,
             random_key(0, host_id ? host_id : ""));
    world_all_gather(world, identities, identity, IDENTITY_BYTES);
    enum { ON_CPU, SHARED_GPU };
    double flags[] = {[ON_CPU] = device->kind != DEVICE_CUDA, [SHARED_GPU] = 0};
    for (int64_t rank = 0; rank < world->size; rank++)
        if (rank != world->rank && strcmp(identities + rank * IDENTITY_BYTES, identity) == 0)
            flags[SHARED_GPU] = 1;
    free(identities);
    world_max(world, flags, COUNT_OF(flags));
    return flags[ON_CPU] > 0       ? "ranks run on the CPU"
           : flags[SHARED_GPU] > 0 ? "ranks share a GPU"
                                   : nullptr;
}

Transport *transport_open(TransportKind kind, World *world, Device *device,
                          ProcessGroup groups[AXIS_COUNT]) {
    const char *unsupported_reason = get_nccl_unsupported_reason(world, device);
    if (kind == TRANSPORT_NCCL && unsupported_reason)
        raise_input_error(
            "parallel.transport is nccl, which needs a GPU for each rank, but %s; set it to "
            "mpi or auto",
            unsupported_reason);
    char *nccl_version = get_nccl_version();
    bool uses_nccl = kind == TRANSPORT_NCCL || (kind == TRANSPORT_AUTO && nccl_version &&
                                                !unsupported_reason && world->size > 1);
    if (kind == TRANSPORT_AUTO && !uses_nccl && device->kind == DEVICE_CUDA && world->size > 1)
        warn("%s, so transfers go through host memory and MPI, which is slow",
             unsupported_reason ? unsupported_reason : "this build has no NCCL");
    free(nccl_version);

    Transport *transport =
        uses_nccl ? nccl_transport_open(world, device, groups) : mpi_transport_open(world, device);
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        groups[axis].transport = transport;
    return transport;
}

void transport_close(Transport *transport) { transport->close(transport); }
