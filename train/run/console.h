/* A run's console output, and the progress of `eval`. On a terminal the progress line is redrawn;
 * otherwise each update is a new line. Local: only rank 0 prints. */
#pragma once

#include "train/run/metrics.h"
#include "train/start/sources.h"

typedef struct {
    bool is_enabled; /* this is rank 0 */
    bool is_terminal;
    bool is_line_open; /* the progress line has no newline yet */
    double last_print_seconds;
    double seconds_per_step; /* exponential moving average */
} ConsoleLogger;

ConsoleLogger console_open(const World *world);

/* Estimates: a run of train.epochs has no exact length until it ends. */
typedef struct {
    int64_t total_steps;     /* of the run */
    int64_t remaining_steps; /* in this job */
} ProgressEstimate;

/* Prints the progress line. Call on rank 0 only. `validation` may be null. */
void console_print_step(ConsoleLogger *console, const Metrics *metrics,
                        const ValidationResult *validation, ProgressEstimate progress);

/* Replaces console_print_step for a step that an earlier job ran. */
void console_print_validation(int64_t step, const ValidationResult *validation);

/* Ends the progress line, so that something else can be printed. */
void console_end_line(ConsoleLogger *console);

/* Prints one line, with control characters (for example in a path) escaped. */
void console_print_line(ConsoleLogger *console, const char *format, ...) PRINTF_LIKE(2, 3);

/* The progress line of `eval`, on standard error. */
typedef struct {
    int64_t completed_row_count;
    int64_t total_row_count; /* an estimate for a large validation set */
    double start_seconds, last_print_seconds;
} RowCounter;

/* Draws the line, and returns the callbacks that redraw it. Prints only on rank 0, and only if
 * standard error is a terminal. Call before the validation sets are read. */
ValidationCallbacks row_counter_start(RowCounter *counter, const World *world,
                                      const DataSources *sources);

/* Erases the line. */
void row_counter_end(const RowCounter *counter);
