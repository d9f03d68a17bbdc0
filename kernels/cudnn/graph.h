/* Builds a cuDNN graph, from tensors of four dimensions and operations. */
#pragma once

#include "kernels/cudnn/library.h"

enum { BATCH, HEAD, ROW, COLUMN, DIMENSION_COUNT };

constexpr int MAX_OPERATIONS = 40;
constexpr int MAX_BINDINGS = 32;
constexpr int NO_BUFFER = -1;

/* A tensor of the graph. A zeroed one is absent. */
typedef struct {
    Descriptor descriptor;
    int64_t sizes[DIMENSION_COUNT];
} GraphTensor;

typedef struct {
    cudnnDataType_t type;
    int64_t sizes[DIMENSION_COUNT];
    GraphTensor offsets; /* if given: each sequence's start, and the layout is token-major */
    bool transposed;     /* ROW and COLUMN are swapped, after the strides are computed */
} TensorLayout;

/* Binds a non-virtual tensor to a buffer or a constant at execution. */
typedef struct {
    int64_t id;
    int buffer; /* the caller's buffer index, or NO_BUFFER for the constant */
    float constant;
} Binding;

typedef struct {
    Library *library;
    Descriptor operations[MAX_OPERATIONS];
    Binding bindings[MAX_BINDINGS];
    int operation_count, binding_count;
    int parameter_index; /* in `bindings` */
    int64_t last_id;
} Graph;

GraphTensor graph_add_buffer(Graph *graph, TensorLayout layout, int buffer);
GraphTensor graph_add_constant(Graph *graph, float constant);
/* The graph's one scalar parameter. cuDNN takes it by value at each run, so it may change after the
 * plan is compiled. */
GraphTensor graph_add_parameter(Graph *graph);
void graph_set_parameter(Graph *graph, float value);
/* A tensor that never reaches memory. */
GraphTensor graph_add_virtual(Graph *graph, TensorLayout layout);

/* All of these return their result, y or c. */

typedef struct {
    cudnnPointwiseMode_t mode;
    cudnnDataType_t precision;
    GraphTensor x, b, condition;
    GraphTensor y; /* if absent: virtual, of the sizes of x, and int32 or of `precision` */
    int64_t axis;  /* for an index */
} Pointwise;

GraphTensor graph_add_pointwise(Graph *graph, Pointwise operation);

/* c (m, n) = a (m, k) b (k, n). Where given, m, n and k hold each sequence's actual size. */
typedef struct {
    GraphTensor c, a, b;
    GraphTensor m, n, k;
} GemmOperands;

GraphTensor graph_add_gemm(Graph *graph, GemmOperands gemm);
GraphTensor graph_add_reduction(Graph *graph, GraphTensor y, cudnnReduceTensorOp_t reduction,
                                GraphTensor x);
GraphTensor graph_add_reshape(Graph *graph, GraphTensor y, GraphTensor x);
