/* The MPI transport. A worker thread runs the transfer lists in order, like a stream, so transfers
 * overlap kernels. Sends are synchronous, so any posting order that can deadlock under NCCL always
 * deadlocks here. Collectives are built from sends and receives, which fixes the summation
 * order. */
#include "base/clock.h"
#include "base/heap.h"
#include "parallel/comm/mpi_link.h"
#include "parallel/comm/transport.h"

constexpr int RECV_BUFFER_LENGTH = 1 << 20;

typedef struct TransferList {
    struct TransferList *next;
    const ProcessGroup *group;
    Event ready; /* recorded on the compute stream when the list was posted */
    int count;
    Transfer transfers[];
} TransferList;

typedef struct {
    Transport transport;
    World *world;

    pthread_t worker;
    pthread_mutex_t lock; /* guards the members up to `is_closing` */
    pthread_cond_t changed;
    TransferList *head, *tail;
    int64_t started_count, finished_count;
    bool is_closing;

    MPI_Request *requests; /* only the worker uses this and the following members */
    int request_count, request_capacity;
    float *recv_buffer;
    Stream copy_stream;
    char *staging;
    int64_t staging_bytes;
} MpiTransport;

static void post_message(MpiTransport *mpi, TransferKind operation, void *data, int64_t bytes,
                         int rank) {
    MPI_Comm comm = mpi->world->link->transfers;
    for (int64_t offset = 0; offset < bytes; offset += MPI_CHUNK_BYTES) {
        if (mpi->request_count == mpi->request_capacity) {
            mpi->request_capacity = 2 * mpi->request_capacity + 16;
            mpi->requests = heap_resize(mpi->requests, mpi->request_capacity, sizeof(MPI_Request));
        }
        MPI_Request *request = &mpi->requests[mpi->request_count++];
        int chunk_bytes = cast_to_int(min64(bytes - offset, MPI_CHUNK_BYTES));
        if (operation == SEND)
            MPI_CHECK(
                MPI_Issend((char *)data + offset, chunk_bytes, MPI_BYTE, rank, 0, comm, request));
        else
            MPI_CHECK(
                MPI_Irecv((char *)data + offset, chunk_bytes, MPI_BYTE, rank, 0, comm, request));
    }
}

static void wait_for_posted_messages(MpiTransport *mpi) {
    mpi_wait_for_requests(mpi->requests, mpi->request_count);
    mpi->request_count = 0;
}

/* Posts the elements `range` of the shard of rank `member`, clipped to that shard. */
static void post_shard(MpiTransport *mpi, TransferKind operation, const ProcessGroup *group,
                       Tensor tensor, int member, Range range, int peer) {
    Range shard = partition_range(get_element_count(tensor), group->size, member);
    Range clipped = intersect_ranges(shard, (Range){shard.first + range.first, range.count});
    int64_t element_bytes = get_dtype_bytes(tensor.type);
    if (clipped.count > 0)
        post_message(mpi, operation, (char *)tensor.data + clipped.first * element_bytes,
                     clipped.count * element_bytes, group->ranks[peer]);
}

static void post_all_gather(MpiTransport *mpi, const ProcessGroup *group, Tensor tensor) {
    Range full_range = {0, get_element_count(tensor)};
    for (int shift = 1; shift < group->size; shift++) {
        int peer = (group->index + shift) % group->size;
        post_shard(mpi, RECEIVE, group, tensor, peer, full_range, peer);
        post_shard(mpi, SEND, group, tensor, group->index, full_range, peer);
    }
}

