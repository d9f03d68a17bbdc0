/* cuTensorMapEncodeTiled, and what the emulator keeps in a CUtensorMap's opaque bytes. */
#pragma once

#include "tests/emulator/wait.h"

#include <cuda.h>

namespace emulator {

constexpr int TENSOR_RANK = 3;

/* Dimension 0 is contiguous. */
struct TensorMap {
    uint64_t signature;
    char *data;
    int64_t sizes[TENSOR_RANK], byte_strides[TENSOR_RANK], box_sizes[TENSOR_RANK];
    int64_t swizzle_bytes; /* 16 for none */
    CUtensorMapDataType type;

    uint32_t get_row_bytes() const { return static_cast<uint32_t>(box_sizes[0] * byte_strides[0]); }
    uint32_t get_box_bytes() const {
        return static_cast<uint32_t>(get_row_bytes() * box_sizes[1] * box_sizes[2]);
    }
};

CUresult encode_tensor_map(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *data,
                           const cuuint64_t *sizes, const cuuint64_t *byte_strides,
                           const cuuint32_t *box_sizes, const cuuint32_t *element_strides,
                           CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill);

/* Stops the run unless `map` is a copy of what encode_tensor_map wrote. */
TensorMap decode_tensor_map(const CUtensorMap *map, Origin origin);

} // namespace emulator
