/* The values of data.train and data.valid: paths, in groups that have a weight or a name. */
#pragma once

#include "options/options.h"

/* Whether `node` is a map of named sets, as in data.valid, and not a `path` and `weight` source. */
bool is_map_of_names(const YamlNode *node);

PathGroups path_groups_read(const Option *option, const YamlNode *node);

/* Returns one line of YAML. The caller frees it. */
char *format_path_groups(PathGroups groups);

void path_groups_free(PathGroups groups);
