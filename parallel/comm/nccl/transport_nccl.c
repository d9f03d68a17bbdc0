/* The NCCL transport. Each axis has a communicator and a stream. NcclTracker orders those streams
 * against the compute stream and polls them, so the host never waits for a transfer. */
#include "base/heap.h"
#include "base/strings.h"
#include "parallel/comm/nccl/nccl_tracker.h"
#include "parallel/comm/transport.h"

#include <string.h>

typedef struct {
    Transport base;
    NcclTracker *tracker;
    ncclComm_t communicators[AXIS_COUNT]; /* null for a group of size 1, as is its stream */
    Stream streams[AXIS_COUNT];
    Stream shared_stream; /* if not null, all axes share it */
} NcclTransport;

static void post_transfer(const NcclTransport *nccl, const ProcessGroup *group, Transfer transfer) {
    ncclComm_t communicator = nccl->communicators[group->axis];
    cudaStream_t stream = (cudaStream_t)nccl->streams[group->axis];
    Tensor tensor = transfer.tensor;
    bool is_sharded = transfer.operation == ALL_GATHER || transfer.operation == REDUCE_SCATTER;
    Tensor local_shard = is_sharded ? slice_tensor(tensor, group->size, group->index) : tensor;
    size_t bytes = (size_t)get_tensor_bytes(local_shard),
           element_count = (size_t)get_element_count(local_shard);
    switch (transfer.operation) {
    case SEND:
        NCCL_CHECK(ncclSend(tensor.data, bytes, ncclInt8, transfer.peer, communicator, stream));
        break;
    case RECEIVE:
        NCCL_CHECK(ncclRecv(tensor.data, bytes, ncclInt8, transfer.peer, communicator, stream));
        break;
    case ALL_GATHER:
        NCCL_CHECK(
            ncclAllGather(local_shard.data, tensor.data, bytes, ncclInt8, communicator, stream));
        break;
    case REDUCE_SCATTER:
        NCCL_CHECK(ncclReduceScatter(tensor.data, local_shard.data, element_count, ncclFloat32,
                                     ncclSum, communicator, stream));
        break;
    case ALL_REDUCE:
        NCCL_CHECK(ncclAllReduce(tensor.data, tensor.data, element_count, ncclFloat32, ncclSum,
                                 communicator, stream));
        break;
    }
}

/* NCCL splits a long group into kernels, at different points on each rank. Before 2.29.7 those can
 * deadlock, unless a group has at most one send to and one receive from each peer. So wave n of a
 * list has each peer's nth send and nth receive. All collectives are in wave 0. */
static void post_in_waves(const NcclTransport *nccl, const ProcessGroup *group,
                          const Transfer *transfers, int count) {
    int *waves = NEW(int, count), *message_counts = NEW(int, 2 * (int64_t)group->size);
    for (int i = 0; i < count; i++)
        if (transfers[i].operation == SEND || transfers[i].operation == RECEIVE)
            waves[i] = message_counts[2 * transfers[i].peer + (transfers[i].operation == SEND)]++;
    for (int wave = 0, posted_count = 0; posted_count < count; wave++) {
        NCCL_CHECK(ncclGroupStart());
        for (int i = 0; i < count; i++)
            if (waves[i] == wave) {
                post_transfer(nccl, group, transfers[i]);
                posted_count++;
            }
        NCCL_CHECK(ncclGroupEnd()); /* enqueues the group on the stream */
    }
    free(waves);
    free(message_counts);
}

static int64_t nccl_start(Transport *transport, const ProcessGroup *group,
                          const Transfer *transfers, int count) {
    NcclTransport *nccl = (NcclTransport *)transport;
    SpanInfo span = make_transfer_span_info(group, transfers, count);
    span.stream = nccl->streams[group->axis];
    nccl_tracker_begin(nccl->tracker, group->axis, span.stream, span.name);
    span_begin(transport->device, span);
    post_in_waves(nccl, group, transfers, count);
    span_end(transport->device);
    return nccl_tracker_end(nccl->tracker);
}

static void nccl_wait(Transport *transport, int64_t ticket) {
    nccl_tracker_wait(((NcclTransport *)transport)->tracker, ticket);
}

static void disconnect_axis(NcclTransport *nccl, Axis axis) {
    nccl_tracker_add_communicator(nccl->tracker, axis, nullptr);
    nccl_tracker_begin(nccl->tracker, axis, nccl->streams[axis], "ncclCommDestroy");
    NCCL_CHECK(ncclCommDestroy(nccl->communicators[axis]));
    nccl_tracker_end(nccl->tracker);
}

static void nccl_close(Transport *transport) {
    NcclTransport *nccl = (NcclTransport *)transport;
    Device *device = transport->device;
    for (Axis axis = 0; axis < AXIS_COUNT; axis++)
        if (nccl->streams[axis])
            stream_synchronize(device, nccl->streams[axis]);
    for (Axis axis = 0; axis < AXIS_COUNT; axis++)
        if (nccl->communicators[axis])
            disconnect_axis(nccl, axis);
    nccl_tracker_close(nccl->tracker);
    for (Axis axis = 0; axis < AXIS_COUNT; axis++)
        if (nccl->streams[axis] && !nccl->shared_stream)
            stream_destroy(device, nccl->streams[axis]);
    if (nccl->shared_stream)
        stream_destroy(device, nccl->shared_stream);
    free(nccl);
}

