/* Small files in memory, by relative path. Local. */
#pragma once

#include <stdint.h>

constexpr int64_t MAX_SMALL_FILE_BYTES = 256 << 20;

/* `data` is null-terminated, or null for a file that does not exist. */
typedef struct {
    char *data;
    int64_t bytes;
} FileBuffer;

typedef struct {
    char *name;
    FileBuffer content;
} NamedFile;

/* A zeroed set is empty. It never contains an empty file. */
typedef struct {
    NamedFile *items;
    int count;
} FileSet;

/* The content stays owned by `files`. */
FileBuffer file_set_get(const FileSet *files, const char *name);

/* Adds or replaces a file, and takes ownership of `content`. Empty content removes the file. */
void file_set_put(FileSet *files, const char *name, FileBuffer content);

/* Copies the file `name` from `source` to `destination`, or removes it if `source` lacks it. */
void file_set_copy_file(FileSet *destination, const FileSet *source, const char *name);

[[nodiscard]] FileSet file_set_copy(const FileSet *files);
void file_set_free(FileSet *files);

bool is_same_buffer(FileBuffer first, FileBuffer second);
