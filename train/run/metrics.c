#include "train/run/metrics.h"

#include "base/heartbeat.h"
#include "base/integers.h"
#include "base/strings.h"
#include "io/files.h"
#include "io/json_build.h"
#include "train/run/tensorboard.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static char *make_metrics_path(const char *run_directory) {
    return format_string("%s/" METRICS_FILE, run_directory);
}

static char *make_pending_path(const char *run_directory) {
    return format_string("%s/.longship.pending", run_directory);
}

static void put_validation(json_t *object, const ValidationResult *validation) {
    json_put(object, "valid_loss", json_make_number(validation->total.all.loss));
    if (validation->named_count == 0)
        return;
    json_t *sets = json_object();
    for (int i = 0; i < validation->named_count; i++)
        json_put(sets, validation->named[i].name, json_make_number(validation->named[i].all.loss));
    json_put(object, "valid_losses", sets);
}

static void put_axes(json_t *object, const Metrics *metrics) {
    json_t *received = json_object(), *waits = json_object();
    for (Axis axis = 0; axis < AXIS_COUNT; axis++) {
        if (metrics->received_bytes[axis])
            json_put(received, get_axis_name(axis), json_integer(metrics->received_bytes[axis]));
        if (metrics->received_bytes[axis] || metrics->wait_seconds[axis] > 0)
            json_put(waits, get_axis_name(axis), json_make_number(metrics->wait_seconds[axis]));
    }
    json_put(waits, "data", json_make_number(metrics->data_wait_seconds));
    json_put(object, "received_bytes", received);
    json_put(object, "wait_seconds", waits);
}

