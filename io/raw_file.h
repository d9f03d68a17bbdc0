/* A file of bytes and little-endian integers, read at any offset. */
#pragma once

#include "base/integers.h"

typedef struct {
    int descriptor;
    int64_t bytes;
} RawFile;

typedef enum { RAW_U8, RAW_I8, RAW_U16, RAW_I16, RAW_U32, RAW_I32, RAW_I64 } RawType;

/* Raises an input error if `path` cannot be opened. */
RawFile raw_open(const char *path);
void raw_close(RawFile file);

/* Returns false if the read is incomplete. errno is then the system error, or 0 at end of file. */
bool raw_read_bytes(RawFile file, Range bytes, void *destination);

int64_t get_raw_type_bytes(RawType type);

/* Reads `count` integers from the byte `offset`, which need not be aligned. Returns false if the
 * read is incomplete. */
bool raw_read(RawFile file, int64_t offset, RawType type, int64_t count, int64_t *values);
