#include "train/run/stop.h"

#include "base/clock.h"
#include "train/run/run_directory.h"
#include "train/run/saving.h"

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

static const struct {
    const char *name;
    int signal;
} STOP_REASONS[] = {
    [STOP_BY_TIME] = {.name = "run.max_minutes"}, [STOP_BY_SIGUSR1] = {"SIGUSR1", SIGUSR1},
    [STOP_BY_SIGTERM] = {"SIGTERM", SIGTERM},     [STOP_BY_SIGINT] = {"SIGINT", SIGINT},
    [STOP_BY_SIGHUP] = {"SIGHUP", SIGHUP},        [STOP_BY_SIGPIPE] = {"SIGPIPE", SIGPIPE},
    [STOP_BY_FILE] = {.name = "the STOP file"},
};

/* The StopReason of the latest signal. Global, because a signal handler has no context argument. */
static atomic_int signal_stop_reason;

static struct {
    atomic_int signal;
    sem_t semaphore;
} termination;

void wake_termination_waiter(void) { sem_post(&termination.semaphore); }

int wait_for_termination_signal(void) {
    while (sem_wait(&termination.semaphore) != 0)
        REQUIRE(errno == EINTR);
    return termination.signal;
}

static void post_termination_signal(int signal_number) {
    termination.signal = signal_number;
    wake_termination_waiter();
}

/* Open MPI ends a job with SIGCONT, then SIGTERM, then SIGKILL, a second apart. The first also
 * resumes a suspended job, so it causes a save and no stop. */
static void handle_launcher_signal(int signal_number, siginfo_t *info,
                                   [[maybe_unused]] void *context) {
    if (info->si_pid == getppid())
        post_termination_signal(signal_number);
}

static void handle_stop_signal(int signal_number) {
    for (int stop = STOP_BY_SIGUSR1; stop <= STOP_BY_SIGPIPE; stop++)
        if (STOP_REASONS[stop].signal == signal_number)
            signal_stop_reason = stop;
    if (signal_number == SIGTERM || signal_number == SIGINT || signal_number == SIGHUP)
        post_termination_signal(signal_number);
}

void install_stop_signal_handlers(void) {
    REQUIRE(sem_init(&termination.semaphore, 0, 0) == 0);
    struct sigaction launcher_action = {.sa_sigaction = handle_launcher_signal,
                                        .sa_flags = SA_RESTART | SA_SIGINFO};
    if (getenv("OMPI_COMM_WORLD_SIZE") && sigaction(SIGCONT, &launcher_action, nullptr) != 0)
        raise_runtime_error("cannot catch SIGCONT");
    for (int stop = STOP_BY_SIGUSR1; stop <= STOP_BY_SIGPIPE; stop++) {
        int signal_number = STOP_REASONS[stop].signal;
        struct sigaction action = {.sa_handler = handle_stop_signal, .sa_flags = SA_RESTART},
                         previous_action;
        action.sa_flags |= signal_number == SIGINT ? SA_RESETHAND : 0;
        if (sigaction(signal_number, &action, &previous_action) != 0)
            raise_runtime_error("cannot catch %s", STOP_REASONS[stop].name);
        /* A job under nohup must survive its terminal. */
        if (signal_number == SIGHUP && previous_action.sa_handler == SIG_IGN)
            signal(SIGHUP, SIG_IGN);
    }
    /* A write past `ulimit -f` then fails, and is reported with its path. */
    signal(SIGXFSZ, SIG_IGN);
}

typedef struct {
    const Run *run;
    StopReason stop;
} StopQuery;

static void check_stop_file_and_clock(void *context) {
    StopQuery *query = context;
    const Config *config = query->run->config;
    double minutes = config->run.max_minutes;
    if (has_stop_file(config->run.dir))
        query->stop = STOP_BY_FILE;
    if (query->stop == NO_STOP && minutes > 0 &&
        get_monotonic_seconds() - query->run->start_seconds >= 60 * minutes)
        query->stop = STOP_BY_TIME;
}

bool agree_on_error(Run *run) {
    if (!run->has_failed)
        run->has_failed = world_broadcast_error(run->world, &run->error);
    return run->has_failed;
}

void agree_on_stop(Run *run) {
    StopQuery query = {run, (StopReason)signal_stop_reason};
    if (run->world->rank == 0)
        error_try(&run->error, check_stop_file_and_clock, &query);
    enum { STOP, HAS_ERROR, IS_TIMER_DUE, FLAG_COUNT };
    double flags[FLAG_COUNT] = {[STOP] = query.stop,
                                [HAS_ERROR] = run->error.status != 0,
                                [IS_TIMER_DUE] = has_save_timer_expired(run)};
    world_max(run->world, flags, FLAG_COUNT);
    if (!run_is_done(run))
        run->stop = (StopReason)flags[STOP];
    run->is_save_timer_due = flags[IS_TIMER_DUE] > 0;
    if (flags[HAS_ERROR] > 0)
        agree_on_error(run);
}

const char *get_stop_reason_name(StopReason stop) { return STOP_REASONS[stop].name; }
