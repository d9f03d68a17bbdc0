/* Saves in the middle of a step, when a signal says that the process may soon be killed.
 *
 * Weights and moments change only in the update. So while the main thread runs a forward or
 * backward pass, a monitor thread on each rank can save the last completed step. One mutex guards
 * the state and the saver: the main thread holds it, except between the last two calls below. */
#pragma once

#include "train/run/run.h"

/* Collective. */
void termination_monitor_open(Run *run);
void termination_monitor_close(Run *run);

/* They enclose work that neither updates the state nor uses the saver, the console or run->error.
 * Local, but every rank makes the same sequence of calls. */
void begin_read_only_section(Run *run);
void end_read_only_section(Run *run);
