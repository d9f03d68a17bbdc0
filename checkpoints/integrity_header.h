/* The header of each checkpoint file: its length, and a checksum of all bytes except tensor values.
 * HDF5 can crash or hang on corrupt metadata, so the header is verified before the library opens
 * the file. It is stored in HDF5's user block, which other readers skip. */
#pragma once

#include "io/files.h"

/* The cause of a failed read. A zeroed ReadError means success. */
typedef struct {
    char text[256];
    bool is_system_error; /* an I/O error, which does not imply corruption */
} ReadError;

/* Returns the cause of the preceding raw_read_bytes failure, from errno. */
ReadError make_read_error(void);

/* Returns the size of a user block that can list `skipped_count` ranges. */
int64_t get_integrity_header_bytes(int64_t skipped_count);

/* `file` must be complete. The `skipped` byte ranges have separate checksums; this sorts them. */
void write_integrity_header(OutputFile *file, Range *skipped, int64_t count);

/* A file that starts with the HDF5 signature has no integrity header, and is accepted. */
ReadError check_integrity_header(const char *path);
