#include "checkpoints/discovery.h"

#include "base/strings.h"
#include "checkpoints/index.h"
#include "io/files.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define STEP_NAME STEP_PREFIX "%08" PRId64

/* Returns NO_STEP unless `name` matches STEP_NAME exactly. */
static int64_t parse_step_name(const char *name) {
    if (strncmp(name, STEP_PREFIX, strlen(STEP_PREFIX)) != 0)
        return NO_STEP;
    int64_t step = strtoll(name + strlen(STEP_PREFIX), nullptr, 10);
    char expected[32];
    snprintf(expected, sizeof expected, STEP_NAME, step);
    return step >= 0 && strcmp(name, expected) == 0 ? step : NO_STEP;
}

static int compare_steps_descending(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a < b) - (a > b);
}

int64_t *list_saved_steps(const char *directory) {
    char *checkpoints = format_string("%s/" CHECKPOINTS_DIRECTORY, directory);
    StringList names = list_directory(checkpoints);
    int64_t *steps = NEW(int64_t, names.count + 1);
    for (int i = 0; i <= names.count; i++)
        steps[i] = i < names.count ? parse_step_name(names.items[i]) : NO_STEP;
    qsort(steps, (size_t)names.count, sizeof *steps, compare_steps_descending);
    string_list_free(&names);
    free(checkpoints);
    return steps;
}

char *make_checkpoint_path(const char *directory, int64_t step) {
    return format_string("%s/" CHECKPOINTS_DIRECTORY "/" STEP_NAME, directory, step);
}

int64_t find_checkpoint_step_before(const char *directory, int64_t step) {
    int64_t *steps = list_saved_steps(directory), *older = steps;
    while (*older != NO_STEP && *older >= step)
        older++;
    int64_t found_step = *older;
    free(steps);
    return found_step;
}

char *find_newest_checkpoint(const char *directory) {
    int64_t step = find_checkpoint_step_before(directory, INT64_MAX);
    return step == NO_STEP ? nullptr : make_checkpoint_path(directory, step);
}

char *read_run_config(const char *directory) {
    if (get_path_kind(directory, RUN_CONFIG_FILE) != PATH_FILE)
        return nullptr;
    char *path = format_string("%s/" RUN_CONFIG_FILE, directory), *text = nullptr;
    size_t capacity = 0;
    FILE *file = fopen(path, "re");
    bool is_longship = file && getdelim(&text, &capacity, '\0', file) > 0 &&
                       strncmp(text, RUN_CONFIG_MARKER, strlen(RUN_CONFIG_MARKER)) == 0;
    if (!file || ferror(file) || fclose(file) != 0)
        raise_input_error("cannot read %s: %s", path, strerror(errno));
    free(path);
    if (is_longship)
        return text;
    free(text);
    return nullptr;
}

bool has_run_config(const char *directory) {
    char *config = read_run_config(directory);
    bool is_longship = config != nullptr;
    free(config);
    return is_longship;
}

bool has_longship_checkpoint(const char *directory) {
    int64_t *steps = list_saved_steps(directory);
    bool is_longship = false;
    for (const int64_t *step = steps; !is_longship && *step != NO_STEP; step++) {
        char *checkpoint = make_checkpoint_path(directory, *step);
        is_longship = is_longship_index(checkpoint);
        free(checkpoint);
    }
    free(steps);
    return is_longship;
}

/* Returns `path` without the trailing slashes or INDEX_FILE that shell completion appends. */
static char *normalize_checkpoint_path(const char *path) {
    if (strcmp(path, INDEX_FILE) == 0)
        return duplicate_string(".");
    char *directory = duplicate_string(path);
    size_t end = strlen(directory);
    if (strcmp(get_base_name(directory), INDEX_FILE) == 0)
        end -= strlen(INDEX_FILE);
    while (end > 1 && directory[end - 1] == '/')
        end--;
    directory[end] = '\0';
    return directory;
}

static bool is_step_directory(const char *directory) {
    return (parse_step_name(get_base_name(directory)) != NO_STEP &&
            get_path_kind(directory, ".") == PATH_DIRECTORY) ||
           get_path_kind(directory, INDEX_FILE) != PATH_ABSENT ||
           get_path_kind(directory, make_rank_file_name(0).text) != PATH_ABSENT;
}

char *find_run_directory(const char *path) {
    char *directory = normalize_checkpoint_path(path);
    if (has_run_config(directory))
        return directory;
    free(directory);
    return nullptr;
}

char *get_run_directory_of_checkpoint(const char *checkpoint) {
    /* The unresolved path comes first, since checkpoints/ may be a link to another disk. */
    char *paths[] = {duplicate_string(checkpoint), realpath(checkpoint, nullptr)}, *run = nullptr;
    for (int i = 0; i < COUNT_OF(paths); i++) {
        char *parent = dirname(paths[i]);
        if (!run && strcmp(get_base_name(parent), CHECKPOINTS_DIRECTORY) == 0)
            run = duplicate_string(dirname(parent));
        free(paths[i]);
    }
    return run;
}

bool is_checkpoint_path(const char *path) {
    char *directory = normalize_checkpoint_path(path);
    bool is_checkpoint = is_step_directory(directory) || has_run_config(directory) ||
                         has_longship_checkpoint(directory);
    free(directory);
    return is_checkpoint;
}

char *resolve_checkpoint_path(const char *path, bool *is_run) {
    char *directory = normalize_checkpoint_path(path);
    if (access(directory, F_OK) != 0)
        raise_input_error("cannot open the checkpoint %s: %s", path, strerror(errno));
    bool is_run_directory = !is_step_directory(directory);
    if (is_run)
        *is_run = is_run_directory;
    if (!is_run_directory)
        return directory;
    char *newest = find_newest_checkpoint(directory);
    if (!newest && has_run_config(directory))
        raise_input_error("the run in %s has saved no checkpoint", directory);
    if (!newest)
        raise_input_error(
            "%s is not a checkpoint: expected a run directory, or a step directory in "
            "its " CHECKPOINTS_DIRECTORY "/",
            path);
    free(directory);
    return newest;
}
