/* A checkpoint's HDF5 file, with status checks for calls on it. A write failure raises a runtime
 * error. A read failure raises an input error, since the user must choose another checkpoint. */
#pragma once

#include "checkpoints/integrity_header.h"

#include <hdf5.h>

typedef struct {
    hid_t id;
    hid_t link_access; /* access properties under which no link to another file is followed */
    char *path;        /* null when closed */
    bool is_writing;
    OutputFile image; /* while writing: the file in memory that HDF5 writes to */
    ReadError error;  /* set if `id` is negative */
} Hdf5File;

/* A rectangular region of a matrix. For a vector, `cols` is {0, 1}. */
typedef struct {
    Range rows, cols;
} TensorRegion;

/* Reserves an integrity header for `skipped_count` ranges. The file stays in memory until
 * hdf5_file_finish: HDF5 does not recover from a failed write, so it never writes to disk. */
Hdf5File hdf5_file_create(const char *directory, const char *name, int64_t skipped_count);

/* Closes the HDF5 file and writes it to disk. The caller then writes the integrity header and
 * closes the result. */
OutputFile hdf5_file_finish(Hdf5File *file);

/* The same, for a file with allocated datasets whose `holes` the caller writes. */
OutputFile hdf5_file_finish_with_holes(Hdf5File *file, const Range *holes, int64_t hole_count);

/* Open a file for reading, after verifying its integrity header unless `is_header_checked`. The
 * second returns a negative `id` on failure; close the result in either case. */
Hdf5File hdf5_file_open(const char *directory, const char *name, bool is_header_checked);
Hdf5File hdf5_file_try_open(const char *directory, const char *name, bool is_header_checked);
void hdf5_file_close(Hdf5File *file);

int64_t hdf5_file_get_bytes(const Hdf5File *file);
int hdf5_file_get_descriptor(const Hdf5File *file);

/* Returns `result`, from an HDF5 call on `file`. Raises an error if it is negative. */
int64_t check_hdf5_status(const Hdf5File *file, int64_t result);

/* Returns the cause of the last failed HDF5 call. */
ReadError get_hdf5_error(void);

/* Returns "PATH is corrupt (CAUSE)", which the caller frees. If `error` is a system error, raises
 * an input error instead. */
char *describe_file_corruption(const Hdf5File *file, ReadError error);

/* Raises that message as an input error. */
[[noreturn]] void reject_corrupt_file(const Hdf5File *file, const char *reason);

/* The dataspace of a vector or a matrix. */
hid_t create_dataspace(const Hdf5File *file, int dimension_count, int64_t rows, int64_t cols);
void select_region(const Hdf5File *file, hid_t space, TensorRegion region);

/* Also creates the intermediate groups of `name`. */
hid_t hdf5_dataset_create(const Hdf5File *file, const char *name, hid_t type, hid_t space,
                          hid_t properties);

/* Returns a negative id if the dataset does not exist. Rejects one that is stored in another file
 * or needs a filter plugin. */
hid_t hdf5_dataset_try_open(const Hdf5File *file, const char *name);

/* Transfer full rows of a dataset with `cols` columns. `type` is the element type in memory. */
void hdf5_dataset_write(const Hdf5File *file, hid_t dataset, hid_t type, Range rows, int64_t cols,
                        const void *source);
void hdf5_dataset_read(const Hdf5File *file, hid_t dataset, hid_t type, Range rows, int64_t cols,
                       void *destination);

/* Scalar attributes of the root group. */
void attribute_write(const Hdf5File *file, const char *name, hid_t type, const void *value);
bool attribute_try_read(const Hdf5File *file, const char *name, hid_t type, void *value);
