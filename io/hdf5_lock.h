/* A FIFO lock for HDF5 calls. Most HDF5 builds are not thread-safe, and a run reads data on one
 * thread while it saves on another. Each holds the lock briefly. It is process-wide, like the
 * library's state. An error that unwinds to error_try releases it. */
#pragma once

void hdf5_lock(void);
void hdf5_unlock(void);

/* Releases and reacquires the lock, so that a waiting thread runs first. */
void hdf5_yield(void);
