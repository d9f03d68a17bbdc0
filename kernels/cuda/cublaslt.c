/* The functions of cuBLASLt that matmul.cu calls, each forwarded to the library, which is loaded at
 * the first call. Loading it takes 150 MB, and a command that uses no GPU should not need it. */
#include "base/error.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <pthread.h>

static void *library;

/* The loader's path comes first, and then the directory where the build found it. */
static void open_library(void) {
    library = dlopen(CUBLASLT_FILE, RTLD_NOW);
    if (!library)
        library = dlopen(CUBLASLT_DIRECTORY "/" CUBLASLT_FILE, RTLD_NOW);
}

static void *get_library(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    REQUIRE(pthread_once(&once, open_library) == 0);
    return library;
}

static void *find_symbol(const char *name) {
    void *function = get_library() ? dlsym(library, name) : nullptr;
    if (!function)
        raise_input_error("a GPU needs cuBLAS, but " CUBLASLT_FILE
                          " %s: add its directory to LD_LIBRARY_PATH, "
                          "or set run.device to cpu",
                          library ? "lacks a function" : "did not load");
    return function;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are lists */
#define FORWARD(Result, name, parameters, arguments)                                               \
    Result name parameters {                                                                       \
        static typeof(name) *_Atomic function;                                                     \
        if (!function)                                                                             \
            function = find_symbol(#name);                                                         \
        return function arguments;                                                                 \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

/* 0 where the library is missing. */
size_t cublasLtGetVersion(void) {
    return get_library() ? ((size_t (*)(void))find_symbol("cublasLtGetVersion"))() : 0;
}

/* clang-format off */
typedef cublasLtMatrixLayout_t Layout;

FORWARD(const char *, cublasLtGetStatusString, (cublasStatus_t status), (status))
FORWARD(cublasStatus_t, cublasLtCreate, (cublasLtHandle_t *handle), (handle))
FORWARD(cublasStatus_t, cublasLtDestroy, (cublasLtHandle_t handle), (handle))
FORWARD(cublasStatus_t, cublasLtMatrixLayoutInit_internal,
        (Layout layout, size_t size, cudaDataType type, uint64_t rows, uint64_t cols, int64_t ld),
        (layout, size, type, rows, cols, ld))
FORWARD(cublasStatus_t, cublasLtMatmulDescInit_internal,
        (cublasLtMatmulDesc_t desc, size_t size, cublasComputeType_t compute, cudaDataType_t scale),
        (desc, size, compute, scale))
FORWARD(cublasStatus_t, cublasLtMatmulDescSetAttribute,
        (cublasLtMatmulDesc_t desc, cublasLtMatmulDescAttributes_t attr, const void *buf,
         size_t size),
        (desc, attr, buf, size))
FORWARD(cublasStatus_t, cublasLtMatmulPreferenceInit_internal,
        (cublasLtMatmulPreference_t pref, size_t size), (pref, size))
FORWARD(cublasStatus_t, cublasLtMatmulPreferenceSetAttribute,
        (cublasLtMatmulPreference_t pref, cublasLtMatmulPreferenceAttributes_t attr,
         const void *buf, size_t size),
        (pref, attr, buf, size))
FORWARD(cublasStatus_t, cublasLtMatmulAlgoGetHeuristic,
        (cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc, Layout Adesc,
         Layout Bdesc, Layout Cdesc, Layout Ddesc, cublasLtMatmulPreference_t preference,
         int requestedAlgoCount, cublasLtMatmulHeuristicResult_t heuristicResultsArray[],
         int *returnAlgoCount),
        (lightHandle, operationDesc, Adesc, Bdesc, Cdesc, Ddesc, preference, requestedAlgoCount,
         heuristicResultsArray, returnAlgoCount))
FORWARD(cublasStatus_t, cublasLtMatmul,
        (cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc, const void *alpha,
         const void *A, Layout Adesc, const void *B, Layout Bdesc, const void *beta, const void *C,
         Layout Cdesc, void *D, Layout Ddesc, const cublasLtMatmulAlgo_t *algo, void *workspace,
         size_t workspaceSizeInBytes, cudaStream_t stream),
        (lightHandle, computeDesc, alpha, A, Adesc, B, Bdesc, beta, C, Cdesc, D, Ddesc, algo,
         workspace, workspaceSizeInBytes, stream))
/* clang-format on */
