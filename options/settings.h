/* The first phase of loading a config: merges files, the files that they extend and overrides into
 * one YAML node for each option, and validates the keys. config.c then parses the values. */
#pragma once

#include "options/options.h"

/* Zero-initialize it. The arrays are indexed like OPTIONS. */
typedef struct {
    NodePool pool;
    const YamlNode *values[MAX_OPTIONS]; /* null: the default */
    const YamlNode *keys[MAX_OPTIONS];   /* the key nodes of the file or override being merged */
    char *unknown_keys;                  /* the error message for its unknown keys, or null */
} Settings;

/* Each overrides the values merged before it. `name` is a path, or a bundled config's name. */
void settings_merge_file(Settings *settings, const char *name);
void settings_merge_text(Settings *settings, const char *text, const char *source);
void settings_merge_override(Settings *settings, const char *override);
