/* What the programs for sm_90a's instructions share. */
#pragma once

#include "kernels/cuda/sm90/ptx.cuh"
#include "tests/emulator/faults/faults.cuh"

#include <array>

constexpr int WARPGROUP = 128;
constexpr WaitTimeout TRAP_ON_TIMEOUT = {nullptr, 1000};

/* The arguments of cuTensorMapEncodeTiled, for rank 3. */
struct MapArguments {
    CUtensorMapDataType type;
    void *data;
    std::array<cuuint64_t, 3> sizes;
    std::array<cuuint64_t, 2> byte_strides;
    std::array<cuuint32_t, 3> box_sizes;
    CUtensorMapSwizzle swizzle;
};

inline CUtensorMap encode_map(const MapArguments &arguments) {
    void *function;
    CUDA_CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault));
    CUtensorMap map;
    const cuuint32_t element_strides[] = {1, 1, 1};
    CUresult status = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function)(
        &map, arguments.type, 3, arguments.data, arguments.sizes.data(),
        arguments.byte_strides.data(), arguments.box_sizes.data(), element_strides,
        CU_TENSOR_MAP_INTERLEAVE_NONE, arguments.swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
        raise_runtime_error("cuTensorMapEncodeTiled returned %d", status);
    return map;
}
