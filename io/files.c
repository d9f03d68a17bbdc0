#include "io/files.h"

#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/strings.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define PARTIAL "partial"
#define DELETED "deleted"

/* A sync records no heartbeat, so the watchdog would report a long one as a stall. */
constexpr int MAX_UNSYNCED_BYTES = 1 << 30;

constexpr int COPY_BUFFER_BYTES = 1 << 20;

static void check_system_call(bool is_success, const char *verb, const char *path) {
    if (!is_success)
        raise_runtime_error("cannot %s %s: %s", verb, path, strerror(errno));
}

static PathKind read_path_kind(const char *path) {
    struct stat status;
    if (lstat(path, &status) == 0)
        return S_ISREG(status.st_mode)   ? PATH_FILE
               : S_ISDIR(status.st_mode) ? PATH_DIRECTORY
                                         : PATH_OTHER;
    if (errno != ENOENT && errno != ENOTDIR)
        raise_input_error("cannot stat %s: %s", path, strerror(errno));
    return PATH_ABSENT;
}

PathKind get_path_kind(const char *directory, const char *name) {
    char *path = name ? format_string("%s/%s", directory, name) : duplicate_string(directory);
    PathKind kind = read_path_kind(path);
    free(path);
    return kind;
}

const char *get_base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static char *get_parent_path(const char *path) {
    char *scratch = duplicate_string(path), *parent = duplicate_string(dirname(scratch));
    free(scratch);
    return parent;
}

static char *make_hidden_sibling_path(const char *path, const char *suffix) {
    const char *name = get_base_name(path);
    return format_string("%.*s.%s.%s", (int)(name - path), path, name, suffix);
}

char *make_partial_path(const char *path) { return make_hidden_sibling_path(path, PARTIAL); }

void sync_path(const char *path) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        raise_runtime_error("cannot sync %s: %s", path, strerror(errno));
    /* EINVAL: this file system does not support syncing a directory. */
    int sync_errno = fsync(descriptor) == 0 || errno == EINVAL ? 0 : errno;
    check_system_call(close(descriptor) == 0, "sync", path);
    errno = sync_errno;
    check_system_call(sync_errno == 0, "sync", path);
}

void rename_durably(const char *old_path, const char *new_path) {
    if (rename(old_path, new_path) != 0)
        raise_runtime_error("cannot rename %s to %s: %s", old_path, new_path, strerror(errno));
    SCOPED_BUFFER(parent, get_parent_path(new_path));
    sync_path(parent);
}

/* Deletes a file, a link, or a directory without subdirectories. NFS keeps a file that a reader has
 * open, and thus its directory, so a failure inside a directory is only a warning. */
static void delete_non_recursive(const char *path) {
    PathKind kind = read_path_kind(path);
    if (kind == PATH_DIRECTORY) {
        StringList names = list_directory(path);
        for (int i = 0; i < names.count; i++) {
            char *entry = format_string("%s/%s", path, names.items[i]);
            if (unlink(entry) != 0)
                warn("cannot delete %s: %s", entry, strerror(errno));
            free(entry);
            record_heartbeat();
        }
        string_list_free(&names);
        if (rmdir(path) != 0)
            warn("cannot delete %s: %s", path, strerror(errno));
    } else if (kind != PATH_ABSENT) {
        check_system_call(unlink(path) == 0, "delete", path);
    }
}

static void close_descriptor(void *descriptor) {
    close(*(int *)descriptor);
    free(descriptor);
}

/* `descriptor` is the result of the call that opened `path`. */
static OutputFile make_output(int descriptor, const char *path) {
    check_system_call(descriptor >= 0, "write", path);
    OutputFile file = {.descriptor = descriptor,
                       .path = error_add_cleanup(free, duplicate_string(path)),
                       .cleanup_descriptor = error_add_cleanup(close_descriptor, NEW(int, 1))};
    *file.cleanup_descriptor = descriptor;
    return file;
}

static void release_output(OutputFile *file) {
    error_remove_cleanup(file->cleanup_descriptor);
    free(file->cleanup_descriptor);
    check_system_call(close(file->descriptor) == 0, "write", file->path);
    error_free_scoped_buffer(&file->path);
}

static OutputFile create_output(const char *path) {
    return make_output(open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666), path);
}

void replace_file(const char *path, const char *text) {
    SCOPED_BUFFER(partial, make_partial_path(path));
    delete_non_recursive(partial);
    OutputFile file = create_output(partial);
    output_file_write(&file, text, (Range){0, (int64_t)strlen(text)});
    output_file_close(&file);
    rename_durably(partial, path);
}

OutputFile output_file_open(const char *path) {
    return make_output(open(path, O_RDWR | O_CLOEXEC), path);
}

OutputFile output_file_create_image(const char *path) {
    return make_output(memfd_create("longship", MFD_CLOEXEC), path);
}

