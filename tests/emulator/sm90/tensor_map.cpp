#include "tests/emulator/sm90/tensor_map.h"

#include "tests/emulator/report.h"
#include "tests/emulator/runtime.h"
#include "tests/emulator/settings.h"

#include <cstring>
#include <type_traits>

namespace emulator {
namespace {

constexpr uint64_t SIGNATURE = 0x746d61;
constexpr uintptr_t MAP_ALIGNMENT = 64;

static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));
static_assert(std::is_same_v<decltype(encode_tensor_map), decltype(cuTensorMapEncodeTiled)>);

/* The documented limits. Strides need not ascend: the driver does not check that. */
const char *find_violation(const TensorMap &map, const cuuint32_t *element_strides) {
    if (reinterpret_cast<uintptr_t>(map.data) % 16)
        return "a tensor map's globalAddress is not a multiple of 16";
    for (int i = 0; i < TENSOR_RANK; i++) {
        if (map.sizes[i] < 1 || map.sizes[i] > int64_t{1} << 32)
            return "a tensor map's globalDim is outside 1 to 2^32";
        if (i > 0 && (map.byte_strides[i] % 16 || map.byte_strides[i] >> 40))
            return "a tensor map's globalStrides are not multiples of 16 below 2^40";
        if (map.box_sizes[i] < 1 || map.box_sizes[i] > 256)
            return "a tensor map's boxDim is outside 1 to 256";
        if (element_strides[i] < 1 || element_strides[i] > 8)
            return "a tensor map's elementStrides are outside 1 to 8";
    }
    if (map.get_row_bytes() % 16)
        return "a tensor map's boxDim[0] is not a multiple of 16 bytes";
    if (map.swizzle_bytes > 16 && map.get_row_bytes() > map.swizzle_bytes)
        return "a tensor map's boxDim[0] exceeds the swizzle's span";
    return nullptr;
}

} // namespace

CUresult encode_tensor_map(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *data,
                           const cuuint64_t *sizes, const cuuint64_t *byte_strides,
                           const cuuint32_t *box_sizes, const cuuint32_t *element_strides,
                           CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    Lock lock = enter_context();
    if (get_settings().gpu_model.major < 9)
        return reject_call(CUDA_ERROR_NOT_SUPPORTED, "a tensor map needs compute capability 9.0");
    if (has_injected_fault(HopperFault::REJECTED_MAP))
        return CUDA_ERROR_INVALID_VALUE;
    if (reinterpret_cast<uintptr_t>(map) % MAP_ALIGNMENT)
        return reject_call(CUDA_ERROR_INVALID_VALUE, "a tensor map is not 64-byte aligned");
    if (rank < 1 || rank > 5 || promotion > CU_TENSOR_MAP_L2_PROMOTION_L2_256B)
        return reject_call(CUDA_ERROR_INVALID_VALUE,
                           "a tensor map's rank or l2Promotion is invalid");
    bool is_fp32 = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
    if (rank != TENSOR_RANK || (!is_fp32 && type != CU_TENSOR_MAP_DATA_TYPE_BFLOAT16) ||
        interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || swizzle > CU_TENSOR_MAP_SWIZZLE_128B ||
        fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
        report_fatal_error(
            "a tensor map of rank %u, type %d, interleave %d, swizzle %d and oobFill %d is not "
            "modelled",
            rank, type, interleave, swizzle, fill);

    TensorMap encoded;
    memset(&encoded, 0, sizeof encoded); /* launches search the padding for host pointers */
    encoded.signature = SIGNATURE;
    encoded.data = static_cast<char *>(data);
    encoded.swizzle_bytes = 16 << swizzle;
    encoded.type = type;
    for (int i = 0; i < TENSOR_RANK; i++) {
        encoded.sizes[i] = static_cast<int64_t>(sizes[i]);
        encoded.byte_strides[i] = i > 0     ? static_cast<int64_t>(byte_strides[i - 1])
                                  : is_fp32 ? 4
                                            : 2;
        encoded.box_sizes[i] = box_sizes[i];
    }
    if (const char *violation = find_violation(encoded, element_strides))
        return reject_call(CUDA_ERROR_INVALID_VALUE, violation);
    if (element_strides[1] != 1 || element_strides[2] != 1 ||
        encoded.get_row_bytes() < encoded.swizzle_bytes)
        report_fatal_error(
            "a tensor map with elementStrides above 1, or with boxDim[0] below the swizzle's "
            "span, is not modelled");
    memset(map, 0, sizeof *map);
    memcpy(map, &encoded, sizeof encoded);
    return CUDA_SUCCESS;
}

TensorMap decode_tensor_map(const CUtensorMap *map, Origin origin) {
    TensorMap decoded;
    memcpy(&decoded, static_cast<const void *>(map), sizeof decoded);
    if (decoded.signature != SIGNATURE || reinterpret_cast<uintptr_t>(map) % MAP_ALIGNMENT)
        report_fatal_error("%s at %s:%d: the tensor map is not encoded, or not 64-byte aligned",
                           origin.instruction, origin.location.file, origin.location.line);
    return decoded;
}

} // namespace emulator
