#include "data/paths.h"

#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/strings.h"
#include "data/extra_files.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <glob.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>

/* Brace expansion is exponential: each {a,b} doubles the number of patterns. */
constexpr int MAX_ALTERNATIVES = 1 << 16;

/* The directories that enclose the current one in a walk, innermost first. */
typedef struct Ancestor {
    const struct stat *status;
    const struct Ancestor *parent;
} Ancestor;

static bool is_ancestor(const struct stat *directory, const Ancestor *ancestor) {
    for (; ancestor; ancestor = ancestor->parent)
        if (ancestor->status->st_dev == directory->st_dev &&
            ancestor->status->st_ino == directory->st_ino)
            return true;
    return false;
}

static int is_visible(const struct dirent *entry) { return entry->d_name[0] != '.'; }

/* Adds the files at or under `path`. A broken link is added too, so that opening it reports the
 * missing data. */
static void walk_path(StringList *files, const char *path, const Ancestor *parent) {
    record_heartbeat();
    struct stat status;
    if (stat(path, &status) != 0) {
        if (errno != ELOOP)
            string_list_append(files, path);
        return;
    }
    if (S_ISREG(status.st_mode))
        string_list_append(files, path);
    if (!S_ISDIR(status.st_mode) || is_ancestor(&status, parent))
        return;

    struct dirent **entries = nullptr;
    int count = scandir(path, &entries, is_visible, nullptr);
    if (count < 0)
        raise_input_error("cannot list the directory %s: %s", path, strerror(errno));
    const char *separator = path[strlen(path) - 1] == '/' ? "" : "/";
    for (int i = 0; i < count; i++) {
        char *child = format_string("%s%s%s", path, separator, entries[i]->d_name);
        walk_path(files, child, &(Ancestor){&status, parent});
        free(child);
        free(entries[i]);
    }
    free(entries);
}

static bool matches_at_some_depth(const char *pattern, const char *path) {
    while (fnmatch(pattern, path, FNM_PATHNAME | FNM_LEADING_DIR) != 0) {
        path = strchr(path, '/');
        if (!path)
            return false;
        path++;
    }
    return true;
}

/* Adds the files under each match of `root_pattern` whose paths, from some depth below it, match
 * `suffix_pattern`. */
static void walk_matches(StringList *files, const char *root_pattern, const char *suffix_pattern) {
    glob_t matches;
    int status = glob(root_pattern, GLOB_NOSORT | GLOB_BRACE | GLOB_TILDE, nullptr, &matches);
    if (status != 0 && status != GLOB_NOMATCH)
        raise_runtime_error("cannot expand %s", root_pattern);
    for (size_t i = 0; status == 0 && i < matches.gl_pathc; i++) {
        StringList descendants = {};
        walk_path(&descendants, matches.gl_pathv[i], nullptr);
        for (int64_t j = 0; j < descendants.count; j++)
            if (matches_at_some_depth(suffix_pattern,
                                      descendants.items[j] + strlen(matches.gl_pathv[i])))
                string_list_append(files, descendants.items[j]);
        string_list_free(&descendants);
    }
    globfree(&matches);
}

/* Counts the patterns that the braces expand to; an overestimate if they are nested. */
static double count_brace_patterns(const char *pattern) {
    double count = 1, choice_count = 1;
    for (const char *cursor = strchrnul(pattern, '{'); *cursor; cursor++) {
        choice_count += *cursor == ',';
        if (*cursor == '{' || *cursor == '}') {
            count *= choice_count;
            choice_count = 1;
        }
    }
    return count;
}

