/* Decompresses h5py's compression="lzf", a filter that the HDF5 library does not include. */
#pragma once

/* The registered filter id, and the index of the parameter that holds the chunk size in bytes. */
constexpr int LZF_FILTER = 32000;
constexpr int LZF_CHUNK_BYTES_PARAMETER = 2;

/* May be called any number of times. */
void register_lzf_filter(void);
