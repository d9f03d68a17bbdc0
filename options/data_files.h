/* Locates the installed data files relative to the executable, so an installation is relocatable
 * and a build directory works like one. */
#pragma once

/* Returns the real path of share/longship/`name`, or null if it is absent. The caller frees it. */
char *find_data_file(const char *name);

/* Resolves the config that the user typed as `name`. Returns `path`, or the bundled config `name`
 * if that has no slash or dot and `path` is not a file. If neither exists, raises an input error
 * prefixed by `location`, which may be null. The caller frees the result. */
char *find_config_file(const char *name, const char *path, const char *location);
