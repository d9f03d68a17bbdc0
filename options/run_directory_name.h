/* The value of run.dir: its default, and its {section.key} placeholders. The caller frees each
 * result. */
#pragma once

#include "options/config.h"

/* Returns runs/NAME for the config NAME.yaml in any directory. */
char *make_default_run_directory(const char *path);

/* Returns config->run.dir with each {section.key} replaced by that key's value, and {{ and }} by
 * one brace. `location` prefixes error messages. */
char *expand_run_directory(const Config *config, const char *location);

/* Returns `directory` with its braces doubled: the inverse of expand_run_directory. */
char *escape_run_directory(const char *directory);
