#include "kernels/cuda/sm90/tensor_map.cuh"

namespace {

constexpr int64_t BOX_ROW_BYTES = 128;

/* Looked up at run time: a program that links the driver does not start without one. */
decltype(&cuTensorMapEncodeTiled) load_encoder() {
    constexpr unsigned FIRST_CUDA_VERSION = 12000;
    void *function = nullptr;
    CUDA_CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                                FIRST_CUDA_VERSION, cudaEnableDefault, nullptr));
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

} // namespace

CUtensorMap make_tensor_map(Device *device, LayeredMatrix tensor, int box_rows, int box_layers) {
    static const auto encode = load_encoder();
    const Tensor matrix = tensor.matrix;
    const int64_t element_bytes = get_dtype_bytes(matrix.type);
    const cuuint64_t sizes[] = {cuuint64_t(matrix.cols), cuuint64_t(matrix.rows),
                                cuuint64_t(tensor.layer_count)};
    const cuuint64_t strides[] = {cuuint64_t(matrix.stride * element_bytes),
                                  cuuint64_t(tensor.layer_stride * element_bytes)};
    const cuuint32_t box[] = {cuuint32_t(BOX_ROW_BYTES / element_bytes), cuuint32_t(box_rows),
                              cuuint32_t(box_layers)};
    const cuuint32_t element_strides[] = {1, 1, 1};
    CUtensorMap map = {};
    CUresult status =
        !encode ? CUDA_ERROR_NOT_FOUND
                : encode(&map,
                         matrix.type == BF16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                             : CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
                         3, matrix.data, sizes, strides, box, element_strides,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS && get_gpu(device)->timeout_flag)
        get_gpu(device)->tensor_map_status = status;
    else if (status != CUDA_SUCCESS)
        raise_runtime_error("cuTensorMapEncodeTiled returned %d for a (%d, %d) %s tensor", status,
                            cast_to_int(matrix.rows), cast_to_int(matrix.cols),
                            get_dtype_name(matrix.type));
    return map;
}

CUtensorMap make_head_map(Device *device, Tensor heads, int64_t head_dim, int box_rows) {
    int64_t panel_columns = BOX_ROW_BYTES / get_dtype_bytes(heads.type);
    return make_tensor_map(
        device, {slice_columns(heads, 0, panel_columns), heads.cols / panel_columns, panel_columns},
        box_rows, cast_to_int(head_dim / panel_columns));
}
