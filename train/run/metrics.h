/* Writes metrics.jsonl, with one object per step, and mirrors it to TensorBoard. Local; rank 0
 * only. */
#pragma once

#include "inference/validation.h"
#include "parallel/comm/mesh.h"

#include <jansson.h>
#include <stdint.h>

#define METRICS_FILE "metrics.jsonl"

/* An undefined number is NAN here, and null in the file. */
typedef struct {
    int64_t step;
    double loss, grad_norm, lr;
    int64_t targets, tokens, attended_pairs;
    double seconds, tokens_per_second;
    double model_flops; /* of the whole step, over all ranks */
    double utilisation; /* model_flops / (seconds x the peak FLOP/s of all ranks) */
    int64_t peak_bytes;
    bool has_context_parallel;
    double cp_imbalance, cp_traffic;
    bool has_experts;
    double aux_loss, expert_imbalance;
    int64_t received_bytes[AXIS_COUNT]; /* in this step; maximum over ranks; omitted if 0 */
    double wait_seconds[AXIS_COUNT];    /* for transfers; omitted for unused axes */
    double data_wait_seconds;           /* for the step's batches */
} Metrics;

void metrics_append(const char *run_directory, const Metrics *metrics);

/* Stores a step's line on disk, outside metrics.jsonl, while its validation runs. */
void metrics_write_pending(const char *run_directory, const Metrics *metrics);
bool has_pending_metrics(const char *run_directory, int64_t step);

/* Moves the pending line to metrics.jsonl, with `validation` unless that is null. */
void metrics_append_pending(const char *run_directory, const ValidationResult *validation);
void metrics_drop_pending(const char *run_directory);

/* Syncs metrics.jsonl, so that a durable checkpoint always has the lines of its steps. */
void metrics_sync(const char *run_directory);

/* The line of `step`, or null if none can be read. The caller releases it. */
json_t *metrics_find(const char *run_directory, int64_t step);

/* Whether metrics.jsonl starts with a line that longship wrote. */
bool is_longship_metrics_file(const char *run_directory);

/* Whether a line, written or pending, has a step greater than `step`. */
bool has_metrics_after(const char *run_directory, int64_t step);

/* Copies those lines to a new metrics.jsonl in `destination_directory`, with their events. */
void copy_metrics_after(const char *run_directory, int64_t step, const char *destination_directory);

/* Truncates the lines after `step`, and any partial last line. Rewrites the TensorBoard events from
 * the rest. A pending line of `step` itself stays pending. */
void metrics_resume(const char *run_directory, int64_t step);