static double get_unix_seconds(void) {
    struct timespec now;
    if (clock_gettime(CLOCK_REALTIME, &now) != 0)
        raise_runtime_error("cannot read the clock: %s", strerror(errno));
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static json_t *make_metrics_object(const Metrics *metrics) {
    json_t *object = json_object();
    json_put(object, "step", json_integer(metrics->step));
    json_put(object, "loss", json_make_number(metrics->loss));
    json_put(object, "grad_norm", json_make_number(metrics->grad_norm));
    json_put(object, "lr", json_make_number(metrics->lr));
    json_put(object, "targets", json_integer(metrics->targets));
    json_put(object, "tokens", json_integer(metrics->tokens));
    json_put(object, "attended_pairs", json_integer(metrics->attended_pairs));
    json_put(object, "seconds", json_make_number(metrics->seconds));
    json_put(object, "tokens_per_second", json_make_number(metrics->tokens_per_second));
    json_put(object, "model_flops", json_make_number(metrics->model_flops));
    json_put(object, "utilisation", json_make_number(metrics->utilisation));
    json_put(object, "peak_bytes", json_integer(metrics->peak_bytes));
    if (metrics->has_context_parallel) {
        json_put(object, "cp_imbalance", json_make_number(metrics->cp_imbalance));
        json_put(object, "cp_traffic", json_make_number(metrics->cp_traffic));
    }
    if (metrics->has_experts) {
        json_put(object, "aux_loss", json_make_number(metrics->aux_loss));
        json_put(object, "expert_imbalance", json_make_number(metrics->expert_imbalance));
    }
    put_axes(object, metrics);
    return object;
}

static int64_t get_line_step(const json_t *line) {
    return json_integer_value(json_object_get(line, "step"));
}

/* Returns null if the line is truncated, or lacks the fields that longship always writes. */
static json_t *read_next_line(FILE *file) {
    char *text = nullptr;
    size_t capacity = 0;
    ssize_t length = getline(&text, &capacity, file);
    json_t *line = nullptr;
    if (length > 0 && text[length - 1] == '\n')
        line = json_loadb(text, (size_t)length, 0, nullptr);
    free(text);
    if (json_object_get(line, "received_bytes") && get_line_step(line) > 0)
        return line;
    json_decref(line);
    return nullptr;
}

static FILE *open_metrics(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    if (!file && errno != ENOENT)
        raise_input_error("cannot open %s: %s", path, strerror(errno));
    return file;
}

/* Returns null if the file is absent or its first line is invalid. Takes ownership of `path`. */
static json_t *read_first_line(char *path) {
    FILE *file = open_metrics(path, "re");
    json_t *line = file ? read_next_line(file) : nullptr;
    if (file && (ferror(file) || fclose(file) != 0))
        raise_input_error("cannot read %s: %s", path, strerror(errno));
    free(path);
    return line;
}

bool is_longship_metrics_file(const char *run_directory) {
    json_t *line = read_first_line(make_metrics_path(run_directory));
    bool is_valid = line != nullptr;
    json_decref(line);
    return is_valid;
}

json_t *metrics_find(const char *run_directory, int64_t step) {
    char *path = make_metrics_path(run_directory);
    FILE *file = fopen(path, "re");
    free(path);
    if (!file)
        return nullptr;
    json_t *line = nullptr;
    while (!line && !feof(file) && !ferror(file)) {
        line = read_next_line(file);
        if (get_line_step(line) != step) {
            json_decref(line);
            line = nullptr;
        }
    }
    (void)fclose(file); /* it was only read */
    return line;
}

/* Writes the lines up to `step` as events, and returns the offset of their end. */
static off_t replay_events(FILE *file, int64_t step, EventFile events) {
    off_t end_offset = 0;
    for (bool is_past_step = false; !is_past_step && !feof(file) && !ferror(file);
         record_heartbeat()) {
        json_t *line = read_next_line(file);
        is_past_step = get_line_step(line) > step;
        if (line && !is_past_step) {
            events_write(events, line);
            end_offset = ftello(file);
        }
        json_decref(line);
    }
    return end_offset;
}

/* Truncates the file after the line of `step`, and rewrites the TensorBoard events. */
static void truncate_and_replay(const char *run_directory, int64_t step) {
    char *path = make_metrics_path(run_directory);
    FILE *file = open_metrics(path, "r+e");
    if (file) {
        EventFile events = events_begin(run_directory);
        off_t kept_bytes = replay_events(file, step, events);
        if (ferror(file) || ftruncate(fileno(file), kept_bytes) != 0 || fclose(file) != 0)
            raise_runtime_error("cannot truncate %s: %s", path, strerror(errno));
        events_close(events);
    }
    free(path);
}

/* Takes ownership of `object`. */
static void append_line(const char *run_directory, json_t *object) {
    json_put(object, "time", json_make_number(get_unix_seconds()));
    char *path = make_metrics_path(run_directory), *line = json_format_line(json_incref(object));
    bool is_first_line = get_path_kind(path, nullptr) == PATH_ABSENT;
    FILE *file = fopen(path, "ae");
    if (!file || fprintf(file, "%s\n", line) < 0 || fclose(file) != 0)
        raise_runtime_error("cannot write %s: %s", path, strerror(errno));

    /* Events that were there before the first line belong to an earlier start. */
    EventFile events = is_first_line ? (EventFile){} : events_reopen(run_directory);
    if (events.file) {
        events_write(events, object);
        events_close(events);
    } else {
        truncate_and_replay(run_directory, get_line_step(object));
    }
    json_decref(object);
    free(line);
    free(path);
}

void metrics_append(const char *run_directory, const Metrics *metrics) {
    append_line(run_directory, make_metrics_object(metrics));
}

void metrics_sync(const char *run_directory) {
    char *path = make_metrics_path(run_directory);
    if (get_path_kind(path, nullptr) != PATH_ABSENT)
        sync_path(path);
    free(path);
}

void metrics_write_pending(const char *run_directory, const Metrics *metrics) {
    char *path = make_pending_path(run_directory),
         *line = json_format_line(make_metrics_object(metrics));
    append_string(&line, "\n");
    replace_file(path, line);
    free(line);
    free(path);
}

bool has_pending_metrics(const char *run_directory, int64_t step) {
    json_t *line = read_first_line(make_pending_path(run_directory));
    bool is_pending = line && get_line_step(line) == step;
    json_decref(line);
    return is_pending;
}

void metrics_drop_pending(const char *run_directory) {
    char *path = make_pending_path(run_directory);
    if (get_path_kind(path, nullptr) != PATH_ABSENT && unlink(path) != 0)
        raise_runtime_error("cannot delete %s: %s", path, strerror(errno));
    free(path);
}

/* The line is on disk in one file or the other at every moment. */
void metrics_append_pending(const char *run_directory, const ValidationResult *validation) {
    json_t *line = read_first_line(make_pending_path(run_directory));
    if (!line)
        raise_runtime_error("%s was deleted or corrupted while it was in use",
                            make_pending_path(run_directory));
    if (validation)
        put_validation(line, validation);
    append_line(run_directory, line);
    metrics_sync(run_directory);
    metrics_drop_pending(run_directory);
}

/* Returns the count of lines past `step`, and writes them to `destination` unless that is null. */
static int64_t select_lines_after(const char *run_directory, int64_t step, FILE *destination) {
    char *paths[] = {make_metrics_path(run_directory), make_pending_path(run_directory)};
    int64_t line_count = 0;
    for (int i = 0; i < COUNT_OF(paths); i++) {
        FILE *file = open_metrics(paths[i], "re");
        for (; file && !feof(file) && !ferror(file); record_heartbeat()) {
            json_t *line = read_next_line(file);
            bool is_later = get_line_step(line) > step;
            if (is_later && destination) {
                SCOPED_BUFFER(text, json_format_line(json_incref(line)));
                fprintf(destination, "%s\n", text);
            }
            line_count += is_later;
            step = max64(step, get_line_step(line)); /* the pending line may be in both files */
            json_decref(line);
        }
        if (file && (ferror(file) || fclose(file) != 0))
            raise_input_error("cannot read %s: %s", paths[i], strerror(errno));
        free(paths[i]);
    }
    return line_count;
}

bool has_metrics_after(const char *run_directory, int64_t step) {
    return select_lines_after(run_directory, step, nullptr) > 0;
}

void copy_metrics_after(const char *run_directory, int64_t step,
                        const char *destination_directory) {
    SCOPED_BUFFER(path, make_metrics_path(destination_directory));
    FILE *destination = fopen(path, "wxe");
    if (destination)
        select_lines_after(run_directory, step, destination);
    if (!destination || ferror(destination) || fclose(destination) != 0)
        raise_runtime_error("cannot write %s: %s", path, strerror(errno));
    sync_path(path);
    sync_path(destination_directory);
    truncate_and_replay(destination_directory, INT64_MAX);
}

/* A kill may have left the line of `step` in both files. */
void metrics_resume(const char *run_directory, int64_t step) {
    bool is_pending = has_pending_metrics(run_directory, step);
    if (!is_pending)
        metrics_drop_pending(run_directory);
    truncate_and_replay(run_directory, is_pending ? step - 1 : step);
}
