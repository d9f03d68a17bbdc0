/* Expands the configured data paths into a list of files. */
#pragma once

#include "base/string_list.h"

#include <stdint.h>

/* Selects which files of an expansion are excluded. */
typedef enum {
    /* Duplicates of a file under any name, and documentation that a directory or glob matches
     * beside token files. */
    FILTER_DOCUMENTATION,
    /* Also the validation files of `longship prepare`. Naming one directly is an input error. */
    FILTER_VALIDATION_FILES,
    /* The same, but a path that matches only validation files keeps them. */
    FILTER_UNNAMED_VALIDATION_FILES,
    FILTER_NOTHING,
} PathFilter;

/* Each path is a file, a directory or a glob, where ** matches any depth of directories. Paths keep
 * their order, and the files of each are sorted bytewise. Directories and globs skip hidden files,
 * and skip empty files with one warning. A path with no file is an input error that names `key`.
 * Megatron's NAME.idx and NAME.bin, named by either, both or NAME, are listed as NAME.bin. */
StringList expand_paths(const char *key, char *const *paths, int count, PathFilter filter);

bool path_has_suffix(const char *path, const char *suffix);

/* Whether `path` ends in `suffix`, and the path with `sibling_suffix` instead exists. */
bool path_has_sibling(const char *path, const char *suffix, const char *sibling_suffix);
