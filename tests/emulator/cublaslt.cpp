/* A cuBLASLt mock for fp32 and bf16 GEMMs. The heuristic returns one algorithm, the strictest that
 * the preference allows: it requires the full declared alignment and workspace, and is valid only
 * for the problem that it was chosen for. */
#include "tests/emulator/call_log.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/report.h"
#include "tests/emulator/runtime.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <cublasLt.h>
#include <cuda_bf16.h>
#include <vector>

using namespace emulator;

struct cublasLtContext {};

namespace {

constexpr uint32_t FULL_ALIGNMENT = 256;
constexpr size_t POISONED_WORKSPACE_BYTES = 16 << 10;

enum Operand { A, B, C, D, OPERAND_COUNT };

/* These are stored in the header's opaque structures. */
struct Layout {
    cudaDataType type;
    uint64_t rows, cols;
    int64_t leading_dimension; /* column-major: elements from one column to the next */

    bool operator==(const Layout &) const = default;
    size_t get_element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
    size_t get_bytes() const {
        return ((cols - 1) * leading_dimension + rows) * get_element_bytes();
    }
};

struct Description {
    cublasComputeType_t compute;
    cudaDataType scale;
    int32_t transposed[2];
};

struct Preference {
    uint64_t workspace_bytes = 0;
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
    uint32_t alignment[OPERAND_COUNT] = {FULL_ALIGNMENT, FULL_ALIGNMENT, FULL_ALIGNMENT,
                                         FULL_ALIGNMENT};
};

struct Algorithm {
    Preference preference;
    uint64_t problem;
};

template <class Payload, class Opaque> Payload load_payload(const Opaque *opaque) {
    static_assert(sizeof(Payload) <= sizeof(Opaque));
    Payload payload;
    memcpy(static_cast<void *>(&payload), opaque, sizeof payload);
    return payload;
}

template <class Opaque, class Payload>
cublasStatus_t store_payload(Opaque *opaque, const Payload &payload) {
    memcpy(opaque, &payload, sizeof payload);
    return CUBLAS_STATUS_SUCCESS;
}

template <class Payload, class Opaque, class Field>
cublasStatus_t set_attribute(Opaque *opaque, Payload &payload, Field &field, const void *value,
                             size_t bytes) {
    if (!value || bytes != sizeof field)
        return reject_call(CUBLAS_STATUS_INVALID_VALUE, "an attribute's value has the wrong size");
    memcpy(&field, value, bytes);
    return store_payload(opaque, payload);
}

struct Problem {
    Description description;
    Layout layouts[OPERAND_COUNT];

    Problem(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
            cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d)
        : description(load_payload<Description>(operation)),
          layouts{load_payload<Layout>(a), load_payload<Layout>(b), load_payload<Layout>(c),
                  load_payload<Layout>(d)} {}

    bool is_transposed(int operand) const {
        return operand <= B && description.transposed[operand];
    }
    uint64_t get_row_count(int i) const {
        return is_transposed(i) ? layouts[i].cols : layouts[i].rows;
    }
    uint64_t get_column_count(int i) const {
        return is_transposed(i) ? layouts[i].rows : layouts[i].cols;
    }

