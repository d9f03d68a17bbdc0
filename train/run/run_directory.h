/* The run directory: config.yaml, metrics.jsonl, checkpoints/ and STOP. Files that longship did not
 * write are never deleted or overwritten. All functions are local, and only rank 0 changes
 * files. */
#pragma once

#include "checkpoints/discovery.h"
#include "train/start/initial_state.h"

/* Raises an input error if the directory has a STOP file, or a file that has one of the names above
 * but was not written by longship. */
void check_run_directory(const char *run_directory);

/* Prepares the locked directory for the steps after `step`, and writes config.yaml. START_NEW
 * renames the old metrics. Otherwise later checkpoints are quarantined with their metrics: those
 * skipped by a rewind, or corrupt ones. An ordinary resume drops the metrics of the steps that it
 * repeats. */
void prepare_run_directory(const char *run_directory, const char *config, int64_t step,
                           StartKind start);

typedef struct {
    int64_t first_step;      /* earlier steps are ignored */
    int64_t keep_count;      /* the number of newest checkpoints to keep */
    int64_t keep_one_before; /* also keep the newest checkpoint before this step */
} PruneOptions;

/* Deletes the other checkpoints, except those with keep_forever. One that is unreadable, or
 * contains foreign files, is kept with a warning. Returns the next call's `first_step`, so that no
 * checkpoint is opened or reported twice. */
int64_t prune_run_checkpoints(const char *run_directory, PruneOptions pruning);

/* The disk's capacity at start-up. */
typedef struct {
    int64_t checkpoint_bytes;
    int64_t max_checkpoint_count;
} DiskBudget;

/* If one more checkpoint would exceed both `budget` and the free space, deletes the oldest prunable
 * one, and returns its step; otherwise NO_STEP. The newest from before `keep_one_before` is deleted
 * only if no other can be. The budget keeps other users of the disk from causing a deletion. */
int64_t evict_checkpoint(const char *run_directory, DiskBudget budget, int64_t keep_one_before);

/* The count of checkpoints up to `step`. */
int64_t count_checkpoints(const char *run_directory, int64_t step);

/* The count of checkpoints up to `step` that pruning may delete. */
int64_t count_prunable_checkpoints(const char *run_directory, int64_t step);

/* The bytes that checkpoints may take: those free on their file system, and those of unfinished
 * saves, which prepare_run_directory deletes. INT64_MAX if the file system reports no size. */
int64_t get_checkpoint_capacity_bytes(const char *run_directory);

/* Whether there is a STOP file. Once the stop has been saved, remove_stop_file removes it. */
bool has_stop_file(const char *run_directory);
void remove_stop_file(const char *run_directory);
