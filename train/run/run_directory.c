#include "train/run/run_directory.h"

#include "base/heap.h"
#include "base/strings.h"
#include "checkpoints/index.h"
#include "io/files.h"
#include "train/run/metrics.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define STOP_FILE "STOP"

static void reject_foreign_file(const char *run_directory, const char *name,
                                bool is_longship_owned) {
    if (!is_longship_owned && get_path_kind(run_directory, name) != PATH_ABSENT)
        raise_input_error(
            "%s/%s was not written by longship, and this run would change it: move it away, or "
            "choose another run.dir",
            run_directory, name);
}

void check_run_directory(const char *run_directory) {
    struct stat status;
    if (stat(run_directory, &status) == 0 && !S_ISDIR(status.st_mode))
        raise_input_error("run.dir %s is not a directory: choose another", run_directory);
    if (has_stop_file(run_directory))
        raise_input_error("%s/" STOP_FILE " asks this run to stop: remove it to train",
                          run_directory);
    bool is_longship_owned = has_run_config(run_directory);
    reject_foreign_file(run_directory, RUN_CONFIG_FILE, is_longship_owned);
    reject_foreign_file(run_directory, METRICS_FILE,
                        get_path_kind(run_directory, METRICS_FILE) == PATH_FILE &&
                            (is_longship_owned || is_longship_metrics_file(run_directory)));
    reject_foreign_file(run_directory, CHECKPOINTS_DIRECTORY,
                        is_longship_owned || has_longship_checkpoint(run_directory));
}

/* The first unused path of the form run_directory/<stem><number><suffix>, counting from 1. */
static char *find_unused_path(const char *run_directory, const char *stem, const char *suffix) {
    for (int number = 1;; number++) {
        char *path = format_string("%s/%s%d%s", run_directory, stem, number, suffix);
        if (get_path_kind(path, nullptr) == PATH_ABSENT)
            return path;
        free(path);
    }
}

/* Moves the newest first, so that a crash leaves no gap in the run's checkpoints. */
static void quarantine_later_checkpoints(const char *run_directory, int64_t step, bool is_corrupt) {
    int64_t *steps = list_saved_steps(run_directory);
    bool has_metrics = (steps[0] > step || !is_corrupt) && has_metrics_after(run_directory, step);
    if (steps[0] > step || has_metrics) {
        char *quarantine_directory = find_unused_path(
            run_directory,
            is_corrupt ? CHECKPOINTS_DIRECTORY "/damaged-" : CHECKPOINTS_DIRECTORY "/set-aside-",
            "");
        make_directory(quarantine_directory);
        if (has_metrics)
            copy_metrics_after(run_directory, step, quarantine_directory);
        for (const int64_t *later = steps; *later > step; later++) {
            char *old_path = make_checkpoint_path(run_directory, *later);
            char *new_path = format_string("%s/%s", quarantine_directory, get_base_name(old_path));
            rename_durably(old_path, new_path);
            free(old_path);
            free(new_path);
        }
        warn("the %scheckpoints after step %" PRId64
             " are now in %s, with the metrics of those steps",
             is_corrupt ? "corrupt " : "", step, quarantine_directory);
        free(quarantine_directory);
    }
    free(steps);
}

static void rename_old_metrics(const char *run_directory) {
    if (get_path_kind(run_directory, METRICS_FILE) == PATH_ABSENT)
        return;
    char *old_path = format_string("%s/" METRICS_FILE, run_directory);
    char *new_path = find_unused_path(run_directory, "metrics-", ".jsonl");
    rename_durably(old_path, new_path);
    warn("%s has no checkpoint, so the run starts again; its old metrics are now %s", run_directory,
         new_path);
    free(old_path);
    free(new_path);
}

void prepare_run_directory(const char *run_directory, const char *config, int64_t step,
                           StartKind start) {
    char *checkpoints = format_string("%s/" CHECKPOINTS_DIRECTORY, run_directory);
    remove_partial_entries(checkpoints, STEP_PREFIX);
    free(checkpoints);
    if (start == START_NEW) {
        metrics_drop_pending(run_directory);
        rename_old_metrics(run_directory);
    } else {
        quarantine_later_checkpoints(run_directory, step, start == START_RESUMED);
        metrics_resume(run_directory, step);
    }
    char *path = format_string("%s/" RUN_CONFIG_FILE, run_directory),
         *text = format_string(RUN_CONFIG_MARKER "%s", config);
    replace_file(path, text);
    free(text);
    free(path);
}

/* A symbolic link is kept: it refers to a checkpoint that the user has moved elsewhere. */
static void prune_checkpoint(const char *checkpoint) {
    bool keep_forever = false;
    if (get_path_kind(checkpoint, nullptr) != PATH_DIRECTORY)
        return;
    if (!index_try_read_keep_forever(checkpoint, &keep_forever))
        warn("%s is not pruned, because its " INDEX_FILE " cannot be read", checkpoint);
    else if (!keep_forever && !has_only_checkpoint_files(checkpoint))
        warn("%s is not pruned, because it holds files that longship did not write", checkpoint);
    else if (!keep_forever)
        remove_directory(checkpoint);
}

