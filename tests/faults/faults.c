/* A library to preload, which logs a program's file I/O calls and injects errors into them.
 *
 *   FAULT_PATH    only calls on paths that contain this text are watched
 *   FAULT_LOG     a file that receives one line for each call: "write PATH"
 *   FAULT_AT      the watched call, from 1, before which the process is killed
 *   FAULT_ERRNO   instead of the kill, this call and all later ones fail with this errno
 *   FAULT_ONCE    with FAULT_ERRNO, later calls do not fail
 *   FAULT_HOLD    a file: a watched sync blocks while it exists
 *   FAULT_READ    a read of a watched file fails with this errno
 *   FAULT_MEMINFO a file that is read instead of /proc/meminfo
 *   FAULT_FLOCK   flock fails with this errno
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int get_integer_variable(const char *name) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, nullptr, 10) : 0;
}

static void log_call(const char *call, const char *path) {
    const char *name = getenv("FAULT_LOG");
    if (!name)
        return;
    int log = open(name, O_WRONLY | O_CREAT | O_APPEND, 0666);
    if (log < 0 || dprintf(log, "%s %s\n", call, path) < 0 || close(log) != 0)
        abort();
}

static bool is_watched(const char *path) {
    const char *watched = getenv("FAULT_PATH");
    return watched && strstr(path, watched);
}

static bool inject_fault(const char *call, const char *path) {
    static atomic_int call_count;
    if (!is_watched(path))
        return false;
    log_call(call, path);
    const char *hold_path = getenv("FAULT_HOLD");
    while (hold_path && strcmp(call, "sync") == 0 && access(hold_path, F_OK) == 0)
        usleep(10000);
    int call_number = ++call_count, first_fault = get_integer_variable("FAULT_AT");
    if (!first_fault || call_number < first_fault ||
        (call_number > first_fault && get_integer_variable("FAULT_ONCE")))
        return false;
    if (!get_integer_variable("FAULT_ERRNO"))
        raise(SIGKILL);
    errno = get_integer_variable("FAULT_ERRNO");
    return true;
}

typedef struct {
    char text[PATH_MAX];
} Path;

static Path get_descriptor_path(int descriptor) {
    char link[64];
    Path path = {};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path.text, sizeof path.text - 1) > 0 ? path : (Path){};
}

static bool inject_descriptor_fault(const char *call, int descriptor) {
    return inject_fault(call, get_descriptor_path(descriptor).text);
}

ssize_t pread(int descriptor, void *data, size_t bytes, off_t offset) {
    if (!get_integer_variable("FAULT_READ") || !is_watched(get_descriptor_path(descriptor).text))
        return syscall(SYS_pread64, descriptor, data, bytes, offset);
    errno = get_integer_variable("FAULT_READ");
    return -1;
}

/* NFS may report a full disk only here. */
int close(int descriptor) {
    int flags = fcntl(descriptor, F_GETFL);
    bool has_failed = flags >= 0 && (flags & O_ACCMODE) != O_RDONLY &&
                      inject_descriptor_fault("close", descriptor);
    int result = (int)syscall(SYS_close, descriptor);
    return has_failed ? -1 : result;
}

int ftruncate(int descriptor, off_t bytes) {
    return inject_descriptor_fault("resize", descriptor)
               ? -1
               : (int)syscall(SYS_ftruncate, descriptor, bytes);
}

int ftruncate64(int descriptor, off64_t bytes) { return ftruncate(descriptor, bytes); }

ssize_t write(int descriptor, const void *data, size_t bytes) {
    return inject_descriptor_fault("write", descriptor)
               ? -1
               : syscall(SYS_write, descriptor, data, bytes);
}

ssize_t pwrite(int descriptor, const void *data, size_t bytes, off_t offset) {
    return inject_descriptor_fault("write", descriptor)
               ? -1
               : syscall(SYS_pwrite64, descriptor, data, bytes, offset);
}

ssize_t pwrite64(int descriptor, const void *data, size_t bytes, off64_t offset) {
    return pwrite(descriptor, data, bytes, offset);
}

int fsync(int descriptor) {
    return inject_descriptor_fault("sync", descriptor) ? -1 : (int)syscall(SYS_fsync, descriptor);
}

int rename(const char *old_path, const char *new_path) {
    return inject_fault("rename", old_path) ? -1 : renameat(AT_FDCWD, old_path, AT_FDCWD, new_path);
}

int mkdir(const char *path, mode_t mode) {
    return inject_fault("make", path) ? -1 : mkdirat(AT_FDCWD, path, mode);
}

int unlink(const char *path) {
    return inject_fault("delete", path) ? -1 : unlinkat(AT_FDCWD, path, 0);
}

int rmdir(const char *path) {
    return inject_fault("delete", path) ? -1 : unlinkat(AT_FDCWD, path, AT_REMOVEDIR);
}

FILE *fopen(const char *path, const char *mode) {
    FILE *(*real_fopen)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
    const char *replacement =
        strcmp(path, "/proc/meminfo") == 0 ? getenv("FAULT_MEMINFO") : nullptr;
    return real_fopen(replacement ? replacement : path, mode);
}

int flock(int descriptor, int operation) {
    if (!get_integer_variable("FAULT_FLOCK"))
        return (int)syscall(SYS_flock, descriptor, operation);
    errno = get_integer_variable("FAULT_FLOCK");
    return -1;
}