static void copy_byte_range(OutputFile *file, const OutputFile *image, Range bytes) {
    SCOPED_BUFFER(buffer, heap_resize(nullptr, min64(bytes.count, COPY_BUFFER_BYTES), 1));
    for (int64_t done_bytes = 0; done_bytes < bytes.count; done_bytes += COPY_BUFFER_BYTES) {
        Range part = {bytes.first + done_bytes, min64(COPY_BUFFER_BYTES, bytes.count - done_bytes)};
        check_system_call(pread(image->descriptor, buffer, (size_t)part.count, part.first) ==
                              part.count,
                          "write", file->path);
        output_file_write(file, buffer, part);
    }
}

OutputFile output_file_write_image(OutputFile *image, const Range *holes, int64_t hole_count) {
    OutputFile file = create_output(image->path);
    int64_t file_bytes = lseek(image->descriptor, 0, SEEK_END), offset = 0;
    check_system_call(file_bytes >= 0 && ftruncate(file.descriptor, file_bytes) == 0, "write",
                      file.path);
    Range *sorted = error_add_cleanup(free, NEW(Range, hole_count + 1));
    for (int64_t i = 0; i <= hole_count; i++)
        sorted[i] = i < hole_count ? holes[i] : (Range){file_bytes, 0};
    qsort(sorted, (size_t)hole_count, sizeof *sorted, compare_range_starts);
    for (int64_t i = 0; i <= hole_count; i++) {
        if (sorted[i].first > offset)
            copy_byte_range(&file, image, (Range){offset, sorted[i].first - offset});
        offset = sorted[i].first + sorted[i].count;
    }
    error_remove_cleanup(sorted);
    free(sorted);
    release_output(image);
    return file;
}

static void sync_output(OutputFile *file) {
    check_system_call(fsync(file->descriptor) == 0 || errno == EINVAL, "sync", file->path);
    file->unsynced_bytes = 0;
    record_heartbeat();
}

void output_file_write(OutputFile *file, const void *data, Range bytes) {
    for (int64_t done_bytes = 0, written_bytes; done_bytes < bytes.count;
         done_bytes += written_bytes) {
        written_bytes = pwrite(file->descriptor, (const char *)data + done_bytes,
                               (size_t)(bytes.count - done_bytes), bytes.first + done_bytes);
        check_system_call(written_bytes > 0, "write", file->path);
    }
    record_heartbeat();
    file->unsynced_bytes += bytes.count;
    if (file->unsynced_bytes >= MAX_UNSYNCED_BYTES)
        sync_output(file);
}

void output_file_close(OutputFile *file) {
    sync_output(file);
    release_output(file);
}

StringList list_directory(const char *directory) {
    StringList names = {};
    DIR *stream = opendir(directory);
    if (!stream && (errno == ENOENT || errno == ENOTDIR))
        return names;
    if (!stream)
        raise_input_error("cannot list %s: %s", directory, strerror(errno));
    for (struct dirent *entry; errno = 0, (entry = readdir(stream));) {
        if (strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0)
            continue;
        string_list_append(&names, entry->d_name);
    }
    check_system_call(errno == 0 && closedir(stream) == 0, "list", directory);
    return names;
}

int64_t get_directory_bytes(const char *directory) {
    StringList names = list_directory(directory);
    int64_t total_bytes = 0;
    for (int i = 0; i < names.count; i++) {
        SCOPED_BUFFER(path, format_string("%s/%s", directory, names.items[i]));
        struct stat status;
        if (lstat(path, &status) == 0 && S_ISREG(status.st_mode))
            total_bytes += min64(status.st_size, status.st_blocks * S_BLKSIZE);
    }
    string_list_free(&names);
    return total_bytes;
}

int64_t get_file_size_limit(void) {
    struct rlimit limit;
    bool has_limit = getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < INT64_MAX;
    return has_limit ? (int64_t)limit.rlim_cur : INT64_MAX;
}

bool try_make_directory(const char *directory) {
    struct stat status;
    if (stat(directory, &status) == 0) {
        errno = ENOTDIR;
        return S_ISDIR(status.st_mode);
    }
    if (errno != ENOENT)
        return false;
    /* EEXIST: another job of a sweep created it first. */
    SCOPED_BUFFER(parent, get_parent_path(directory));
    bool is_created =
        try_make_directory(parent) && (mkdir(directory, 0777) == 0 || errno == EEXIST);
    int saved_errno = errno;
    if (is_created)
        sync_path(parent);
    errno = saved_errno;
    return is_created;
}

void make_directory(const char *directory) {
    check_system_call(try_make_directory(directory), "make", directory);
}

void remove_directory(const char *directory) {
    SCOPED_BUFFER(deleted, make_hidden_sibling_path(directory, DELETED));
    delete_non_recursive(deleted);
    if (read_path_kind(directory) != PATH_ABSENT)
        rename_durably(directory, deleted);
    delete_non_recursive(deleted);
}

void remove_partial_entries(const char *directory, const char *prefix) {
    char *pattern = format_string(".%s*.@(" PARTIAL "|" DELETED ")", prefix);
    StringList names = list_directory(directory);
    for (int i = 0; i < names.count; i++) {
        char *path = format_string("%s/%s", directory, names.items[i]);
        if (fnmatch(pattern, names.items[i], FNM_EXTMATCH) == 0)
            delete_non_recursive(path);
        free(path);
    }
    string_list_free(&names);
    free(pattern);
}
