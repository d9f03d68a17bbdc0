#include "checkpoints/hugging_face/hub.h"

#include "base/integers.h"
#include "base/strings.h"
#include "io/small_file.h"

#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

/* An owner's or a model's name, as an fnmatch pattern. */
#define NAME_PATTERN "[[:alnum:]_]*([[:alnum:]._-])"

static bool has_hub_form(const char *name) {
    /* fnmatch recurses for each character. */
    return strlen(name) <= NAME_MAX &&
           fnmatch(NAME_PATTERN "/" NAME_PATTERN, name, FNM_EXTMATCH) == 0;
}

bool is_hub_name(const char *name) {
    char *owner = format_string("%.*s", (int)strcspn(name, "/"), name);
    bool is_hub = has_hub_form(name) && access(owner, F_OK) != 0;
    free(owner);
    return is_hub;
}

/* Uses the same lookup order as huggingface_hub. */
static char *find_cache_directory(void) {
    static const struct {
        const char *variable, *suffix;
    } locations[] = {{"HF_HUB_CACHE", ""},
                     {"HUGGINGFACE_HUB_CACHE", ""},
                     {"HF_HOME", "/hub"},
                     {"XDG_CACHE_HOME", "/huggingface/hub"},
                     {"HOME", "/.cache/huggingface/hub"}};
    for (int i = 0; i < COUNT_OF(locations); i++) {
        const char *value = getenv(locations[i].variable);
        if (value && *value)
            return format_string("%s%s", value, locations[i].suffix);
    }
    return nullptr;
}

static char *find_main_snapshot(const char *cache, const char *name) {
    int owner_length = (int)strcspn(name, "/");
    char *model =
        format_string("%s/models--%.*s--%s", cache, owner_length, name, name + owner_length + 1);
    char *reference = format_string("%s/refs/main", model), *snapshot = nullptr;
    char *commit = access(reference, R_OK) == 0 ? read_small_file(reference).data : nullptr;
    int digit_count = commit ? (int)strspn(commit, "0123456789abcdef") : 0;
    if (digit_count > 0)
        snapshot = format_string("%s/snapshots/%.*s", model, digit_count, commit);
    free(commit);
    free(reference);
    free(model);
    return snapshot;
}

char *find_hub_model(const char *name) {
    if (access(name, F_OK) == 0)
        return duplicate_string(name);
    char *cache = has_hub_form(name) ? find_cache_directory() : nullptr;
    char *snapshot = cache ? find_main_snapshot(cache, name) : nullptr;
    free(cache);
    if (snapshot && access(snapshot, F_OK) == 0)
        return snapshot;
    free(snapshot);
    return nullptr;
}

/* Whether `path` is under the first `length` characters of `directory` followed by `suffix`. Both
 * paths are absolute and free of links. */
static bool is_inside_directory(const char *path, const char *directory, int length,
                                const char *suffix) {
    char *prefix = format_string("%.*s%s/", length == 1 ? 0 : length, directory, suffix);
    bool is_inside = strncmp(path, prefix, strlen(prefix)) == 0;
    free(prefix);
    return is_inside;
}

/* A snapshot is CACHE/models--OWNER--NAME/snapshots/COMMIT, and its blobs are next to `snapshots`
 * or, shared between models, in CACHE/blobs. */
static bool is_snapshot_blob(const char *path, const char *directory) {
    for (const char *model = directory; (model = strstr(model, "/models--")); model++) {
        const char *end = strchrnul(model + 1, '/');
        if (strncmp(end, "/snapshots/", strlen("/snapshots/")) == 0 &&
            (is_inside_directory(path, directory, (int)(end - directory), "/blobs") ||
             is_inside_directory(path, directory, (int)(model - directory), "/blobs")))
            return true;
    }
    return false;
}

void check_path_inside_model(const char *path, const char *directory) {
    char *target = realpath(path, nullptr), *model_directory = realpath(directory, nullptr);
    if (target && model_directory &&
        !is_inside_directory(target, model_directory, (int)strlen(model_directory), "") &&
        !is_snapshot_blob(target, model_directory))
        raise_input_error(
            "%s is a link to %s, outside the model's directory: copy the file there, or make a "
            "hard link (ln without -s)",
            path, target);
    free(model_directory);
    free(target);
}
