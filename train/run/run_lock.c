#include "train/run/run_lock.h"

#include "base/clock.h"
#include "base/strings.h"
#include "io/files.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define LOCK_FILE ".longship.lock"

/* A killed job may hold the lock briefly while it exits. */
constexpr int LOCK_TIMEOUT_SECONDS = 3;

/* Index into the fields of /proc/PID/stat that follow the command name. */
constexpr int START_TIME_FIELD = 19;

/* START is 0 for a process that has ended. */
static LockHolder make_holder(int pid) {
    char host[HOST_NAME_MAX + 1] = "", line[1024] = "", *path = format_string("/proc/%d/stat", pid);
    if (gethostname(host, sizeof host - 1) != 0 || !host[0])
        snprintf(host, sizeof host, "unknown");
    FILE *file = fopen(path, "re");
    const char *field = file && fgets(line, sizeof line, file) ? strrchr(line, ')') : nullptr;
    if (file)
        fclose(file);
    free(path);
    if (field && strncmp(field, ") Z", 3) == 0)
        field = nullptr;
    for (int i = 0; field && i <= START_TIME_FIELD; i++)
        field = strchr(field + 1, ' ');
    LockHolder holder;
    snprintf(holder.text, sizeof holder.text, "%s %d %lld\n", host, pid,
             field ? strtoll(field, nullptr, 10) : 0);
    return holder;
}

static int get_holder_pid(const LockHolder *holder) {
    return (int)strtol(holder->text + strcspn(holder->text, " "), nullptr, 10);
}

static bool is_same_holder(LockHolder a, LockHolder b) { return strcmp(a.text, b.text) == 0; }

static bool is_alive_on_this_host(LockHolder holder) {
    return !strstr(holder.text, " 0\n") &&
           is_same_holder(holder, make_holder(get_holder_pid(&holder)));
}

/* Empty if it cannot be read, as on SMB while another descriptor holds the lock. */
static LockHolder read_holder(int descriptor) {
    LockHolder holder = {};
    return pread(descriptor, holder.text, sizeof holder.text - 1, 0) > 0 ? holder : (LockHolder){};
}

/* Never freed: it is for a message that ends the process. */
static const char *describe_holder(LockHolder holder) {
    int length = 0;
    while (isgraph((unsigned char)holder.text[length]))
        length++;
    return length ? format_string("pid %d on %.*s", get_holder_pid(&holder), length, holder.text)
                  : "unnamed";
}

/* Returns 0, or the errno of a file system without locks. In that case it still waits for a live
 * holder on this host. */
static int wait_for_lock(const RunLock *lock, int descriptor, int operation) {
    for (double start = get_monotonic_seconds();; sleep_seconds(0.02)) {
        int error_number = flock(descriptor, operation | LOCK_NB) == 0 ? 0 : errno;
        if (error_number != EWOULDBLOCK &&
            !(error_number && is_alive_on_this_host(read_holder(descriptor))))
            return error_number;
        if (get_monotonic_seconds() - start > LOCK_TIMEOUT_SECONDS)
            raise_input_error("another job (%s) is using %s: stop it, or choose another run.dir",
                              describe_holder(read_holder(descriptor)), lock->run_directory);
    }
}

/* Negative if the lock file is absent or cannot be opened; run_lock_acquire reports the error. */
static int open_read_only(const RunLock *lock) {
    return open(lock->path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
}

RunLock run_lock_check(const char *run_directory) {
    RunLock lock = {.run_directory = run_directory,
                    .path = format_string("%s/" LOCK_FILE, run_directory),
                    .descriptor = -1};
    int descriptor = open_read_only(&lock);
    if (descriptor >= 0) {
        wait_for_lock(&lock, descriptor, LOCK_SH);
        lock.holder = read_holder(descriptor);
        close(descriptor);
    }
    return lock;
}

void run_lock_acquire(RunLock *lock) {
    bool is_writable =
        try_make_directory(lock->run_directory) && access(lock->run_directory, W_OK) == 0;
    if (is_writable)
        lock->descriptor = open(lock->path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (!is_writable || lock->descriptor < 0)
        raise_input_error("cannot write in run.dir %s: %s", lock->run_directory, strerror(errno));
    int lock_errno = wait_for_lock(lock, lock->descriptor, LOCK_EX);
    LockHolder previous_holder = read_holder(lock->descriptor);
    if (!is_same_holder(previous_holder, lock->holder))
        raise_input_error("another job (%s) used %s while this one started: run the command again",
                          describe_holder(previous_holder), lock->run_directory);
    if (lock_errno)
        warn("cannot lock %s (%s): a second job on another host would not be rejected, and would "
             "replace this one",
             lock->path, strerror(lock_errno));
    lock->holder = make_holder(getpid());
    /* Padded, so that one write replaces a longer name. */
    char padded[LOCK_HOLDER_BYTES] = "";
    size_t bytes = (size_t)snprintf(padded, sizeof padded, "%s", lock->holder.text);
    size_t write_bytes =
        bytes > strlen(previous_holder.text) ? bytes : strlen(previous_holder.text);
    if (pwrite(lock->descriptor, padded, write_bytes, 0) != (ssize_t)write_bytes ||
        ftruncate(lock->descriptor, (off_t)bytes) != 0 ||
        (fsync(lock->descriptor) != 0 && errno != EINVAL))
        raise_runtime_error("cannot write %s: %s", lock->path, strerror(errno));
}

/* Reopens the file, because NFS shows another host's writes only after an open. */
void run_lock_confirm(const RunLock *lock) {
    int descriptor = open_read_only(lock);
    if (descriptor < 0)
        return;
    LockHolder current_holder = read_holder(descriptor);
    close(descriptor);
    if (current_holder.text[0] && !is_same_holder(current_holder, lock->holder))
        raise_runtime_error("another job (%s) has acquired the lock of %s",
                            describe_holder(current_holder), lock->run_directory);
}

void run_lock_release(RunLock *lock) {
    if (lock->descriptor >= 0)
        close(lock->descriptor);
    free(lock->path);
}
