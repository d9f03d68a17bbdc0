/* Helpers shared by the fuzz targets for data files. */
#pragma once

#include "tests/fuzz/harness.h"

/* Rejects an input with the HDF5 signature, which would fuzz the HDF5 library's parser. */
void reject_hdf5(Input input);

/* Opens the files as one dataset, and reads each pair of each document. */
void read_dataset(char *const *paths, int count);
