#include "parallel/comm/watchdog.h"

#include "base/clock.h"
#include "base/heartbeat.h"
#include "base/strings.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

static const double POLL_SECONDS = 0.05, MAX_INTERVAL_SECONDS = 0.25;

void watchdog_set_deadline(int seconds) {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGALRM);
    pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
    signal(SIGALRM, SIG_DFL);
    alarm((unsigned)seconds);
}

[[noreturn]] static void report_stall(World *world, double timeout_seconds) {
    WatchdogState *watchdog = &world->watchdog;
    watchdog->is_stalled = true;
    watchdog_set_deadline(2 * STALL_GRACE_SECONDS);

    const char *collective = watchdog->collective, *transfer = watchdog->transfer;
    collective = collective ? collective : watchdog->duplicate_collective;
    int unresponsive_rank = watchdog->unresponsive_rank;
    char *text = format_string("no progress for %g s (run.timeout)", timeout_seconds);
    if (transfer)
        append_string(&text, "; waiting for %s on the %s axis", transfer, watchdog->axis);
    if (collective)
        append_string(&text, "; waiting for %s", collective);
    if (unresponsive_rank != NO_RANK)
        append_string(&text, "; rank %d does not answer", unresponsive_rank);
    raise_runtime_error("%s", text);
}

static void *run_watchdog(void *context) {
    World *world = context;
    double idle_seconds = 0, previous_seconds = get_monotonic_seconds();
    for (int64_t previous_count = 0;;) {
        sleep_seconds(POLL_SECONDS);
        int64_t heartbeat_count = get_heartbeat_count() + world->watchdog.remote_heartbeat_count;
        double now = get_monotonic_seconds(), timeout_seconds = world->timeout_seconds;
        /* A much longer interval means that the process was suspended, which is not a stall. */
        idle_seconds = heartbeat_count == previous_count
                           ? idle_seconds + fmin(now - previous_seconds, MAX_INTERVAL_SECONDS)
                           : 0;
        if (idle_seconds > timeout_seconds)
            report_stall(world, timeout_seconds);
        previous_count = heartbeat_count;
        previous_seconds = now;
    }
}

void watchdog_start(World *world) {
    world->watchdog.unresponsive_rank = NO_RANK;
    pthread_t thread;
    if (pthread_create(&thread, nullptr, run_watchdog, world) != 0 || pthread_detach(thread) != 0)
        raise_runtime_error("cannot start the watchdog's thread");
}
