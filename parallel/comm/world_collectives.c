/* The collectives of world.h. Each polls a non-blocking MPI call, so that a waiting rank does not
 * spin and the watchdog can report the operation. */
#include "base/heap.h"
#include "base/integers.h"
#include "parallel/comm/mpi_link.h"

#include <string.h>

static void wait_for_collective(World *world, MPI_Request *request, const char *description) {
    const char *_Atomic *watchdog_field =
        world->parent ? &world->parent->watchdog.duplicate_collective : &world->watchdog.collective;
    *watchdog_field = description;
    mpi_wait_for_requests(request, 1);
    *watchdog_field = nullptr;
}

void world_barrier(World *world) {
    if (world->size == 1)
        return;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_CHECK(MPI_Ibarrier(world->link->collectives, &request));
    wait_for_collective(world, &request, "a barrier");
}

static void broadcast_from(World *world, int root, void *data, int64_t byte_count) {
    for (int64_t offset = 0; world->size > 1 && offset < byte_count; offset += MPI_CHUNK_BYTES) {
        MPI_Request request = MPI_REQUEST_NULL;
        MPI_CHECK(MPI_Ibcast((char *)data + offset,
                             cast_to_int(min64(byte_count - offset, MPI_CHUNK_BYTES)), MPI_BYTE,
                             root, world->link->collectives, &request));
        wait_for_collective(world, &request,
                            root == 0 ? "a broadcast from rank 0" : "another rank's error message");
    }
}

void world_broadcast(World *world, void *data, int64_t byte_count) {
    broadcast_from(world, 0, data, byte_count);
}

/* Reduce, then broadcast: MPI_Allreduce does not guarantee the same rounding on every rank. */
static void all_reduce(World *world, double *values, int count, MPI_Op operation) {
    if (world->size == 1)
        return;
    MPI_Request request = MPI_REQUEST_NULL;
    bool is_root = world->rank == 0;
    MPI_CHECK(MPI_Ireduce(is_root ? MPI_IN_PLACE : values, is_root ? values : nullptr, count,
                          MPI_DOUBLE, operation, 0, world->link->collectives, &request));
    wait_for_collective(world, &request, "a reduction over all ranks");
    world_broadcast(world, values, count * (int64_t)sizeof *values);
}

void world_sum(World *world, double *values, int count) {
    all_reduce(world, values, count, MPI_SUM);
}

void world_max(World *world, double *values, int count) {
    all_reduce(world, values, count, MPI_MAX);
}

char *world_broadcast_string(World *world, char *text) {
    int64_t byte_count = text ? (int64_t)strlen(text) + 1 : 0;
    world_broadcast(world, &byte_count, sizeof byte_count);
    if (world->rank != 0 && byte_count > 0)
        text = heap_resize(text, byte_count, 1);
    if (text)
        world_broadcast(world, text, byte_count);
    return text;
}

void world_all_gather(World *world, void *gathered, const void *local, int64_t byte_count) {
    if (world->size == 1) {
        memcpy(gathered, local, (size_t)byte_count);
        return;
    }
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_CHECK(MPI_Iallgather(local, cast_to_int(byte_count), MPI_BYTE, gathered,
                             cast_to_int(byte_count), MPI_BYTE, world->link->collectives,
                             &request));
    wait_for_collective(world, &request, "an all-gather over all ranks");
}

void *world_gather(World *world, const void *local, int64_t byte_count, int64_t *total_bytes) {
    int64_t *rank_bytes = NEW(int64_t, world->size);
    world_all_gather(world, rank_bytes, &byte_count, sizeof byte_count);
    *total_bytes = 0;
    for (int rank = 0; rank < world->size; rank++)
        *total_bytes += rank_bytes[rank];

    char *gathered = nullptr;
    MPI_Request request = MPI_REQUEST_NULL;
    if (world->rank == 0) {
        gathered = NEW(char, *total_bytes);
        if (byte_count > 0)
            memcpy(gathered, local, (size_t)byte_count);
        char *next = gathered + byte_count;
        for (int rank = 1; rank < world->size; next += rank_bytes[rank++]) {
            MPI_CHECK(MPI_Irecv(next, cast_to_int(rank_bytes[rank]), MPI_BYTE, rank, 0,
                                world->link->collectives, &request));
            wait_for_collective(world, &request, "a gather on rank 0");
        }
    } else {
        MPI_CHECK(MPI_Isend(local, cast_to_int(byte_count), MPI_BYTE, 0, 0,
                            world->link->collectives, &request));
        wait_for_collective(world, &request, "a gather on rank 0");
    }
    free(rank_bytes);
    return gathered;
}

bool world_broadcast_error(World *world, Error *error) {
    bool has_error = error->status != 0, *rank_has_error = NEW(bool, world->size);
    world_all_gather(world, rank_has_error, &has_error, sizeof has_error);
    int rank = 0;
    while (rank < world->size && !rank_has_error[rank])
        rank++;
    free(rank_has_error);
    if (rank < world->size)
        broadcast_from(world, rank, error, sizeof *error);
    return rank < world->size;
}
