#include "train/run/termination.h"

#include "base/clock.h"
#include "base/heap.h"
#include "parallel/comm/duplicate_world.h"
#include "train/run/saving.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

/* A step that ends within the grace period is saved by the main thread. */
static constexpr double GRACE_SECONDS = 0.15;
static constexpr double POLL_SECONDS = 0.005;
static constexpr double LOCK_TIMEOUT_SECONDS = 10;

typedef struct TerminationMonitor {
    World *world; /* a duplicate, for the monitor thread */
    pthread_t thread;
    pthread_mutex_t mutex;
    int64_t section_index; /* of the read-only section; guarded by `mutex` */
    Event state_ready;     /* recorded at its beginning */
    atomic_bool is_closing;
} TerminationMonitor;

static void report_unsaved_steps(const Run *run, int signal_number) {
    SCOPED_BUFFER(saved_steps, describe_saved_steps(run, run->completed_step));
    warn("received SIG%s%s: so far %s", sigabbrev_np(signal_number),
         signal_number == SIGCONT ? ", which mpirun sends before it ends a job" : "", saved_steps);
}

/* Returns true once every rank holds its mutex in the same section. No rank blocks on the mutex:
 * its main thread may be in a collective with that of a rank that already holds its own. */
static bool lock_on_all_ranks(TerminationMonitor *monitor) {
    for (double deadline = get_monotonic_seconds() + LOCK_TIMEOUT_SECONDS;;
         sleep_seconds(POLL_SECONDS)) {
        bool is_locked = pthread_mutex_trylock(&monitor->mutex) == 0;
        double index = is_locked ? (double)monitor->section_index : 0;
        enum { IS_BUSY, MAX_INDEX, NEGATED_MIN_INDEX, IS_ABANDONED, FLAG_COUNT };
        double flags[FLAG_COUNT] = {!is_locked, index, -index,
                                    monitor->is_closing || get_monotonic_seconds() > deadline};
        world_max(monitor->world, flags, FLAG_COUNT);
        if (flags[IS_BUSY] == 0 && flags[MAX_INDEX] == -flags[NEGATED_MIN_INDEX])
            return true;
        if (is_locked)
            REQUIRE(pthread_mutex_unlock(&monitor->mutex) == 0);
        if (flags[IS_ABANDONED] > 0)
            return false;
    }
}

/* A job's last step is left to the main thread, which first checks its update. */
static void save_completed_step(Run *run) {
    TerminationMonitor *monitor = run->monitor;
    if (!lock_on_all_ranks(monitor))
        return;
    if (!run->completed.is_finished && !reaches_stop_at(run->config, run->completed.state.step) &&
        !run->divergence)
        save_concurrently(run, monitor->state_ready);
    REQUIRE(pthread_mutex_unlock(&monitor->mutex) == 0);
}

/* Launchers signal every rank. After a signal to some ranks only, the others reach the world_max
 * when they close, and the main threads have then saved at the end of the step. */
static void *run_monitor_thread(void *context) {
    Run *run = context;
    TerminationMonitor *monitor = run->monitor;
    for (;;) {
        int signal_number = wait_for_termination_signal();
        if (!monitor->is_closing)
            report_unsaved_steps(run, signal_number);
        for (double start = get_monotonic_seconds();
             !monitor->is_closing && get_monotonic_seconds() - start < GRACE_SECONDS;)
            sleep_seconds(POLL_SECONDS);
        double is_closing = monitor->is_closing;
        world_max(monitor->world, &is_closing, 1);
        if (is_closing > 0)
            return nullptr;
        save_completed_step(run);
    }
}

void termination_monitor_open(Run *run) {
    TerminationMonitor *monitor = run->monitor = NEW(TerminationMonitor, 1);
    monitor->world = duplicate_world(run->world);
    monitor->state_ready = event_create(run->engine->device);
    REQUIRE(pthread_mutex_init(&monitor->mutex, nullptr) == 0);
    REQUIRE(pthread_mutex_lock(&monitor->mutex) == 0);
    if (pthread_create(&monitor->thread, nullptr, run_monitor_thread, run) != 0)
        raise_runtime_error("cannot start the thread that waits for signals");
}

void termination_monitor_close(Run *run) {
    TerminationMonitor *monitor = run->monitor;
    monitor->is_closing = true;
    wake_termination_waiter();
    REQUIRE(pthread_join(monitor->thread, nullptr) == 0);
    REQUIRE(pthread_mutex_unlock(&monitor->mutex) == 0);
    REQUIRE(pthread_mutex_destroy(&monitor->mutex) == 0);
    event_destroy(run->engine->device, monitor->state_ready);
    free_duplicate_world(monitor->world);
    free(monitor);
    run->monitor = nullptr;
}

void begin_read_only_section(Run *run) {
    TerminationMonitor *monitor = run->monitor;
    Device *device = run->engine->device;
    monitor->section_index++;
    event_record(device, monitor->state_ready, device->compute);
    REQUIRE(pthread_mutex_unlock(&monitor->mutex) == 0);
}

void end_read_only_section(Run *run) { REQUIRE(pthread_mutex_lock(&run->monitor->mutex) == 0); }
