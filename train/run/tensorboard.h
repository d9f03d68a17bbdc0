/* TensorBoard event files in the run directory. They mirror metrics.jsonl: each start of the run
 * creates a new one, with every step so far. Rank 0 only. */
#pragma once

#include <jansson.h>
#include <stdio.h>

typedef struct {
    char *path;
    FILE *file;
} EventFile;

/* Truncates longship's earlier event files, and creates one that supersedes them, even in a running
 * TensorBoard. */
EventFile events_begin(const char *run_directory);

/* Opens longship's newest event file for appending. The result is zeroed if there is none. */
EventFile events_reopen(const char *run_directory);

/* Writes each number in `line`, from metrics.jsonl, as a scalar at the line's `step` and `time`. */
void events_write(EventFile events, json_t *line);

void events_close(EventFile events);
