#include "kernels/cudnn/graph.h"

#include <string.h>

#define SET(descriptor, name, type, count, values)                                                 \
    descriptor_set(graph->library, descriptor, CUDNN_ATTR_##name, CUDNN_TYPE_##type, count, values)
#define LINK(descriptor, name, other)                                                              \
    descriptor_link(graph->library, descriptor, CUDNN_ATTR_##name, other)
#define CREATE(type) descriptor_create(graph->library, CUDNN_BACKEND_##type##_DESCRIPTOR)

static const cudnnDataType_t ACCUMULATOR_TYPE = CUDNN_DATA_FLOAT;

static void swap_row_and_column(int64_t values[DIMENSION_COUNT]) {
    int64_t row = values[ROW];
    values[ROW] = values[COLUMN];
    values[COLUMN] = row;
}

static GraphTensor create_tensor(Graph *graph, TensorLayout layout, bool is_virtual,
                                 bool by_value) {
    int64_t heads = layout.sizes[HEAD], rows = layout.sizes[ROW], cols = layout.sizes[COLUMN];
    bool is_packed = layout.offsets.descriptor;
    int64_t strides[DIMENSION_COUNT] = {heads * rows * cols, is_packed ? cols : rows * cols,
                                        is_packed ? heads * cols : cols, 1};
    if (layout.transposed) {
        swap_row_and_column(layout.sizes);
        swap_row_and_column(strides);
    }
    int64_t id = ++graph->last_id, alignment = 16;
    GraphTensor value = {.descriptor = CREATE(TENSOR)};
    memcpy(value.sizes, layout.sizes, sizeof value.sizes);
    SET(value.descriptor, TENSOR_DATA_TYPE, DATA_TYPE, 1, &layout.type);
    SET(value.descriptor, TENSOR_DIMENSIONS, INT64, DIMENSION_COUNT, value.sizes);
    SET(value.descriptor, TENSOR_STRIDES, INT64, DIMENSION_COUNT, strides);
    SET(value.descriptor, TENSOR_UNIQUE_ID, INT64, 1, &id);
    SET(value.descriptor, TENSOR_BYTE_ALIGNMENT, INT64, 1, &alignment);
    SET(value.descriptor, TENSOR_IS_VIRTUAL, BOOLEAN, 1, &is_virtual);
    SET(value.descriptor, TENSOR_IS_BY_VALUE, BOOLEAN, 1, &by_value);
    LINK(value.descriptor, TENSOR_RAGGED_OFFSET_DESC, layout.offsets.descriptor);
    descriptor_finalize(graph->library, value.descriptor);
    return value;
}

static GraphTensor create_bound_tensor(Graph *graph, TensorLayout layout, int buffer,
                                       float constant) {
    GraphTensor value = create_tensor(graph, layout, false, buffer == NO_BUFFER);
    REQUIRE(graph->binding_count < MAX_BINDINGS);
    graph->bindings[graph->binding_count++] = (Binding){graph->last_id, buffer, constant};
    return value;
}

GraphTensor graph_add_buffer(Graph *graph, TensorLayout layout, int buffer) {
    return create_bound_tensor(graph, layout, buffer, 0);
}

GraphTensor graph_add_constant(Graph *graph, float constant) {
    TensorLayout scalar = {.type = CUDNN_DATA_FLOAT, .sizes = {1, 1, 1, 1}};
    return create_bound_tensor(graph, scalar, NO_BUFFER, constant);
}

GraphTensor graph_add_parameter(Graph *graph) {
    graph->parameter_index = graph->binding_count;
    return graph_add_constant(graph, 0);
}

void graph_set_parameter(Graph *graph, float value) {
    graph->bindings[graph->parameter_index].constant = value;
}

GraphTensor graph_add_virtual(Graph *graph, TensorLayout layout) {
    return create_tensor(graph, layout, true, false);
}

static void add_operation(Graph *graph, Descriptor operation) {
    REQUIRE(graph->operation_count < MAX_OPERATIONS);
    graph->operations[graph->operation_count++] = descriptor_finalize(graph->library, operation);
}

GraphTensor graph_add_pointwise(Graph *graph, Pointwise operation) {
    bool is_index = operation.mode == CUDNN_POINTWISE_GEN_INDEX;
    if (!operation.y.descriptor) {
        TensorLayout layout = {.type = is_index ? CUDNN_DATA_INT32 : operation.precision};
        memcpy(layout.sizes, operation.x.sizes, sizeof layout.sizes);
        operation.y = graph_add_virtual(graph, layout);
    }
    Descriptor parameters = CREATE(POINTWISE), node = CREATE(OPERATION_POINTWISE);
    SET(parameters, POINTWISE_MODE, POINTWISE_MODE, 1, &operation.mode);
    SET(parameters, POINTWISE_MATH_PREC, DATA_TYPE, 1, &operation.precision);
    if (is_index)
        SET(parameters, POINTWISE_AXIS, INT64, 1, &operation.axis);
    LINK(node, OPERATION_POINTWISE_PW_DESCRIPTOR, descriptor_finalize(graph->library, parameters));
    LINK(node, OPERATION_POINTWISE_XDESC, operation.x.descriptor);
    LINK(node, OPERATION_POINTWISE_BDESC, operation.b.descriptor);
    LINK(node, OPERATION_POINTWISE_TDESC, operation.condition.descriptor);
    LINK(node, OPERATION_POINTWISE_YDESC, operation.y.descriptor);
    add_operation(graph, node);
    return operation.y;
}

GraphTensor graph_add_gemm(Graph *graph, GemmOperands gemm) {
    Descriptor parameters = CREATE(MATMUL), node = CREATE(OPERATION_MATMUL);
    SET(parameters, MATMUL_COMP_TYPE, DATA_TYPE, 1, &ACCUMULATOR_TYPE);
    LINK(node, OPERATION_MATMUL_DESC, descriptor_finalize(graph->library, parameters));
    LINK(node, OPERATION_MATMUL_ADESC, gemm.a.descriptor);
    LINK(node, OPERATION_MATMUL_BDESC, gemm.b.descriptor);
    LINK(node, OPERATION_MATMUL_CDESC, gemm.c.descriptor);
    LINK(node, OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, gemm.m.descriptor);
    LINK(node, OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, gemm.n.descriptor);
    LINK(node, OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, gemm.k.descriptor);
    add_operation(graph, node);
    return gemm.c;
}

GraphTensor graph_add_reduction(Graph *graph, GraphTensor y, cudnnReduceTensorOp_t reduction,
                                GraphTensor x) {
    Descriptor parameters = CREATE(REDUCTION), node = CREATE(OPERATION_REDUCTION);
    SET(parameters, REDUCTION_COMP_TYPE, DATA_TYPE, 1, &ACCUMULATOR_TYPE);
    SET(parameters, REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, 1, &reduction);
    LINK(node, OPERATION_REDUCTION_DESC, descriptor_finalize(graph->library, parameters));
    LINK(node, OPERATION_REDUCTION_XDESC, x.descriptor);
    LINK(node, OPERATION_REDUCTION_YDESC, y.descriptor);
    add_operation(graph, node);
    return y;
}

GraphTensor graph_add_reshape(Graph *graph, GraphTensor y, GraphTensor x) {
    Descriptor node = CREATE(OPERATION_RESHAPE);
    LINK(node, OPERATION_RESHAPE_XDESC, x.descriptor);
    LINK(node, OPERATION_RESHAPE_YDESC, y.descriptor);
    add_operation(graph, node);
    return y;
}
