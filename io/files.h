/* Crash-safe changes to files and directories. Incomplete work is stored next to its target, as
 * .NAME.partial or .NAME.deleted. A failure raises a runtime error with the path and errno's
 * description. The caller frees returned paths. */
#pragma once

#include "base/integers.h"
#include "base/string_list.h"

typedef enum { PATH_ABSENT, PATH_FILE, PATH_DIRECTORY, PATH_OTHER } PathKind;

/* Returns the kind of `directory`/`name`, or of `directory` if `name` is null. A symbolic link is
 * PATH_OTHER. */
PathKind get_path_kind(const char *directory, const char *name);

/* Returns the part of `path` after the last slash. */
const char *get_base_name(const char *path);

/* Flushes a file's content, or a directory's entries, to disk. */
void sync_path(const char *path);

/* Renames, then syncs the parent directory of `new_path`. */
void rename_durably(const char *old_path, const char *new_path);

/* Returns the temporary path that is written first and then renamed to `path`. */
char *make_partial_path(const char *path);

void replace_file(const char *path, const char *text);

/* A file that is open for writing. An error that unwinds to error_try closes it. */
typedef struct {
    int descriptor;
    char *path;
    int64_t unsynced_bytes;
    int *cleanup_descriptor; /* the resource that error_add_cleanup holds */
} OutputFile;

/* `path` must exist. */
OutputFile output_file_open(const char *path);

/* Creates a sparse in-memory file, which output_file_write_image later writes to `path`. */
OutputFile output_file_create_image(const char *path);

/* Creates the file of `image` with its length and its bytes, and closes `image`. The bytes in
 * `holes`, which are disjoint and in any order, are left for the caller to write. */
OutputFile output_file_write_image(OutputFile *image, const Range *holes, int64_t hole_count);

void output_file_write(OutputFile *file, const void *data, Range bytes);

/* Syncs and closes `file`. */
void output_file_close(OutputFile *file);

/* Returns the entries except . and .., unsorted. The list is empty if `directory` does not
 * exist. */
StringList list_directory(const char *directory);

/* The total size of the files directly in `directory`. */
int64_t get_directory_bytes(const char *directory);

/* RLIMIT_FSIZE in bytes, or INT64_MAX without a limit. */
int64_t get_file_size_limit(void);

/* Create `directory` and any missing parents. The first returns false and sets errno on failure. */
bool try_make_directory(const char *directory);
void make_directory(const char *directory);

/* Deletes a directory of files, if it exists. It is renamed first, so it is never visible in a
 * partly deleted state. Links are not followed. */
void remove_directory(const char *directory);

/* Deletes the .partial and .deleted entries that a crash left in `directory`, for targets whose
 * names start with `prefix`. */
void remove_partial_entries(const char *directory, const char *prefix);