    uint64_t compute_fingerprint() const {
        uint64_t hash = 2 * is_transposed(A) + is_transposed(B);
        for (const Layout &layout : layouts)
            for (uint64_t word : {static_cast<uint64_t>(layout.type), layout.rows, layout.cols,
                                  static_cast<uint64_t>(layout.leading_dimension)})
                hash = (hash ^ word) * 0x100000001b3;
        return hash;
    }
};

cublasStatus_t check_problem(const Problem &problem) {
    const auto &[a, b, c, d] = problem.layouts;
    for (const Layout &layout : problem.layouts) {
        if (!layout.rows || !layout.cols ||
            layout.leading_dimension < static_cast<int64_t>(layout.rows))
            return reject_call(CUBLAS_STATUS_INVALID_VALUE,
                               "an empty matrix, or overlapping columns");
        if (layout.leading_dimension > INT32_MAX || layout.cols > INT32_MAX)
            return reject_call(CUBLAS_STATUS_NOT_SUPPORTED, "a matrix dimension exceeds 32 bits");
    }
    if (problem.get_column_count(A) != problem.get_row_count(B) ||
        problem.get_row_count(A) != d.rows || problem.get_column_count(B) != d.cols ||
        c.rows != d.rows || c.cols != d.cols)
        return reject_call(CUBLAS_STATUS_INVALID_VALUE, "the matrices' shapes do not match");
    bool is_supported = a.type == CUDA_R_32F || a.type == CUDA_R_16BF;
    if (!is_supported || b.type != a.type || (c.type != a.type && c.type != CUDA_R_32F) ||
        d.type != c.type || problem.description.compute != CUBLAS_COMPUTE_32F ||
        problem.description.scale != CUDA_R_32F)
        return reject_call(CUBLAS_STATUS_NOT_SUPPORTED, "this combination of types");
    return CUBLAS_STATUS_SUCCESS;
}

bool is_aligned(const void *pointer, uint32_t bytes) {
    return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

cublasStatus_t check_call(const Problem &problem, const Algorithm &algorithm,
                          const void *const (&matrices)[OPERAND_COUNT], const void *workspace,
                          size_t workspace_bytes) {
    if (algorithm.problem != problem.compute_fingerprint())
        return reject_call(CUBLAS_STATUS_NOT_SUPPORTED,
                           "the algorithm was chosen for another problem");
    if (workspace_bytes < algorithm.preference.workspace_bytes ||
        !is_aligned(workspace, FULL_ALIGNMENT))
        return reject_call(CUBLAS_STATUS_INVALID_VALUE, "the workspace is too small or misaligned");
    if (matrices[C] == matrices[D] && problem.layouts[C] != problem.layouts[D])
        return reject_call(CUBLAS_STATUS_INVALID_VALUE, "C is D, with another layout");
    if (workspace_bytes)
        require_device_memory(workspace, workspace_bytes, "cuBLASLt's workspace");
    for (int i = A; i < OPERAND_COUNT; i++) {
        if (!is_aligned(matrices[i], algorithm.preference.alignment[i]))
            return reject_call(CUBLAS_STATUS_NOT_SUPPORTED,
                               "a misaligned operand: the preference declares a larger alignment");
        require_device_memory(matrices[i], problem.layouts[i].get_bytes(), "a cuBLASLt operand");
        if (ranges_overlap(matrices[i], problem.layouts[i].get_bytes(), workspace, workspace_bytes))
            report_fatal_error("a cuBLASLt operand overlaps the workspace");
    }
    return CUBLAS_STATUS_SUCCESS;
}

/* op(matrix), dense and column-major. */
std::vector<float> unpack_matrix(const Problem &problem, int operand, const void *matrix) {
    const Layout &layout = problem.layouts[operand];
    std::vector<float> dense(layout.rows * layout.cols);
    for (uint64_t col = 0; col < layout.cols; col++)
        for (uint64_t row = 0; row < layout.rows; row++) {
            uint64_t index = col * layout.leading_dimension + row;
            dense[problem.is_transposed(operand) ? row * layout.cols + col
                                                 : col * layout.rows + row] =
                layout.type == CUDA_R_32F
                    ? static_cast<const float *>(matrix)[index]
                    : __bfloat162float(static_cast<const __nv_bfloat16 *>(matrix)[index]);
        }
    return dense;
}

/* With a beta of 0, C is not read. */
void compute_gemm(const Problem &problem, float alpha, const void *a_matrix, const void *b_matrix,
                  float beta, const void *c_matrix, void *d_matrix) {
    const Layout &d = problem.layouts[D];
    uint64_t k_count = problem.get_column_count(A);
    std::vector<float> a = unpack_matrix(problem, A, a_matrix),
                       b = unpack_matrix(problem, B, b_matrix);
    std::vector<float> c = beta != 0 ? unpack_matrix(problem, C, c_matrix) : std::vector<float>();
    std::vector<float> accumulators(d.rows);
    for (uint64_t col = 0; col < d.cols; col++) {
        std::fill(accumulators.begin(), accumulators.end(), 0.0F);
        for (uint64_t k = 0; k < k_count; k++) {
            float factor = b[col * k_count + k];
            for (uint64_t row = 0; row < d.rows; row++)
                accumulators[row] += a[k * d.rows + row] * factor;
        }
        for (uint64_t row = 0; row < d.rows; row++) {
            float value =
                alpha * accumulators[row] + (c.empty() ? 0 : beta * c[col * d.rows + row]);
            uint64_t index = col * d.leading_dimension + row;
            if (d.type == CUDA_R_32F)
                static_cast<float *>(d_matrix)[index] = value;
            else
                static_cast<__nv_bfloat16 *>(d_matrix)[index] = __float2bfloat16_rn(value);
        }
    }
}

} // namespace

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char *cublasLtGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_SUCCESS         ? "success"
           : status == CUBLAS_STATUS_NOT_SUPPORTED ? "the requested functionality is not supported"
                                                   : "an unsupported value or parameter was passed";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
    Lock lock = enter_context();
    *handle = new cublasLtContext;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    Lock lock = enter_context();
    synchronize_all_streams(lock);
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t,
                                                 cudaDataType type, uint64_t rows, uint64_t cols,
                                                 int64_t leading_dimension) {
    return store_payload(layout, Layout{type, rows, cols, leading_dimension});
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t operation, size_t,
                                               cublasComputeType_t compute, cudaDataType_t scale) {
    return store_payload(operation, Description{compute, scale, {CUBLAS_OP_N, CUBLAS_OP_N}});
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void *value, size_t bytes) {
    if (attribute != CUBLASLT_MATMUL_DESC_TRANSA && attribute != CUBLASLT_MATMUL_DESC_TRANSB)
        report_fatal_error("matmul attribute %d is not modelled", attribute);
    auto description = load_payload<Description>(operation);
    int32_t &transposed = description.transposed[attribute == CUBLASLT_MATMUL_DESC_TRANSA ? A : B];
    return set_attribute(operation, description, transposed, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference,
                                                     size_t) {
    return store_payload(preference, Preference{});
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void *value, size_t bytes) {
    auto limits = load_payload<Preference>(preference);
    int operand = attribute - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES;
    if (operand >= A && operand <= D)
        return set_attribute(preference, limits, limits.alignment[operand], value, bytes);
    if (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)
        return set_attribute(preference, limits, limits.workspace_bytes, value, bytes);
    if (attribute == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
        return set_attribute(preference, limits, limits.reductions, value, bytes);
    report_fatal_error("preference attribute %d is not modelled", attribute);
}

cublasStatus_t
cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                               cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                               cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                               cublasLtMatmulPreference_t preference, int requested_count,
                               cublasLtMatmulHeuristicResult_t results[], int *returned_count) {
    Lock lock = enter_context();
    if (!handle || requested_count <= 0)
        return reject_call(CUBLAS_STATUS_INVALID_VALUE,
                           "a null handle, or requestedAlgoCount below 1");
    *returned_count = 0;
    Problem problem(operation, a, b, c, d);
    if (cublasStatus_t status = check_problem(problem))
        return status;
    Algorithm algorithm = {load_payload<Preference>(preference), problem.compute_fingerprint()};
    for (int i = A; i < OPERAND_COUNT; i++) {
        uint32_t alignment = algorithm.preference.alignment[i];
        if (!std::has_single_bit(alignment) || alignment < problem.layouts[i].get_element_bytes())
            return reject_call(CUBLAS_STATUS_NOT_SUPPORTED, "no algorithm supports this alignment");
    }
    results[0] = {};
    results[0].workspaceSize = algorithm.preference.workspace_bytes;
    *returned_count = 1;
    return store_payload(&results[0].algo, algorithm);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void *alpha, const void *a, cublasLtMatrixLayout_t a_layout,
                              const void *b, cublasLtMatrixLayout_t b_layout, const void *beta,
                              const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *chosen,
                              void *workspace, size_t workspace_bytes, cudaStream_t stream) {
    Lock lock = enter_context();
    if (!handle)
        return reject_call(CUBLAS_STATUS_NOT_INITIALIZED, "no handle");
    Problem problem(operation, a_layout, b_layout, c_layout, d_layout);
    if (cublasStatus_t status = check_problem(problem))
        return status;
    /* Without an algorithm, the library searches with the default preference. */
    auto algorithm =
        chosen ? load_payload<Algorithm>(chosen) : Algorithm{{}, problem.compute_fingerprint()};
    if (auto status = check_call(problem, algorithm, {a, b, c, d}, workspace, workspace_bytes))
        return status;
    enqueue(stream, [=, scale = *static_cast<const float *>(alpha),
                     beta_value = *static_cast<const float *>(beta)] {
        if (workspace_bytes)
            memset(workspace, POISON, std::min(workspace_bytes, POISONED_WORKSPACE_BYTES));
        log_call("launch", "cublasLtMatmul");
        compute_gemm(problem, scale, a, b, beta_value, c, d);
        return true;
    });
    return CUBLAS_STATUS_SUCCESS;
}