/* Collective over the world. The groups of one axis are disjoint and connect concurrently, and
 * every rank connects the axes in the same order, so this cannot deadlock. */
static void connect_axis(NcclTransport *nccl, World *world, const ProcessGroup *group) {
    ncclUniqueId local_id = {}, *ids = NEW(ncclUniqueId, world->size);
    if (group->size > 1 && group->index == 0)
        NCCL_CHECK(ncclGetUniqueId(&local_id));
    world_all_gather(world, ids, &local_id, sizeof local_id);
    ncclUniqueId id = ids[group->ranks[0]];
    free(ids);
    if (group->size == 1)
        return;

    /* NCCL binds the communicator to the thread's current GPU, which the device's calls select. */
    Axis axis = group->axis;
    nccl->streams[axis] =
        nccl->shared_stream ? nccl->shared_stream : stream_create(nccl->base.device);
    nccl_tracker_begin(nccl->tracker, axis, nccl->streams[axis], "ncclCommInitRank");
    NCCL_CHECK(ncclCommInitRank(&nccl->communicators[axis], group->size, id, group->index));
    nccl_tracker_end(nccl->tracker);
    nccl_tracker_add_communicator(nccl->tracker, axis, nccl->communicators[axis]);
}

/* Whether ranks at `distance` in the group, modulo its size, exchange point-to-point messages. */
static bool has_messages_at_distance(const ProcessGroup *group, int distance) {
    if (group->axis == AXIS_PIPELINE)
        return distance == 1 || distance == group->size - 1;
    return group->axis == AXIS_ULYSSES || group->axis == AXIS_CONTEXT || group->axis == AXIS_EXPERT;
}

/* NCCL connects two ranks and allocates their buffers at their first message. Sending it now makes
 * the free memory measured afterwards accurate. */
static void warm_up(NcclTransport *nccl, const ProcessGroup groups[AXIS_COUNT]) {
    Transport *transport = &nccl->base;
    Device *device = transport->device;
    Tensor pair = make_tensor_view(device_allocate(device, 2 * sizeof(float)), FP32, 2, 1);
    if (!pair.data)
        raise_runtime_error("the GPU has no memory left after connecting NCCL");
    device_write(device, pair, (float[2]){});
    for (const ProcessGroup *group = groups; group < groups + AXIS_COUNT; group++) {
        int size = group->size;
        for (int distance = 1; distance < size; distance++) {
            Transfer exchange[] = {
                {SEND, slice_rows(pair, 0, 1), (group->index + distance) % size},
                {RECEIVE, slice_rows(pair, 1, 1), (group->index + size - distance) % size}};
            if (has_messages_at_distance(group, distance))
                nccl_wait(transport, nccl_start(transport, group, exchange, COUNT_OF(exchange)));
        }
        Transfer all_reduce = {.operation = ALL_REDUCE, .tensor = pair};
        if (size > 1)
            nccl_wait(transport, nccl_start(transport, group, &all_reduce, 1));
    }
    stream_synchronize(device, device->compute);
    device_release(device, pair.data);
}

static int get_library_version(void) {
    int version = 0;
    NCCL_CHECK(ncclGetVersion(&version));
    return version;
}

/* NCCL reads these settings only from the environment. Keeps a value that the user has set. Returns
 * whether the variable now equals `value`. */
static bool set_env_default(const char *name, const char *value) {
    const char *current_value = getenv(name);
    if (current_value)
        return strcmp(current_value, value) == 0;
    REQUIRE(setenv(name, value, 1) == 0);
    return true;
}

Transport *nccl_transport_open(World *world, Device *device,
                               const ProcessGroup groups[AXIS_COUNT]) {
    NcclTransport *nccl = NEW(NcclTransport, 1);
    nccl->base = (Transport){.name = "NCCL",
                             .device = device,
                             .start = nccl_start,
                             .wait = nccl_wait,
                             .close = nccl_close};

    /* Allocates the collectives' buffers at start-up, instead of at an algorithm's first use. */
    set_env_default("NCCL_RUNTIME_CONNECT", "0");
    /* With some drivers, the order of an in-switch reduction changes after a restart. */
    if (device->deterministic)
        set_env_default("NCCL_NVLS_ENABLE", "0");
    /* Two communicators deadlock if GPUs launch their kernels in different orders. Implicit launch
     * order prevents this and keeps the overlap; without it, all axes share one stream. */
    if (get_library_version() < NCCL_VERSION(2, 26, 0) ||
        !set_env_default("NCCL_LAUNCH_ORDER_IMPLICIT", "1"))
        nccl->shared_stream = stream_create(device);

    nccl->tracker = nccl_tracker_open(device, &world->watchdog);
    for (Axis axis = 0; axis < AXIS_COUNT; axis++)
        connect_axis(nccl, world, &groups[axis]);
    warm_up(nccl, groups);
    return &nccl->base;
}

char *get_nccl_version(void) {
    int version = get_library_version();
    return format_string("NCCL %d.%d.%d", version / 10000, version / 100 % 100, version % 100);
}
