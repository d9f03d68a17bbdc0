/* Each rank's control thread, for messages that must not wait for the main thread: input errors, to
 * rank 0, and heartbeats, to all ranks. The ranks form a tree. A few times per second each rank
 * sends each neighbor whether any rank on its side of their edge made progress, so a heartbeat
 * never returns to its source, and a rank's traffic is independent of the world size. */
#include "base/clock.h"
#include "base/heap.h"
#include "base/heartbeat.h"
#include "parallel/comm/mpi_link.h"

#include <math.h>

constexpr int MAX_CHILD_COUNT = 16;
static const double POLL_SECONDS = 0.02, MAX_HEARTBEAT_INTERVAL_SECONDS = 0.2;

typedef enum { NO_PROGRESS, PROGRESS, SHUTDOWN } HeartbeatMessage;

typedef struct {
    int rank;
    bool has_progress, has_sent_shutdown, has_received_shutdown;
    double last_receive_seconds, last_send_seconds;
    int message; /* send buffer of `request` */
    MPI_Request request;
} Neighbor;

typedef struct {
    World *world;
    Neighbor neighbors[1 + MAX_CHILD_COUNT];
    int neighbor_count;
} ControlState;

static void add_neighbor(ControlState *control, int64_t rank) {
    if (rank < control->world->size)
        control->neighbors[control->neighbor_count++] =
            (Neighbor){.rank = (int)rank,
                       .last_receive_seconds = get_monotonic_seconds(),
                       .request = MPI_REQUEST_NULL};
}

/* `source` is null for this rank's own progress. */
static void propagate_progress(ControlState *control, const Neighbor *source) {
    for (int i = 0; i < control->neighbor_count; i++)
        control->neighbors[i].has_progress |= &control->neighbors[i] != source;
}

static bool receive_message(ControlState *control) {
    World *world = control->world;
    MPI_Comm comm = world->link->messages;
    MPI_Status status;
    int has_message = 0, message = NO_PROGRESS;
    MPI_CHECK(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &has_message, &status));
    if (!has_message)
        return false;
    if (status.MPI_TAG == TAG_INPUT_ERROR) {
        char text[INPUT_ERROR_BYTES + 1] = {};
        MPI_CHECK(MPI_Recv(text, INPUT_ERROR_BYTES, MPI_CHAR, status.MPI_SOURCE, TAG_INPUT_ERROR,
                           comm, MPI_STATUS_IGNORE));
        raise_input_error("%s", text);
    }
    MPI_CHECK(
        MPI_Recv(&message, 1, MPI_INT, status.MPI_SOURCE, TAG_HEARTBEAT, comm, MPI_STATUS_IGNORE));
    Neighbor *source = control->neighbors;
    while (source->rank != status.MPI_SOURCE)
        source++;
    source->last_receive_seconds = get_monotonic_seconds();
    source->has_received_shutdown = message == SHUTDOWN;
    if (message == PROGRESS) {
        world->watchdog.remote_heartbeat_count++;
        propagate_progress(control, source);
    }
    return true;
}

/* At most one message is in flight, so none accumulate for an unreachable rank. Returns true once
 * both ranks have sent SHUTDOWN. */
static bool send_heartbeat(const World *world, Neighbor *neighbor) {
    int is_delivered = 0;
    MPI_CHECK(MPI_Test(&neighbor->request, &is_delivered, MPI_STATUS_IGNORE));
    if (!is_delivered || neighbor->has_sent_shutdown)
        return is_delivered && neighbor->has_received_shutdown;
    double now = get_monotonic_seconds(),
           interval_seconds = fmin(world->timeout_seconds / 32, MAX_HEARTBEAT_INTERVAL_SECONDS);
    neighbor->has_sent_shutdown = world->link->is_closing;
    if (!neighbor->has_sent_shutdown && now - neighbor->last_send_seconds < interval_seconds)
        return false;
    neighbor->message = neighbor->has_sent_shutdown ? SHUTDOWN
                        : neighbor->has_progress    ? PROGRESS
                                                    : NO_PROGRESS;
    neighbor->has_progress = false;
    neighbor->last_send_seconds = now;
    MPI_CHECK(MPI_Issend(&neighbor->message, 1, MPI_INT, neighbor->rank, TAG_HEARTBEAT,
                         world->link->messages, &neighbor->request));
    return false;
}

static int find_unresponsive_rank(const ControlState *control) {
    double cutoff_seconds = get_monotonic_seconds() - control->world->timeout_seconds / 2;
    for (int i = 0; i < control->neighbor_count; i++)
        if (control->neighbors[i].last_receive_seconds < cutoff_seconds)
            return control->neighbors[i].rank;
    return NO_RANK;
}

void *run_control_thread(void *context) {
    World *world = context;
    ControlState control = {.world = world};
    if (world->rank > 0)
        add_neighbor(&control, (world->rank - 1) / MAX_CHILD_COUNT);
    for (int child = 1; child <= MAX_CHILD_COUNT; child++)
        add_neighbor(&control, (int64_t)world->rank * MAX_CHILD_COUNT + child);

    for (int64_t previous_count = 0, closed_count = 0; closed_count < control.neighbor_count;) {
        sleep_seconds(world->link->is_closing ? POLL_SECONDS / 20 : POLL_SECONDS);
        int64_t heartbeat_count = get_heartbeat_count();
        if (heartbeat_count != previous_count)
            propagate_progress(&control, nullptr);
        previous_count = heartbeat_count;
        while (receive_message(&control)) {
        }
        closed_count = 0;
        for (int i = 0; i < control.neighbor_count; i++)
            closed_count += send_heartbeat(world, &control.neighbors[i]);
        world->watchdog.unresponsive_rank = find_unresponsive_rank(&control);
    }
    return nullptr;
}