static void walk_glob(StringList *files, const char *key, const char *pattern) {
    if (count_brace_patterns(pattern) > MAX_ALTERNATIVES)
        raise_input_error(
            "%s: the braces in %.200s expand to more than %d patterns: use * or [0-9]", key,
            pattern, MAX_ALTERNATIVES);
    const char *any_depth = strstr(pattern, "**/");
    if (!any_depth) {
        walk_matches(files, pattern, "*");
        return;
    }
    int length = (int)(any_depth - pattern);
    char *root_pattern = length ? format_string("%.*s", length, pattern) : duplicate_string("./");
    walk_matches(files, root_pattern, any_depth + strlen("**/"));
    free(root_pattern);
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

bool path_has_suffix(const char *path, const char *suffix) {
    size_t length = strlen(path), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(path + length - suffix_length, suffix) == 0;
}

bool path_has_sibling(const char *path, const char *suffix, const char *sibling_suffix) {
    if (!path_has_suffix(path, suffix))
        return false;
    char *sibling =
        format_string("%.*s%s", (int)(strlen(path) - strlen(suffix)), path, sibling_suffix);
    struct stat status;
    bool exists = lstat(sibling, &status) == 0;
    free(sibling);
    return exists;
}

/* An existing path is never treated as a glob. */
static StringList find_files(const char *key, const char *path) {
    StringList files = {};
    struct stat status;
    if (stat(path, &status) != 0) {
        int error_number = errno;
        char *index_path = format_string("%s.idx", path);
        if (path_has_sibling(path, "", ".idx"))
            string_list_append(&files, index_path);
        else if (strpbrk(path, "*?[{~") && strlen(path) < PATH_MAX)
            walk_glob(&files, key, path);
        else
            raise_input_error("%s: cannot open %.1000s: %s%s", key, *path ? path : "\"\"",
                              strerror(error_number),
                              strchr(path, ',') ? " (a list of paths is written [a, b])" : "");
        free(index_path);
    } else if (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode)) {
        walk_path(&files, path, nullptr);
    } else {
        raise_input_error(
            "%s: %s is a pipe or a device, but tokens are read in any order: save it to a file",
            key, path);
    }
    if (files.count == 0)
        raise_input_error("%s: no file matches or is under %s (hidden files are skipped)", key,
                          path);
    qsort(files.items, (size_t)files.count, sizeof(char *), compare_paths);
    return files;
}

/* False for a Megatron .idx or .bin: an empty one must be rejected, not skipped. */
static bool is_empty(const char *path) {
    record_heartbeat();
    struct stat status;
    return stat(path, &status) == 0 && status.st_size == 0 &&
           !path_has_sibling(path, ".bin", ".idx") && !path_has_sibling(path, ".idx", ".bin");
}

/* Replaces each Megatron .idx by its .bin, unless that is listed too. Takes ownership of
 * `files`. */
static StringList join_megatron_files(StringList files) {
    char **sorted = NEW(char *, files.count);
    for (int64_t i = 0; i < files.count; i++)
        sorted[i] = files.items[i];
    qsort((void *)sorted, (size_t)files.count, sizeof(char *), compare_paths);
    StringList joined = {};
    for (int64_t i = 0; i < files.count; i++) {
        char *path = duplicate_string(files.items[i]);
        bool is_index = path_has_sibling(path, ".idx", ".bin");
        if (is_index)
            memcpy(path + strlen(path) - strlen(".idx"), ".bin", sizeof ".bin");
        if (!is_index || !bsearch((void *)&path, (void *)sorted, (size_t)files.count,
                                  sizeof(char *), compare_paths))
            string_list_append(&joined, path);
        free(path);
    }
    free((void *)sorted);
    string_list_free(&files);
    return joined;
}

StringList expand_paths(const char *key, char *const *paths, int count, PathFilter filter) {
    StringList files = {}, empty_files = {};
    for (int i = 0; i < count; i++) {
        StringList matches = find_files(key, paths[i]);
        if (filter != FILTER_NOTHING)
            remove_extra_files(&matches, key, paths[i], filter);
        int64_t initial_count = files.count;
        for (int64_t j = 0; j < matches.count; j++)
            string_list_append(is_empty(matches.items[j]) ? &empty_files : &files,
                               matches.items[j]);
        if (files.count == initial_count && matches.count == 1)
            raise_input_error("%s: %s is empty", key, matches.items[0]);
        if (files.count == initial_count)
            raise_input_error("%s: all %d files of %s are empty", key, matches.count, paths[i]);
        string_list_free(&matches);
    }
    if (empty_files.count == 1)
        warn("%s: skipping %s, which is empty", key, empty_files.items[0]);
    if (empty_files.count > 1)
        warn("%s: skipping %d empty files, such as %s", key, empty_files.count,
             empty_files.items[0]);
    string_list_free(&empty_files);
    files = join_megatron_files(files);
    if (filter != FILTER_NOTHING)
        remove_repeated_files(&files);
    return files;
}
