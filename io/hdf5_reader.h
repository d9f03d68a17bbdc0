/* Reads vectors and attributes from the root group of an untrusted HDF5 file. The library converts
 * from the stored type and byte order. A file that is corrupt, exceeds a limit or references
 * another file raises an input error. Local. */
#pragma once

#include "base/integers.h"

#include <hdf5.h>

typedef struct {
    const char *path;
    hid_t id, transfer;
} Hdf5Reader;

/* `path` must outlive the reader. */
Hdf5Reader hdf5_reader_open(const char *path);
void hdf5_reader_close(const Hdf5Reader *file);

int64_t hdf5_reader_get_bytes(const Hdf5Reader *file);
bool hdf5_reader_has(const Hdf5Reader *file, const char *name);

/* A one-dimensional dataset. `id` is 0 if it does not exist. */
typedef struct {
    hid_t id;
    int64_t count;
} Hdf5Vector;

/* ELEMENTS_NUMERIC accepts integers, floats and enums; h5py stores bool as an enum. */
typedef enum { ELEMENTS_INTEGER, ELEMENTS_NUMERIC } Hdf5ElementClass;

/* Zeroed if the file has no such dataset. */
Hdf5Vector hdf5_vector_open(const Hdf5Reader *file, const char *name,
                            Hdf5ElementClass element_class);
void hdf5_vector_close(const Hdf5Reader *file, Hdf5Vector vector);

/* `type` is the element type of `values`. Returns false if the read fails. */
bool hdf5_vector_read(const Hdf5Reader *file, Hdf5Vector vector, Range range, hid_t type,
                      void *values);

/* Returns an integer from 1 to INT32_MAX, or 0 if the attribute does not exist. */
int64_t hdf5_read_size_attribute(const Hdf5Reader *file, const char *name);

/* Null if there is no such attribute, or it is empty. The caller frees it. */
char *hdf5_read_string_attribute(const Hdf5Reader *file, const char *name);

/* Reads at most `capacity` integers from 0 to INT32_MAX into `values`, and returns their count: 0
 * if there is no such attribute. */
int64_t hdf5_read_ids_attribute(const Hdf5Reader *file, const char *name, int64_t *values,
                                int64_t capacity);

/* As hdf5_try_list (io/hdf5_common.h), but a failure raises an input error. */
char *hdf5_reader_list(const Hdf5Reader *file, const char *group);