int64_t prune_run_checkpoints(const char *run_directory, PruneOptions pruning) {
    REQUIRE(pruning.keep_count >= 1);
    int64_t *steps = list_saved_steps(run_directory), next_first_step = pruning.first_step;
    int64_t max_next_first_step = INT64_MAX;
    for (int64_t i = 0; steps[i] >= pruning.first_step; i++) {
        bool is_fallback = steps[i] < pruning.keep_one_before &&
                           (i == 0 || steps[i - 1] >= pruning.keep_one_before);
        if (i < pruning.keep_count || is_fallback) {
            max_next_first_step = steps[i];
            continue;
        }
        char *checkpoint = make_checkpoint_path(run_directory, steps[i]);
        prune_checkpoint(checkpoint);
        next_first_step = max64(next_first_step, steps[i] + 1);
        free(checkpoint);
    }
    free(steps);
    return min64(next_first_step, max_next_first_step);
}

static bool is_prunable(const char *run_directory, int64_t step) {
    SCOPED_BUFFER(checkpoint, make_checkpoint_path(run_directory, step));
    bool keep_forever = false;
    return get_path_kind(checkpoint, nullptr) == PATH_DIRECTORY &&
           index_try_read_keep_forever(checkpoint, &keep_forever) && !keep_forever &&
           has_only_checkpoint_files(checkpoint);
}

int64_t evict_checkpoint(const char *run_directory, DiskBudget budget, int64_t keep_one_before) {
    if (count_checkpoints(run_directory, INT64_MAX) < budget.max_checkpoint_count ||
        get_checkpoint_capacity_bytes(run_directory) >= budget.checkpoint_bytes)
        return NO_STEP;
    int64_t fallback_step = find_checkpoint_step_before(run_directory, keep_one_before);
    int64_t *steps = list_saved_steps(run_directory), evicted_step = NO_STEP;
    for (const int64_t *step = steps; *step != NO_STEP; step++)
        if ((evicted_step == NO_STEP || *step != fallback_step) &&
            is_prunable(run_directory, *step))
            evicted_step = *step;
    free(steps);
    if (evicted_step != NO_STEP) {
        SCOPED_BUFFER(checkpoint, make_checkpoint_path(run_directory, evicted_step));
        remove_directory(checkpoint);
    }
    return evicted_step;
}

int64_t count_checkpoints(const char *run_directory, int64_t step) {
    int64_t *steps = list_saved_steps(run_directory), count = 0;
    for (const int64_t *saved = steps; *saved != NO_STEP; saved++)
        count += *saved <= step;
    free(steps);
    return count;
}

int64_t count_prunable_checkpoints(const char *run_directory, int64_t step) {
    int64_t *steps = list_saved_steps(run_directory), count = 0;
    for (const int64_t *saved = steps; *saved != NO_STEP; saved++)
        count += *saved <= step && is_prunable(run_directory, *saved);
    free(steps);
    return count;
}

/* On the file system of `path`, or of its nearest ancestor that exists. */
static int64_t get_free_disk_bytes(const char *path) {
    struct statvfs status;
    if (statvfs(path, &status) == 0) {
        /* The reserved blocks are root's. */
        fsblkcnt_t block_count = geteuid() == 0 ? status.f_bfree : status.f_bavail;
        double bytes = (double)block_count * (double)status.f_frsize;
        return status.f_blocks > 0 && bytes < 0x1p62 ? (int64_t)bytes : INT64_MAX;
    }
    SCOPED_BUFFER(scratch, duplicate_string(path));
    const char *parent = dirname(scratch);
    return strcmp(parent, path) != 0 ? get_free_disk_bytes(parent) : INT64_MAX;
}

int64_t get_checkpoint_capacity_bytes(const char *run_directory) {
    SCOPED_BUFFER(checkpoints, format_string("%s/" CHECKPOINTS_DIRECTORY, run_directory));
    int64_t bytes = get_free_disk_bytes(checkpoints);
    StringList names = list_directory(checkpoints);
    for (int i = 0; bytes < INT64_MAX && i < names.count; i++) {
        SCOPED_BUFFER(path, format_string("%s/%s", checkpoints, names.items[i]));
        if (strncmp(names.items[i], "." STEP_PREFIX, strlen("." STEP_PREFIX)) == 0 &&
            get_path_kind(path, nullptr) == PATH_DIRECTORY)
            bytes += get_directory_bytes(path);
    }
    string_list_free(&names);
    return bytes;
}

bool has_stop_file(const char *run_directory) {
    return get_path_kind(run_directory, STOP_FILE) != PATH_ABSENT;
}

void remove_stop_file(const char *run_directory) {
    char *path = format_string("%s/" STOP_FILE, run_directory);
    if (remove(path) != 0 && errno != ENOENT)
        warn("cannot remove %s: %s", path, strerror(errno));
    free(path);
}
