/* run.trace: a timeline of all ranks for a job's first steps, as JSON that Perfetto reads. */
#pragma once

#include "engine/engine.h"

/* Starts zeroed, and owns no memory. */
typedef struct {
    int64_t step_count; /* steps that this job has finished */
    int file_number;    /* from 1; set on rank 0 when the file is first written */
} Trace;

/* Whether the job's next step is to be traced. */
bool trace_includes_step(const Trace *trace, const Config *config);

/* Call after each step, once its spans are read. Writes the file when due, and clears the spans
 * that are no longer needed. A failed write is stored in rank 0's `error`. Collective. */
void trace_end_step(Trace *trace, const Engine *engine, const Config *config, bool is_last,
                    Error *error);
