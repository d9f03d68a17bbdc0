/* Hooks for longship-instrumented, a CPU-only copy of the executable whose device memory starts as
 * NaN. If RECORD_TRANSFERS names a directory, each rank writes there one line per transfer list
 * that it posts: the group's ranks, then "OPERATION:PEER:BYTES" per transfer. If RECORD_HEAP names
 * a directory, each rank writes there its heap bytes in use at each world_sum. If
 * FAIL_PINNED_ALLOCATION is set, device_try_allocate_pinned fails. */
#include "base/strings.h"
#include "parallel/comm/transport.h"

#include <malloc.h>
#include <stdio.h>
#include <string.h>

static int64_t (*real_start)(Transport *, const ProcessGroup *, const Transfer *, int);

/* Appends `line` to the rank's file in the directory $variable, if set. Takes ownership of
 * `line`. */
static void record_line(const char *variable, int rank, char *line) {
    const char *directory = getenv(variable);
    if (directory) {
        char *path = format_string("%s/%d", directory, rank);
        FILE *file = fopen(path, "ae");
        REQUIRE(file && fprintf(file, "%s\n", line) > 0 && fclose(file) == 0);
        free(path);
    }
    free(line);
}

static int64_t record_and_start(Transport *transport, const ProcessGroup *group,
                                const Transfer *transfers, int count) {
    static const char *const names[] = {"send", "receive", "gather", "scatter", "reduce"};
    char *line = nullptr;
    for (int i = 0; i < group->size; i++)
        append_string(&line, "%s%d", i ? "," : "", group->ranks[i]);
    for (const Transfer *transfer = transfers; transfer < transfers + count; transfer++) {
        bool has_peer = transfer->operation == SEND || transfer->operation == RECEIVE;
        append_string(&line, " %s:%d:%lld", names[transfer->operation],
                      has_peer ? group->ranks[transfer->peer] : -1,
                      (long long)get_tensor_bytes(transfer->tensor));
    }
    record_line("RECORD_TRANSFERS", group->ranks[group->index], line);
    return real_start(transport, group, transfers, count);
}

/* The linker sets these names. NOLINTBEGIN(bugprone-reserved-identifier) */
void *__real_device_allocate(Device *device, int64_t bytes);
void *__real_device_try_allocate_pinned(Device *device, int64_t bytes);
Transport *__real_mpi_transport_open(World *world, Device *device);
void __real_world_sum(World *world, double *values, int count);

void *__wrap_device_allocate(Device *device, int64_t bytes) {
    REQUIRE(device->has_host_memory);
    void *memory = __real_device_allocate(device, bytes);
    return memory ? memset(memory, 0xff, (size_t)bytes) : nullptr;
}

void *__wrap_device_try_allocate_pinned(Device *device, int64_t bytes) {
    return getenv("FAIL_PINNED_ALLOCATION") ? nullptr
                                            : __real_device_try_allocate_pinned(device, bytes);
}

Transport *__wrap_mpi_transport_open(World *world, Device *device) {
    Transport *transport = __real_mpi_transport_open(world, device);
    real_start = transport->start;
    transport->start = record_and_start;
    return transport;
}

void __wrap_world_sum(World *world, double *values, int count) {
    char *line = nullptr;
    for (int rank = 0; rank < world->size; rank++)
        append_string(&line, "%s%d", rank ? "," : "", rank);
    append_string(&line, " sum:-1:%d", count * (int)sizeof *values);
    record_line("RECORD_TRANSFERS", world->rank, line);
    struct mallinfo2 heap = mallinfo2();
    record_line("RECORD_HEAP", world->rank, format_string("%zu", heap.uordblks + heap.hblkhd));
    __real_world_sum(world, values, count);
}
/* NOLINTEND(bugprone-reserved-identifier) */
