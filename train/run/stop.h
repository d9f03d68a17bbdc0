/* Why a job saves and stops early: signals, the STOP file, run.max_minutes, and errors that leave
 * the weights intact. */
#pragma once

struct Run;

/* In ascending priority. A scheduler's signal must not override the STOP file, because
 * scripts/train.sbatch would then restart the run. */
typedef enum {
    NO_STOP,
    STOP_BY_TIME,
    STOP_BY_SIGUSR1,
    STOP_BY_SIGTERM,
    STOP_BY_SIGINT,
    STOP_BY_SIGHUP,
    STOP_BY_SIGPIPE, /* Ctrl-C also ends a `tee` that reads the output */
    STOP_BY_FILE,
} StopReason;

/* Makes those signals request a stop; a second SIGINT terminates the process. Local. */
void install_stop_signal_handlers(void);

/* One rank's request or error becomes every rank's: sets `stop`, `has_failed` and
 * `is_save_timer_due`. Collective. */
void agree_on_stop(struct Run *run);

/* The same for errors alone. Returns `has_failed`. Collective. */
bool agree_on_error(struct Run *run);

/* Blocks until a signal after which the process may soon be killed, or wake_termination_waiter.
 * Returns the latest such signal, or 0. For one thread. */
int wait_for_termination_signal(void);
void wake_termination_waiter(void);

/* The text that follows "stopped by". */
const char *get_stop_reason_name(StopReason stop);
