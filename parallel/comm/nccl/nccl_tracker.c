#include "parallel/comm/nccl/nccl_tracker.h"

#include "base/clock.h"
#include "base/heap.h"
#include "base/heartbeat.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

static const double POLL_SECONDS = 0.02;

/* The NCCL calls between one nccl_tracker_begin and its nccl_tracker_end. */
typedef struct Work {
    int64_t ticket;
    Axis axis;
    Stream stream;
    const char *description;
    Event ready, done; /* on the compute stream before the work; on `stream` after it */
    bool is_queued;    /* `done` is recorded; until then the host is in an NCCL call */
    struct Work *next;
} Work;

struct NcclTracker {
    Device *device;
    WatchdogState *watchdog;
    int64_t ticket_count;
    Work *current; /* that of the latest nccl_tracker_begin */
    pthread_t thread;
    atomic_bool is_closed;

    pthread_mutex_t lock; /* guards the members below, which the thread also uses */
    ncclComm_t communicators[AXIS_COUNT];
    Work *unfinished; /* the newest first */
    Work *free_list;  /* finished; reused for their events */
};

void nccl_check(ncclResult_t result, const char *call) {
    if (result != ncclSuccess)
        raise_runtime_error("%s failed: %s (%s); set NCCL_DEBUG=WARN for details", call,
                            ncclGetErrorString(result), ncclGetLastError(nullptr));
}

static void lock_tracker(NcclTracker *tracker) { REQUIRE(pthread_mutex_lock(&tracker->lock) == 0); }

static void unlock_tracker(NcclTracker *tracker) {
    REQUIRE(pthread_mutex_unlock(&tracker->lock) == 0);
}

/* Moves finished work to the free list. Returns the oldest unfinished work, or null. */
static const Work *retire_finished(NcclTracker *tracker) {
    const Work *oldest = nullptr;
    for (Work **link = &tracker->unfinished; *link;) {
        Work *work = *link;
        if (work->is_queued && event_is_done(tracker->device, work->done)) {
            *link = work->next;
            work->next = tracker->free_list;
            tracker->free_list = work;
            record_heartbeat();
        } else {
            oldest = work;
            link = &work->next;
        }
    }
    return oldest;
}

/* A communicator is not thread-safe, so one that the host is calling is skipped. */
static void check_communicator(const NcclTracker *tracker, Axis axis) {
    ncclComm_t communicator = tracker->communicators[axis];
    const Work *newest = tracker->unfinished;
    if (!communicator || (newest && !newest->is_queued && newest->axis == axis))
        return;
    ncclResult_t result = ncclSuccess;
    NCCL_CHECK(ncclCommGetAsyncError(communicator, &result));
    if (result == ncclSuccess || result == ncclInProgress)
        return;
    const char *description = "no transfer";
    for (const Work *work = tracker->unfinished; work; work = work->next)
        if (work->axis == axis)
            description = work->description;
    raise_runtime_error("NCCL failed on the %s axis, during %s: %s (%s)", get_axis_name(axis),
                        description, ncclGetErrorString(result), ncclGetLastError(communicator));
}

/* An error exits without aborting the communicators, because ncclCommAbort can hang. */
static void *poll_until_closed(void *argument) {
    NcclTracker *tracker = argument;
    for (; !tracker->is_closed; sleep_seconds(POLL_SECONDS)) {
        lock_tracker(tracker);
        const Work *oldest = retire_finished(tracker);
        bool is_started = oldest && event_is_done(tracker->device, oldest->ready);
        for (Axis axis = 0; axis < AXIS_COUNT; axis++)
            check_communicator(tracker, axis);
        if (is_started)
            tracker->watchdog->axis = get_axis_name(oldest->axis);
        tracker->watchdog->transfer = is_started ? oldest->description : nullptr;
        unlock_tracker(tracker);
    }
    tracker->watchdog->transfer = nullptr;
    return nullptr;
}

NcclTracker *nccl_tracker_open(Device *device, WatchdogState *watchdog) {
    NcclTracker *tracker = NEW(NcclTracker, 1);
    tracker->device = device;
    tracker->watchdog = watchdog;
    REQUIRE(pthread_mutex_init(&tracker->lock, nullptr) == 0);
    int error = pthread_create(&tracker->thread, nullptr, poll_until_closed, tracker);
    if (error)
        raise_runtime_error("cannot start the thread that watches NCCL: %s", strerror(error));
    return tracker;
}

static void free_work_list(Device *device, Work *work) {
    while (work) {
        Work *next = work->next;
        event_destroy(device, work->ready);
        event_destroy(device, work->done);
        free(work);
        work = next;
    }
}

void nccl_tracker_close(NcclTracker *tracker) {
    tracker->is_closed = true;
    REQUIRE(pthread_join(tracker->thread, nullptr) == 0);
    REQUIRE(pthread_mutex_destroy(&tracker->lock) == 0);
    free_work_list(tracker->device, tracker->unfinished);
    free_work_list(tracker->device, tracker->free_list);
    free(tracker);
}

void nccl_tracker_add_communicator(NcclTracker *tracker, Axis axis, ncclComm_t communicator) {
    lock_tracker(tracker);
    tracker->communicators[axis] = communicator;
    unlock_tracker(tracker);
}

/* The result is on neither list, so the polling thread does not access it. */
static Work *acquire_work(NcclTracker *tracker) {
    lock_tracker(tracker);
    Work *work = tracker->free_list;
    if (work)
        tracker->free_list = work->next;
    unlock_tracker(tracker);
    if (work)
        return work;
    work = NEW(Work, 1);
    work->ready = event_create(tracker->device);
    work->done = event_create(tracker->device);
    return work;
}

void nccl_tracker_begin(NcclTracker *tracker, Axis axis, Stream stream, const char *description) {
    Device *device = tracker->device;
    Work *work = tracker->current = acquire_work(tracker);
    work->ticket = ++tracker->ticket_count;
    work->axis = axis;
    work->stream = stream;
    work->description = description;
    work->is_queued = false;
    event_record(device, work->ready, device->compute);
    stream_wait(device, stream, work->ready);
    lock_tracker(tracker);
    work->next = tracker->unfinished;
    tracker->unfinished = work;
    unlock_tracker(tracker);
}

int64_t nccl_tracker_end(NcclTracker *tracker) {
    Work *work = tracker->current;
    event_record(tracker->device, work->done, work->stream);
    lock_tracker(tracker);
    work->is_queued = true;
    unlock_tracker(tracker);
    return tracker->ticket_count;
}

/* A ticket that is not in `unfinished` has finished. Only the calling thread re-records events, so
 * `done` remains valid outside the lock, even if the work is retired concurrently. */
void nccl_tracker_wait(NcclTracker *tracker, int64_t ticket) {
    lock_tracker(tracker);
    const Work *work = tracker->unfinished;
    while (work && work->ticket != ticket)
        work = work->next;
    unlock_tracker(tracker);
    if (work)
        stream_wait(tracker->device, tracker->device->compute, work->done);
}
