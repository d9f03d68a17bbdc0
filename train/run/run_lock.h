/* Ensures that one job at a time writes a run directory. The lock is an flock on a file that names
 * its holder, so it is released when the process exits. On a file system without locks, only the
 * name is used: a live holder on this host blocks the new job, and any other holder stops once it
 * sees that its name was replaced. Rank 0 only. */
#pragma once

constexpr int LOCK_HOLDER_BYTES = 128;

/* "HOST PID START\n", where START, the process's start time, detects a reused PID. */
typedef struct {
    char text[LOCK_HOLDER_BYTES];
} LockHolder;

typedef struct {
    const char *run_directory;
    char *path;
    int descriptor;    /* negative until the lock is acquired */
    LockHolder holder; /* as last seen */
} RunLock;

/* Raises an input error if another job holds the lock. Changes no file. Call before reading the
 * directory. */
RunLock run_lock_check(const char *run_directory);

/* Creates the directory and locks it. Raises an input error if any job has acquired the lock since
 * run_lock_check, because what was read from the directory may then be stale. */
void run_lock_acquire(RunLock *lock);

/* Raises a runtime error if another job has replaced this one as the holder. */
void run_lock_confirm(const RunLock *lock);

void run_lock_release(RunLock *lock);
