#include "kernels/cpu/matmul/onednn.h"

#include "base/strings.h"

#include <dnnl.h>
#include <dnnl_debug.h>
#include <omp.h>
#include <string.h>

static void check_status(dnnl_status_t status, const char *call) {
    if (status != dnnl_success)
        raise_runtime_error("oneDNN: %s: %s", call, dnnl_status2str(status));
}
#define CHECK(call) check_status(call, #call)

/* oneDNN uses as many threads as OpenMP allows its caller. Returns the previous limit. */
static int limit_to_one_thread(void) {
    int limit = omp_get_max_threads();
    omp_set_num_threads(1);
    return limit;
}

void onednn_multiply_fp32(Gemm gemm) {
    Tensor a = gemm.a, b = gemm.b, c = gemm.c;
    int limit = limit_to_one_thread();
    CHECK(dnnl_sgemm(gemm.transpose_a ? 'T' : 'N', gemm.transpose_b ? 'T' : 'N', c.rows, c.cols,
                     get_gemm_k(gemm), 1, a.data, max64(a.stride, a.cols), b.data,
                     max64(b.stride, b.cols), gemm.accumulate ? 1 : 0, c.data,
                     max64(c.stride, c.cols)));
    omp_set_num_threads(limit);
}

static dnnl_memory_t create_memory(dnnl_engine_t engine, Tensor tensor, bool transposed) {
    dnnl_dims_t sizes = {}, strides = {};
    sizes[transposed] = tensor.rows;
    sizes[!transposed] = tensor.cols;
    strides[transposed] = tensor.stride;
    strides[!transposed] = 1;
    dnnl_data_type_t type = tensor.type == BF16 ? dnnl_bf16 : dnnl_f32;
    dnnl_memory_desc_t layout;
    dnnl_memory_t memory = nullptr;
#if DNNL_VERSION_MAJOR >= 3
    CHECK(dnnl_memory_desc_create_with_strides(&layout, 2, sizes, type, strides));
    CHECK(dnnl_memory_create(&memory, layout, engine, tensor.data));
    CHECK(dnnl_memory_desc_destroy(layout));
#else
    CHECK(dnnl_memory_desc_init_by_strides(&layout, 2, sizes, type, strides));
    CHECK(dnnl_memory_create(&memory, &layout, engine, tensor.data));
#endif
    return memory;
}

static dnnl_primitive_attr_t create_attributes(bool accumulate) {
    dnnl_primitive_attr_t attributes = nullptr;
    CHECK(dnnl_primitive_attr_create(&attributes));
    if (!accumulate)
        return attributes;
    dnnl_post_ops_t post_ops = nullptr;
    CHECK(dnnl_post_ops_create(&post_ops));
#if DNNL_VERSION_MAJOR >= 3
    CHECK(dnnl_post_ops_append_sum(post_ops, 1, 0, dnnl_data_type_undef));
#else
    CHECK(dnnl_post_ops_append_sum(post_ops, 1));
#endif
    CHECK(dnnl_primitive_attr_set_post_ops(attributes, post_ops));
    CHECK(dnnl_post_ops_destroy(post_ops));
    return attributes;
}

enum { A, B, C, OPERAND_COUNT };

/* Null if oneDNN has no implementation. */
static dnnl_primitive_desc_t create_primitive_descriptor(dnnl_engine_t engine,
                                                         const dnnl_exec_arg_t *operands,
                                                         bool accumulate) {
#if DNNL_VERSION_MAJOR >= 3
    const_dnnl_memory_desc_t layouts[OPERAND_COUNT];
#else
    const dnnl_memory_desc_t *layouts[OPERAND_COUNT];
#endif
    for (int i = 0; i < OPERAND_COUNT; i++)
        CHECK(dnnl_memory_get_memory_desc(operands[i].memory, &layouts[i]));
    dnnl_primitive_attr_t attributes = create_attributes(accumulate);
    dnnl_primitive_desc_t descriptor = nullptr;
#if DNNL_VERSION_MAJOR >= 3
    dnnl_status_t status = dnnl_matmul_primitive_desc_create(
        &descriptor, engine, layouts[A], layouts[B], nullptr, layouts[C], attributes);
#else
    dnnl_matmul_desc_t matmul;
    CHECK(dnnl_matmul_desc_init(&matmul, layouts[A], layouts[B], nullptr, layouts[C]));
    dnnl_status_t status =
        dnnl_primitive_desc_create(&descriptor, &matmul, attributes, engine, nullptr);
#endif
    CHECK(dnnl_primitive_attr_destroy(attributes));
    if (status == dnnl_unimplemented)
        return nullptr;
    check_status(status, "choosing a matmul");
    return descriptor;
}

/* oneDNN's fallback is a reference loop, hundreds of times slower than the others. */
static bool is_optimized(const_dnnl_primitive_desc_t descriptor) {
    const char *name = nullptr;
    CHECK(dnnl_primitive_desc_query(descriptor, dnnl_query_impl_info_str, 0, (void *)&name));
    return strncmp(name, "ref", 3) != 0;
}

/* oneDNN caches the code that it generates, so only a shape's first GEMM pays for it. */
static void execute_primitive(dnnl_engine_t engine, const_dnnl_primitive_desc_t descriptor,
                              const dnnl_exec_arg_t *operands) {
    dnnl_primitive_t primitive = nullptr;
    dnnl_stream_t stream = nullptr;
    CHECK(dnnl_primitive_create(&primitive, descriptor));
    CHECK(dnnl_stream_create(&stream, engine, dnnl_stream_default_flags));
    CHECK(dnnl_primitive_execute(primitive, stream, OPERAND_COUNT, operands));
    CHECK(dnnl_stream_wait(stream));
    CHECK(dnnl_stream_destroy(stream));
    CHECK(dnnl_primitive_destroy(primitive));
}

bool onednn_multiply_bf16(Gemm gemm) {
    /* The strides of a single row or column do not tell oneDNN whether it is transposed. */
    if (gemm.c.rows == 1 || gemm.c.cols == 1 || get_gemm_k(gemm) == 1)
        return false;
    int limit = limit_to_one_thread();
    dnnl_engine_t engine = nullptr;
    CHECK(dnnl_engine_create(&engine, dnnl_cpu, 0));
    dnnl_exec_arg_t operands[OPERAND_COUNT] = {
        [A] = {DNNL_ARG_SRC, create_memory(engine, gemm.a, gemm.transpose_a)},
        [B] = {DNNL_ARG_WEIGHTS, create_memory(engine, gemm.b, gemm.transpose_b)},
        [C] = {DNNL_ARG_DST, create_memory(engine, gemm.c, false)},
    };
    dnnl_primitive_desc_t descriptor =
        create_primitive_descriptor(engine, operands, gemm.accumulate);
    bool is_supported = descriptor && is_optimized(descriptor);
    if (is_supported)
        execute_primitive(engine, descriptor, operands);
    if (descriptor)
        CHECK(dnnl_primitive_desc_destroy(descriptor));
    for (int i = 0; i < OPERAND_COUNT; i++)
        CHECK(dnnl_memory_destroy(operands[i].memory));
    CHECK(dnnl_engine_destroy(engine));
    omp_set_num_threads(limit);
    return is_supported;
}

char *describe_onednn_version(void) {
    const dnnl_version_t *version = dnnl_version();
    return format_string("oneDNN %d.%d.%d", version->major, version->minor, version->patch);
}
