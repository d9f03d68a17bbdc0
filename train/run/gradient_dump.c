#include "train/run/gradient_dump.h"

#include "base/strings.h"

#include <string.h>

static char *make_gradients_path(const Config *config) {
    return format_string("%s/gradients", config->run.dir);
}

void check_gradient_dump(const Run *run) {
    if (!run->config->run.dump_gradients || run->world->rank != 0)
        return;
    SCOPED_BUFFER(directory, make_gradients_path(run->config));
    if (!can_replace_gradient_dump(directory))
        raise_input_error(
            "run.dump_gradients would replace %s, which is not as longship wrote it: move it "
            "away",
            directory);
}

typedef struct {
    const Config *config;
    char *directory;
} GradientsDestination;

/* The user may have put files in the default directory since start-up. */
static void choose_gradients_directory(void *context) {
    GradientsDestination *destination = context;
    SCOPED_BUFFER(default_directory, make_gradients_path(destination->config));
    destination->directory = duplicate_string(default_directory);
    for (int suffix = 1; !can_replace_gradient_dump(destination->directory); suffix++) {
        free(destination->directory);
        destination->directory = format_string("%s-%d", default_directory, suffix);
    }
    if (strcmp(destination->directory, default_directory) != 0)
        warn("%s is not as longship wrote it, so the gradients go to %s", default_directory,
             destination->directory);
}

void dump_gradients(Run *run) {
    if (!run->config->run.dump_gradients || !run->has_gradients)
        return;
    error_set_operation("saving gradients");
    GradientsDestination destination = {.config = run->config};
    Error error = {};
    if (run->world->rank == 0)
        error_try(&error, choose_gradients_directory, &destination);
    SCOPED_BUFFER(directory, world_broadcast_string(run->world, destination.directory));
    if (!world_broadcast_error(run->world, &error))
        save_gradient_dump(run->world, run->engine->device, directory,
                           &run->engine->model->weights.table, &error);
    run_keep_error(run, &error);
    run->has_gradients = false;
}