static void run_reduce_scatter(MpiTransport *mpi, const ProcessGroup *group, Tensor tensor) {
    Range local_shard = partition_range(get_element_count(tensor), group->size, group->index);
    int64_t max_shard_length = ceil_div(get_element_count(tensor), group->size);
    int64_t chunk_length = min64(RECV_BUFFER_LENGTH / (group->size - 1), max_shard_length);
    for (int64_t offset = 0; offset < max_shard_length; offset += chunk_length) {
        int64_t count = max64(0, min64(chunk_length, local_shard.count - offset));
        for (int shift = 1; shift < group->size; shift++) {
            int peer = (group->index + shift) % group->size;
            post_message(mpi, RECEIVE, mpi->recv_buffer + (shift - 1) * chunk_length,
                         count * (int64_t)sizeof(float), group->ranks[peer]);
            post_shard(mpi, SEND, group, tensor, peer, (Range){offset, chunk_length}, peer);
        }
        wait_for_posted_messages(mpi);
        float *sum = (float *)tensor.data + local_shard.first + offset;
        for (int64_t peer_index = 0; peer_index < group->size - 1; peer_index++)
            for (int64_t i = 0; i < count; i++)
                sum[i] += mpi->recv_buffer[peer_index * chunk_length + i];
    }
}

static void run_on_host(MpiTransport *mpi, const ProcessGroup *group, const Transfer *transfers,
                        int count) {
    SpanInfo span = make_transfer_span_info(group, transfers, count);
    WatchdogState *watchdog = &mpi->world->watchdog;
    watchdog->axis = get_axis_name(group->axis);
    watchdog->transfer = span.name;
    double start_seconds = get_monotonic_seconds();
    for (const Transfer *transfer = transfers; transfer < transfers + count; transfer++) {
        TransferKind operation = transfer->operation;
        if (operation == SEND || operation == RECEIVE)
            post_message(mpi, operation, transfer->tensor.data, get_tensor_bytes(transfer->tensor),
                         group->ranks[transfer->peer]);
        if (operation == REDUCE_SCATTER || operation == ALL_REDUCE)
            run_reduce_scatter(mpi, group, transfer->tensor);
        if (operation == ALL_GATHER || operation == ALL_REDUCE)
            post_all_gather(mpi, group, transfer->tensor);
    }
    wait_for_posted_messages(mpi);
    watchdog->transfer = nullptr;
    span_add(mpi->transport.device, span, start_seconds);
}

/* Returns a copy of the list's transfers whose tensors are in pinned host memory. */
static Transfer *make_staged_transfers(MpiTransport *mpi, const TransferList *list) {
    int64_t bytes = 0;
    for (int i = 0; i < list->count; i++)
        bytes += round_up(get_tensor_bytes(list->transfers[i].tensor), 64);
    if (bytes > mpi->staging_bytes) {
        device_release_pinned(mpi->transport.device, mpi->staging);
        mpi->staging = device_allocate_pinned(mpi->transport.device, bytes);
        mpi->staging_bytes = bytes;
    }
    Transfer *staged = NEW(Transfer, list->count);
    char *next = mpi->staging;
    for (int i = 0; i < list->count; i++) {
        staged[i] = list->transfers[i];
        staged[i].tensor.data = next;
        next += round_up(get_tensor_bytes(staged[i].tensor), 64);
    }
    return staged;
}

/* Returns the local shard of the tensor if the operation is `sharded_operation`, else all of it. */
static Tensor get_copy_region(const ProcessGroup *group, Transfer transfer,
                              TransferKind sharded_operation) {
    return transfer.operation == sharded_operation
               ? slice_tensor(transfer.tensor, group->size, group->index)
               : transfer.tensor;
}

static void run_staged(MpiTransport *mpi, const TransferList *list) {
    Device *device = mpi->transport.device;
    const ProcessGroup *group = list->group;
    Transfer *staged = make_staged_transfers(mpi, list);
    stream_wait(device, mpi->copy_stream, list->ready);
    for (int i = 0; i < list->count; i++)
        if (staged[i].operation != RECEIVE)
            device_download(device, mpi->copy_stream,
                            get_copy_region(group, staged[i], ALL_GATHER).data,
                            get_copy_region(group, list->transfers[i], ALL_GATHER));
    stream_synchronize(device, mpi->copy_stream);

    run_on_host(mpi, group, staged, list->count);

    for (int i = 0; i < list->count; i++)
        if (staged[i].operation != SEND)
            device_upload(device, mpi->copy_stream,
                          get_copy_region(group, list->transfers[i], REDUCE_SCATTER),
                          get_copy_region(group, staged[i], REDUCE_SCATTER).data);
    stream_synchronize(device, mpi->copy_stream);
    event_destroy(device, list->ready);
    free(staged);
}

