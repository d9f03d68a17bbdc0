/* Compares two runs' metrics and one stored directory of each, as tests/comparison.py does, for a
 * machine with no Python. Prints the largest relative error, and exits 1 if it is over the
 * bound. */
#include "base/heap.h"
#include "base/strings.h"
#include "checkpoints/index.h"

#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#define USAGE "compare_runs RUN REFERENCE gradients|checkpoints/STEP BOUND"

typedef struct {
    double error;
    char location[STORED_NAME_BYTES];
} MaxError;

static void update_max_error(MaxError *max_error, double difference, double scale,
                             const char *location) {
    double error = difference == 0 ? 0 : difference / scale;
    if (error <= max_error->error || isnan(max_error->error))
        return;
    max_error->error = error;
    snprintf(max_error->location, sizeof max_error->location, "%s", location);
}

static json_t *read_steps(const char *run) {
    char *path = format_string("%s/metrics.jsonl", run);
    FILE *file = fopen(path, "re");
    if (!file)
        raise_input_error("cannot open %s", path);
    json_t *steps = json_array();
    for (json_t *step; (step = json_loadf(file, JSON_DISABLE_EOF_CHECK, nullptr));)
        REQUIRE(json_array_append_new(steps, step) == 0);
    REQUIRE(fclose(file) == 0);
    free(path);
    return steps;
}

/* 0 for a field that the step does not have, and NaN for a null. */
static double get_metric(const json_t *steps, size_t step, const char *field) {
    const json_t *value = json_object_get(json_array_get(steps, step), field);
    return json_is_null(value) ? NAN : json_number_value(value);
}

static void compare_steps(MaxError *max_error, const char *run, const char *reference) {
    static const char *const fields[] = {"step", "targets", "loss", "grad_norm", "valid_loss"};
    json_t *actual_run = read_steps(run), *expected_run = read_steps(reference);
    if (json_array_size(actual_run) != json_array_size(expected_run) ||
        json_array_size(actual_run) == 0)
        update_max_error(max_error, INFINITY, 1, "the number of steps");
    for (size_t step = 0; step < json_array_size(expected_run); step++)
        for (int i = 0; i < COUNT_OF(fields); i++) {
            double expected = get_metric(expected_run, step, fields[i]);
            update_max_error(max_error, fabs(get_metric(actual_run, step, fields[i]) - expected),
                             expected, fields[i]);
        }
    json_decref(actual_run);
    json_decref(expected_run);
}

static float *read_tensor(const Hdf5File *file, const StoredTensor *tensor) {
    float *values = NEW(float, tensor->rows * tensor->cols);
    hid_t dataset = check_hdf5_status(file, H5Dopen2(file->id, tensor->name, H5P_DEFAULT));
    hdf5_dataset_read(file, dataset, H5T_NATIVE_FLOAT, (Range){0, tensor->rows}, tensor->cols,
                      values);
    check_hdf5_status(file, H5Dclose(dataset));
    return values;
}

typedef struct {
    const char *name;
    double norm, distance;
} TensorError;

static TensorError measure_tensor_error(const CheckpointIndex *actual_run,
                                        const CheckpointIndex *expected_run,
                                        const StoredTensor *tensor) {
    float *actual = read_tensor(&actual_run->file, tensor),
          *expected = read_tensor(&expected_run->file, tensor);
    double norm = 0, distance = 0;
    for (int64_t i = 0; i < tensor->rows * tensor->cols; i++) {
        norm = hypot(norm, expected[i]);
        distance = hypot(distance, (double)actual[i] - expected[i]);
    }
    free(actual);
    free(expected);
    return (TensorError){tensor->name, norm, distance};
}

static int compare_norms(const void *a, const void *b) {
    double left = ((const TensorError *)a)->norm, right = ((const TensorError *)b)->norm;
    return (left > right) - (left < right);
}

/* The error of a near-zero tensor is relative to the median norm of its group. */
static void compare_group(MaxError *max_error, const CheckpointIndex *actual_run,
                          const CheckpointIndex *expected_run, const char *group) {
    TensorError *errors = NEW(TensorError, expected_run->tensor_count);
    size_t count = 0;
    for (int64_t i = 0; i < expected_run->tensor_count; i++)
        if (strncmp(expected_run->tensors[i].name, group, strlen(group)) == 0)
            errors[count++] =
                measure_tensor_error(actual_run, expected_run, &expected_run->tensors[i]);
    qsort(errors, count, sizeof *errors, compare_norms);
    if (count > 0 && errors[count / 2].norm == 0)
        update_max_error(max_error, INFINITY, 1, "a reference that is mostly zeros");
    for (size_t i = 0; i < count; i++)
        update_max_error(max_error, errors[i].distance,
                         fmax(errors[i].norm, 1e-3 * errors[count / 2].norm), errors[i].name);
    free(errors);
}

static CheckpointIndex open_run_index(const char *run, const char *subdirectory) {
    char *directory = format_string("%s/%s", run, subdirectory);
    CheckpointIndex index = index_open(directory);
    free(directory);
    return index;
}

int main(int argument_count, char **arguments) {
    char *end = nullptr;
    double bound = argument_count == 5 ? strtod(arguments[4], &end) : 0;
    if (!end || end == arguments[4] || *end)
        raise_input_error("usage: " USAGE);
    MaxError max_error = {.location = "any tensor"};
    compare_steps(&max_error, arguments[1], arguments[2]);
    CheckpointIndex actual_run = open_run_index(arguments[1], arguments[3]),
                    expected_run = open_run_index(arguments[2], arguments[3]);
    if (actual_run.tensor_count != expected_run.tensor_count || actual_run.tensor_count == 0)
        update_max_error(&max_error, INFINITY, 1, "the number of tensors");
    const char *groups[] = {WEIGHT_GROUP, OPTIMIZER_GROUP "/m", OPTIMIZER_GROUP "/v",
                            GRADIENT_GROUP};
    for (int i = 0; i < COUNT_OF(groups); i++)
        compare_group(&max_error, &actual_run, &expected_run, groups[i]);
    index_close(&actual_run);
    index_close(&expected_run);
    printf("largest error %.2g (bound %g), in %s\n", max_error.error, bound, max_error.location);
    return max_error.error <= bound ? 0 : 1;
}
