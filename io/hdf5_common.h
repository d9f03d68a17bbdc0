/* Error reporting and link checks for every HDF5 file: data files and checkpoints. Local. */
#pragma once

#include <hdf5.h>
#include <stdint.h>

typedef struct {
    const char *description; /* of the innermost error, or null; valid until the next HDF5 call */
    bool has_errno;          /* a system call failed */
    int errno_value;
} Hdf5Error;

/* Stops HDF5 from printing its error stack. Some builds keep this setting for each thread. */
void hdf5_disable_error_printing(void);

/* Returns the cause of the last failed HDF5 call on this thread. */
Hdf5Error hdf5_get_last_error(void);

/* Makes calls with the property list `access` fail at a link to another file. They then set
 * `*has_external_link`, unless that pointer is null. Returns a negative value on failure. */
herr_t hdf5_block_external_links(hid_t access, bool *has_external_link);

/* Returns the size of `file`, or a negative value on failure. */
int64_t hdf5_get_file_bytes(hid_t file);

/* Returns the relative paths of all objects below `group` as consecutive null-terminated strings,
 * followed by an empty string. The list is empty if `group` does not exist. Returns null on
 * failure. The caller frees the result. */
char *hdf5_try_list(hid_t file, const char *group);