static TransferList *dequeue_list(MpiTransport *mpi) {
    pthread_mutex_lock(&mpi->lock);
    while (!mpi->head && !mpi->is_closing)
        pthread_cond_wait(&mpi->changed, &mpi->lock);
    TransferList *list = mpi->head;
    if (list)
        mpi->head = list->next;
    pthread_mutex_unlock(&mpi->lock);
    return list;
}

static void *run_worker(void *context) {
    MpiTransport *mpi = context;
    for (TransferList *list = dequeue_list(mpi); list; list = dequeue_list(mpi)) {
        if (mpi->transport.device->has_host_memory)
            run_on_host(mpi, list->group, list->transfers, list->count);
        else
            run_staged(mpi, list);
        free(list);
        pthread_mutex_lock(&mpi->lock);
        mpi->finished_count++;
        pthread_cond_broadcast(&mpi->changed);
        pthread_mutex_unlock(&mpi->lock);
    }
    return nullptr;
}

static int64_t start_list(Transport *transport, const ProcessGroup *group,
                          const Transfer *transfers, int count) {
    MpiTransport *mpi = (MpiTransport *)transport;
    Device *device = transport->device;
    TransferList *list = heap_allocate(1, sizeof(TransferList) + (size_t)count * sizeof(Transfer));
    list->group = group;
    list->count = count;
    for (int i = 0; i < count; i++)
        list->transfers[i] = transfers[i];
    if (!device->has_host_memory) {
        list->ready = event_create(device);
        event_record(device, list->ready, device->compute);
    }

    pthread_mutex_lock(&mpi->lock);
    *(mpi->head ? &mpi->tail->next : &mpi->head) = list;
    mpi->tail = list;
    int64_t ticket = ++mpi->started_count;
    pthread_cond_broadcast(&mpi->changed);
    pthread_mutex_unlock(&mpi->lock);
    return ticket;
}

static void wait_for_list(Transport *transport, int64_t ticket) {
    MpiTransport *mpi = (MpiTransport *)transport;
    pthread_mutex_lock(&mpi->lock);
    while (mpi->finished_count < ticket)
        pthread_cond_wait(&mpi->changed, &mpi->lock);
    pthread_mutex_unlock(&mpi->lock);
}

static void close_transport(Transport *transport) {
    MpiTransport *mpi = (MpiTransport *)transport;
    pthread_mutex_lock(&mpi->lock);
    mpi->is_closing = true;
    pthread_cond_broadcast(&mpi->changed);
    pthread_mutex_unlock(&mpi->lock);
    pthread_join(mpi->worker, nullptr);

    pthread_mutex_destroy(&mpi->lock);
    pthread_cond_destroy(&mpi->changed);
    stream_destroy(transport->device, mpi->copy_stream);
    device_release_pinned(transport->device, mpi->staging);
    free(mpi->requests);
    free(mpi->recv_buffer);
    free(mpi);
}

Transport *mpi_transport_open(World *world, Device *device) {
    MpiTransport *mpi = NEW(MpiTransport, 1);
    mpi->transport = (Transport){.name = "MPI",
                                 .device = device,
                                 .start = start_list,
                                 .wait = wait_for_list,
                                 .close = close_transport};
    mpi->world = world;
    mpi->recv_buffer = NEW(float, RECV_BUFFER_LENGTH);
    mpi->copy_stream = stream_create(device);
    if (pthread_mutex_init(&mpi->lock, nullptr) != 0 ||
        pthread_cond_init(&mpi->changed, nullptr) != 0 ||
        pthread_create(&mpi->worker, nullptr, run_worker, mpi) != 0)
        raise_runtime_error("cannot start the MPI transport's thread");
    return &mpi->transport;
}
