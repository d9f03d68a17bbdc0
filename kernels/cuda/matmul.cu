/* GEMMs, by cuBLASLt. It is column-major, and so sees each of our tensors transposed: it
 * computes c^T = op(b)^T op(a)^T, and its A is the argument b. */
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/vectorized.cuh"

#include <cublasLt.h>

#include <array>
#include <inttypes.h>
#include <map>

#define CUBLAS_CHECK(call) cublas_check(call, #call)

/* All that the choice of an algorithm depends on. */
using MatmulKey = std::array<int64_t, 14>;

struct MatmulPlan {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t a, b, c;
    cublasLtMatmulHeuristicResult_t heuristic;
    bool is_supported;
};

struct MatmulCache {
    cublasLtHandle_t library;
    std::map<MatmulKey, MatmulPlan> plans;
    bool has_warned;
};

namespace {

void cublas_check(cublasStatus_t status, const char *call) {
    if (status != CUBLAS_STATUS_SUCCESS)
        raise_runtime_error("%s failed: %s", call, cublasLtGetStatusString(status));
}

/* In bytes, up to the 256 that cuBLASLt assumes unless it is told otherwise. */
uint32_t get_alignment(Tensor tensor) {
    return 1U << __builtin_ctzll(reinterpret_cast<uintptr_t>(tensor.data) | 256U);
}

MatmulKey make_key(Gemm gemm) {
    Tensor a = gemm.a, b = gemm.b, c = gemm.c;
    return {a.type,           a.rows, a.cols,   a.stride,        get_alignment(a),
            gemm.transpose_a, b.rows, b.cols,   b.stride,        get_alignment(b),
            gemm.transpose_b, c.type, c.stride, get_alignment(c)};
}

void describe_layout(cublasLtMatrixLayout_t layout, Tensor tensor) {
    cudaDataType type = tensor.type == BF16 ? CUDA_R_16BF : CUDA_R_32F;
    CUBLAS_CHECK(cublasLtMatrixLayoutInit(layout, type, tensor.cols, tensor.rows, tensor.stride));
}

void describe_transpose(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t operand,
                        bool transpose) {
    int32_t value = transpose ? CUBLAS_OP_T : CUBLAS_OP_N;
    CUBLAS_CHECK(cublasLtMatmulDescSetAttribute(operation, operand, &value, sizeof value));
}

template <class T>
void set_preference(cublasLtMatmulPreference_t preference,
                    cublasLtMatmulPreferenceAttributes_t attribute, T value) {
    CUBLAS_CHECK(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value));
}

void make_plan(Device *device, MatmulPlan *plan, Gemm gemm) {
    /* Unlike the FAST compute types, this one never rounds fp32 operands to TF32. */
    CUBLAS_CHECK(cublasLtMatmulDescInit(&plan->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    describe_transpose(&plan->operation, CUBLASLT_MATMUL_DESC_TRANSA, gemm.transpose_b);
    describe_transpose(&plan->operation, CUBLASLT_MATMUL_DESC_TRANSB, gemm.transpose_a);
    describe_layout(&plan->a, gemm.a);
    describe_layout(&plan->b, gemm.b);
    describe_layout(&plan->c, gemm.c);

    cublasLtMatmulPreferenceOpaque_t preference;
    CUBLAS_CHECK(cublasLtMatmulPreferenceInit(&preference));
    set_preference<uint64_t>(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                             device->workspace_bytes);
    /* The other split-K schemes round their partial sums to the output's type. */
    set_preference<uint32_t>(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                             CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    set_preference(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, get_alignment(gemm.b));
    set_preference(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, get_alignment(gemm.a));
    set_preference(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, get_alignment(gemm.c));
    set_preference(&preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, get_alignment(gemm.c));

    int algorithm_count = 0;
    cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        get_gpu(device)->matmuls->library, &plan->operation, &plan->b, &plan->a, &plan->c, &plan->c,
        &preference, 1, &plan->heuristic, &algorithm_count);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED)
        return;
    cublas_check(status, "cublasLtMatmulAlgoGetHeuristic");
    plan->is_supported = algorithm_count > 0 && plan->heuristic.state == CUBLAS_STATUS_SUCCESS;
}

/* cuBLASLt does not guarantee an algorithm for every size and alignment. */
template <class T> __global__ void simt_matmul_kernel(Gemm gemm) {
    Tensor a = gemm.a, b = gemm.b, c = gemm.c;
    for_thread_vector<VectorFormat<T, 1>>(
        c.rows, c.cols, [&](auto format, int64_t row, int64_t col) {
            auto accumulator = format.zeros();
            for (int64_t i = 0; i < (gemm.transpose_a ? a.rows : a.cols); i++) {
                auto a_value = gemm.transpose_a ? format.load(a, i, row) : format.load(a, row, i);
                auto b_value = gemm.transpose_b ? format.load(b, col, i) : format.load(b, i, col);
                accumulator = accumulator + a_value * b_value;
            }
            if (gemm.accumulate)
                format.fp32().add_to(c, row, col, accumulator);
            else
                format.store_any(c, row, col, accumulator);
        });
}

void simt_matmul(Device *device, Gemm gemm) {
    MatmulCache *cache = get_gpu(device)->matmuls;
    Tensor c = gemm.c;
    if (!cache->has_warned)
        warn("cuBLASLt has no algorithm for the %s GEMM of %" PRId64 " x %" PRId64
             ", so a much slower kernel takes it; sizes that are multiples of 8 avoid this",
             get_dtype_name(gemm.a.type), c.rows, c.cols);
    cache->has_warned = true;
    auto kernel = gemm.a.type == BF16 ? simt_matmul_kernel<bf16> : simt_matmul_kernel<float>;
    launch_per_vector<VectorFormat<float, 1>>(device, kernel, c.rows, c.cols, gemm);
}

} // namespace

void cuda_gemm(Device *device, Gemm gemm) {
    select_gpu(device);
    MatmulCache *cache = get_gpu(device)->matmuls;
    auto [entry, is_new] = cache->plans.try_emplace(make_key(gemm));
    MatmulPlan *plan = &entry->second;
    if (is_new)
        make_plan(device, plan, gemm);
    if (!plan->is_supported)
        return simt_matmul(device, gemm);

    float alpha = 1, beta = gemm.accumulate ? 1 : 0;
    cublasStatus_t status = cublasLtMatmul(
        cache->library, &plan->operation, &alpha, gemm.b.data, &plan->b, gemm.a.data, &plan->a,
        &beta, gemm.c.data, &plan->c, gemm.c.data, &plan->c, &plan->heuristic.algo,
        device->workspace, device->workspace_bytes, to_cuda_stream(device->compute));
    cublas_check(status, "cublasLtMatmul");
}

MatmulCache *matmul_cache_open() {
    auto *cache = new MatmulCache();
    CUBLAS_CHECK(cublasLtCreate(&cache->library));
    return cache;
}

void matmul_cache_close(MatmulCache *cache) {
    CUBLAS_CHECK(cublasLtDestroy(cache->library));
    delete cache;
}

char *get_matmul_library_version() {
    size_t version = cublasLtGetVersion();
    if (version == 0)
        return duplicate_string("no cuBLASLt");
    return format_string("cuBLASLt %zu.%zu.%zu", version / 10000, version / 100 % 100,
                         version % 100);
}
