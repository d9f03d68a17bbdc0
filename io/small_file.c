#include "io/small_file.h"

#include "base/heap.h"
#include "base/strings.h"
#include "io/files.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void check_file_size(const char *path, int64_t max_bytes) {
    struct stat status;
    if (stat(path, &status) == 0 && (!S_ISREG(status.st_mode) || status.st_size > max_bytes))
        raise_input_error("%s must be a file of at most %s", path, format_bytes(max_bytes).text);
}

FileBuffer read_small_file(const char *path) {
    check_file_size(path, MAX_SMALL_FILE_BYTES);
    struct stat status;
    if (stat(path, &status) != 0) {
        int saved_errno = errno;
        if (get_path_kind(path, nullptr) != PATH_ABSENT)
            raise_input_error("cannot follow the link %s: %s", path, strerror(saved_errno));
        return (FileBuffer){};
    }
    FileBuffer content = {.data = NEW(char, status.st_size + 1)};
    FILE *file = fopen(path, "re");
    if (file)
        content.bytes = (int64_t)fread(content.data, 1, (size_t)status.st_size, file);
    if (!file || ferror(file) || fclose(file) != 0)
        raise_input_error("cannot read %s: %s", path, strerror(errno));
    return content;
}

void write_small_file(const char *directory, const char *name, FileBuffer content) {
    char *path = format_string("%s/%s", directory, name);
    FILE *file = fopen(path, "wxe");
    if (!file || fwrite(content.data, 1, (size_t)content.bytes, file) != (size_t)content.bytes ||
        fclose(file) != 0)
        raise_runtime_error("cannot write %s: %s", path, strerror(errno));
    sync_path(path);
    free(path);
}

void remove_file(const char *directory, const char *name) {
    char *path = format_string("%s/%s", directory, name);
    if (unlink(path) != 0 && errno != ENOENT)
        raise_runtime_error("cannot delete %s: %s", path, strerror(errno));
    free(path);
}
