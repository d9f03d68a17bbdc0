/* Removes from a list of files those that are not data. Local. */
#pragma once

#include "data/paths.h"

/* `files` is the expansion of `path`, and `key` is its config key, for messages. Removes the
 * documentation beside token files, and the validation files of `longship prepare` that `filter`
 * excludes. It is an input error if no file is left. */
void remove_extra_files(StringList *files, const char *key, const char *path, PathFilter filter);

/* Keeps the first of the paths and links that lead to one file. */
void remove_repeated_files(StringList *files);
