#include "io/lzf_filter.h"

#include "base/error.h"

#include <hdf5.h>
#include <limits.h>
#include <lzf.h>

/* Filters that ran before this one may have added a header or a checksum to the chunk. */
constexpr int EXTRA_CHUNK_BYTES = 64;

static size_t decompress_chunk(unsigned flags, size_t parameter_count, const unsigned parameters[],
                               size_t size, size_t *buffer_size, void **buffer) {
    if (!(flags & H5Z_FLAG_REVERSE) || parameter_count <= LZF_CHUNK_BYTES_PARAMETER)
        return 0;
    size_t capacity = (size_t)parameters[LZF_CHUNK_BYTES_PARAMETER] + EXTRA_CHUNK_BYTES;
    bool is_in_range = size > 0 && size <= UINT_MAX && capacity <= UINT_MAX;
    void *output = is_in_range ? H5allocate_memory(capacity, true) : nullptr;
    if (!output)
        return 0;
    size_t output_bytes = lzf_decompress(*buffer, (unsigned)size, output, (unsigned)capacity);
    if (H5free_memory(*buffer) < 0)
        raise_runtime_error("HDF5 cannot free a chunk");
    *buffer = output;
    *buffer_size = capacity;
    return output_bytes;
}

void register_lzf_filter(void) {
    static const H5Z_class2_t lzf = {.version = H5Z_CLASS_T_VERS,
                                     .id = LZF_FILTER,
                                     .decoder_present = 1,
                                     .name = "lzf",
                                     .filter = decompress_chunk};
    if (H5Zregister(&lzf) < 0)
        raise_runtime_error("HDF5 cannot register the LZF filter");
}
