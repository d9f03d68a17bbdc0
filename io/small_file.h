/* Reads and writes small files in one call. Local. */
#pragma once

#include "base/file_set.h"

/* Rejects a file of more than `max_bytes`, without reading it. */
void check_file_size(const char *path, int64_t max_bytes);

/* Follows links. The caller frees `data`. */
FileBuffer read_small_file(const char *path);

/* Creates and syncs `directory`/`name`, which must not exist. */
void write_small_file(const char *directory, const char *name, FileBuffer content);

/* Does nothing if there is no such file. */
void remove_file(const char *directory, const char *name);
