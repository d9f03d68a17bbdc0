/* mpirun -np 2 injected_nccl_faults [FAULT]: sums over two ranks, on two communicators with a
 * stream each, and with the named fault in its use of NCCL. */
#include "base/error.h"
#include "kernels/kernels.h"
#include "parallel/comm/world.h"

#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr int ELEMENT_COUNT = 64;
constexpr int CHANNEL_COUNT = 2;

typedef struct {
    ncclComm_t communicator;
    cudaStream_t stream;
} Channel;

static bool has_name(const char *fault_name, const char *name) {
    return strcmp(fault_name, name) == 0;
}

static Channel open_channel(World *world, Device *device) {
    Channel channel = {.stream = (cudaStream_t)stream_create(device)};
    ncclUniqueId id = {};
    REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
    world_broadcast(world, &id, sizeof id);
    REQUIRE(ncclCommInitRank(&channel.communicator, world->size, id, world->rank) == ncclSuccess);
    return channel;
}

/* Rank 1 has the fault, where one rank alone can have it. */
static void all_reduce_in_two_steps(Channel channel, float *x, int rank, const char *fault_name) {
    const char *local_fault = rank == 1 ? fault_name : "";
    ncclComm_t communicator = channel.communicator;
    size_t shard_size =
        has_name(local_fault, "other_count") ? ELEMENT_COUNT / 4 : ELEMENT_COUNT / 2;
    float *shard = x + rank * shard_size;
    REQUIRE(!ncclReduceScatter(x, has_name(local_fault, "not_in_place") ? x + 1 : shard, shard_size,
                               ncclFloat32, ncclSum, communicator, channel.stream));
    if (has_name(local_fault, "other_operation"))
        REQUIRE(
            !ncclAllReduce(x, x, shard_size, ncclFloat32, ncclSum, communicator, channel.stream));
    else
        REQUIRE(!ncclAllGather(shard, x, shard_size,
                               has_name(local_fault, "other_type") ? ncclInt32 : ncclFloat32,
                               communicator, channel.stream));
}

/* Without the group, each rank's send waits for a receive that is queued behind the other's. */
static void exchange_elements(Channel channel, float *x, int rank, const char *fault_name) {
    bool is_grouped = !has_name(fault_name, "ungrouped_sends");
    REQUIRE(!is_grouped || !ncclGroupStart());
    REQUIRE(!ncclSend(x, 1, ncclFloat32, 1 - rank, channel.communicator, channel.stream));
    if (has_name(fault_name, "repeated_sends"))
        REQUIRE(!ncclSend(x, 1, ncclFloat32, 1 - rank, channel.communicator, channel.stream));
    REQUIRE(!ncclRecv(x + 1, 1, ncclFloat32, 1 - rank, channel.communicator, channel.stream));
    REQUIRE(!is_grouped || !ncclGroupEnd());
}

static void order_streams(Device *device, Event event, Stream later, Stream earlier) {
    event_record(device, event, earlier);
    stream_wait(device, later, event);
}

static bool run_collectives(Device *device, const Channel channels[CHANNEL_COUNT], int rank,
                            const char *fault_name) {
    Tensor x =
        make_tensor_view(device_allocate(device, sizeof(float[CHANNEL_COUNT][ELEMENT_COUNT])), FP32,
                         CHANNEL_COUNT, ELEMENT_COUNT);
    Event event = event_create(device);
    fill_tensor(device, x, (float)rank + 1);
    for (int step = 0; step < CHANNEL_COUNT; step++) {
        int i = rank == 1 && has_name(fault_name, "other_order") ? CHANNEL_COUNT - 1 - step : step;
        if (!has_name(fault_name, "transfer_does_not_wait"))
            order_streams(device, event, (Stream)channels[i].stream, device->compute);
        all_reduce_in_two_steps(channels[i], slice_rows(x, i, 1).data, rank, fault_name);
        exchange_elements(channels[i], slice_rows(x, i, 1).data, rank, fault_name);
    }
    for (int i = 0; i < CHANNEL_COUNT && !has_name(fault_name, "compute_does_not_wait"); i++)
        order_streams(device, event, device->compute, (Stream)channels[i].stream);

    float sums[CHANNEL_COUNT * ELEMENT_COUNT];
    device_read(device, sums, x);
    bool is_correct = true;
    for (int i = 0; i < CHANNEL_COUNT * ELEMENT_COUNT; i++)
        is_correct = is_correct && sums[i] == 3;
    event_destroy(device, event);
    device_release(device, x.data);
    return is_correct;
}

int main(int argument_count, char **arguments) {
    const char *fault_name = argument_count > 1 ? arguments[1] : "";
    if (!has_name(fault_name, "unordered_communicators"))
        REQUIRE(setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1) == 0);
    World *world = world_open();
    int gpu = has_name(fault_name, "shared_gpu") ? 0 : world->local_rank;
    Device *device = device_open((DeviceRequest){.kind = DEVICE_CUDA,
                                                 .thread_count = 1,
                                                 .local_rank = gpu,
                                                 .local_rank_count = world->local_size});
    Channel channels[CHANNEL_COUNT];
    for (int i = 0; i < CHANNEL_COUNT; i++)
        channels[i] = open_channel(world, device);

    double has_mismatch = !run_collectives(device, channels, world->rank, fault_name);
    for (int i = 0; i < CHANNEL_COUNT; i++) {
        REQUIRE(ncclCommDestroy(channels[i].communicator) == ncclSuccess);
        stream_destroy(device, (Stream)channels[i].stream);
    }
    world_max(world, &has_mismatch, 1);
    if (world->rank == 0)
        puts(has_mismatch > 0 ? "wrong result" : "correct result");
    device_close(device);
    world_close(world);
    return 0;
}
