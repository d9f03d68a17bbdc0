#include "kernels/cudnn/attention.h"

#include <math.h>

#define FLOAT CUDNN_DATA_FLOAT
#define BFLOAT CUDNN_DATA_BFLOAT16
#define INTEGER CUDNN_DATA_INT32
#define BOOLEAN CUDNN_DATA_BOOLEAN

/* The graph, and the layouts and tensors that both passes use. */
typedef struct {
    Graph *graph;
    VarlenShape shape;
    TensorLayout queries, keys, statistics; /* packed, as Q, K and LSE are */
    TensorLayout scores;
    GraphTensor query_counts, key_counts;
    GraphTensor q, transposed_k, out, lse, scale;
} AttentionBuilder;

static TensorLayout make_typed_layout(TensorLayout layout, cudnnDataType_t type) {
    layout.type = type;
    return layout;
}

static TensorLayout make_transposed_layout(TensorLayout layout) {
    layout.transposed = true;
    return layout;
}

static GraphTensor add_int32_buffer(Graph *graph, int64_t count, StagedTensor buffer) {
    return graph_add_buffer(graph, (TensorLayout){.type = INTEGER, .sizes = {count, 1, 1, 1}},
                            buffer);
}

static AttentionBuilder make_builder(Graph *graph, VarlenShape shape, const Staging *staging) {
    int64_t batch_size = shape.max_block_count, rows = shape.max_length, heads = staging->heads;
    AttentionBuilder builder = {.graph = graph, .shape = shape};
    builder.queries =
        (TensorLayout){.type = BFLOAT, .sizes = {batch_size, heads, rows, staging->head_dim}};
    builder.keys = (TensorLayout){
        .type = BFLOAT, .sizes = {batch_size, staging->kv_heads, rows, staging->head_dim}};
    builder.statistics = (TensorLayout){.type = FLOAT, .sizes = {batch_size, heads, rows, 1}};
    builder.scores = (TensorLayout){.type = FLOAT, .sizes = {batch_size, heads, rows, rows}};
    builder.queries.offsets = add_int32_buffer(graph, batch_size + 1, STAGED_Q_OFFSETS);
    builder.keys.offsets = add_int32_buffer(graph, batch_size + 1, STAGED_KV_OFFSETS);
    builder.statistics.offsets = add_int32_buffer(graph, batch_size + 1, STAGED_LSE_OFFSETS);
    builder.query_counts = add_int32_buffer(graph, batch_size, STAGED_QUERY_COUNTS);
    builder.key_counts = add_int32_buffer(graph, batch_size, STAGED_KEY_COUNTS);
    builder.q = graph_add_buffer(graph, builder.queries, STAGED_Q);
    builder.transposed_k = graph_add_buffer(graph, make_transposed_layout(builder.keys), STAGED_K);
    builder.out = graph_add_buffer(graph, builder.queries, STAGED_OUT);
    builder.lse = graph_add_buffer(graph, builder.statistics, STAGED_LSE);
    builder.scale = graph_add_parameter(graph);
    return builder;
}

/* The operation CUDNN_POINTWISE_`what`, in the type `type`, on the operands that follow. */
#define APPLY(what, type, ...)                                                                     \
    graph_add_pointwise(                                                                           \
        builder->graph,                                                                            \
        (Pointwise){.mode = CUDNN_POINTWISE_##what, .precision = type, __VA_ARGS__})

static GraphTensor apply_mask(const AttentionBuilder *builder, GraphTensor scores,
                              GraphTensor is_unmasked) {
    GraphTensor negative_infinity = graph_add_constant(builder->graph, -INFINITY);
    return APPLY(BINARY_SELECT, FLOAT, .x = scores, .b = negative_infinity,
                 .condition = is_unmasked);
}

static GraphTensor mask_padding(const AttentionBuilder *builder, GraphTensor scores) {
    GraphTensor query = APPLY(GEN_INDEX, INTEGER, .x = scores, .axis = ROW);
    GraphTensor is_valid_query = APPLY(CMP_LT, BOOLEAN, .x = query, .b = builder->query_counts);
    GraphTensor key = APPLY(GEN_INDEX, INTEGER, .x = scores, .axis = COLUMN);
    GraphTensor is_valid_key = APPLY(CMP_LT, BOOLEAN, .x = key, .b = builder->key_counts);
    return apply_mask(builder, scores,
                      APPLY(LOGICAL_AND, BOOLEAN, .x = is_valid_query, .b = is_valid_key));
}

static GraphTensor mask_causal(const AttentionBuilder *builder, GraphTensor scores) {
    if (!builder->shape.causal)
        return scores;
    GraphTensor query = APPLY(GEN_INDEX, FLOAT, .x = scores, .axis = ROW);
    GraphTensor shifted = APPLY(ADD, INTEGER, .x = query, .b = builder->key_counts);
    GraphTensor last_key = APPLY(SUB, INTEGER, .x = shifted, .b = builder->query_counts);
    GraphTensor key = APPLY(GEN_INDEX, FLOAT, .x = scores, .axis = COLUMN);
    return apply_mask(builder, scores, APPLY(CMP_GE, BOOLEAN, .x = last_key, .b = key));
}

/* A row for each query, and a column for each key. */
static GraphTensor add_score_gemm(const AttentionBuilder *builder, GraphTensor queries,
                                  GraphTensor transposed_keys) {
    return graph_add_gemm(builder->graph,
                          (GemmOperands){.c = graph_add_virtual(builder->graph, builder->scores),
                                         .a = queries,
                                         .b = transposed_keys,
                                         .m = builder->query_counts,
                                         .n = builder->key_counts});
}

static GraphTensor compute_padded_scores(const AttentionBuilder *builder) {
    GraphTensor unscaled_scores = add_score_gemm(builder, builder->q, builder->transposed_k);
    return mask_padding(builder, APPLY(MUL, FLOAT, .x = unscaled_scores, .b = builder->scale));
}

static GraphTensor reduce_rows(const AttentionBuilder *builder, cudnnReduceTensorOp_t reduction,
                               GraphTensor x) {
    TensorLayout column = builder->statistics;
    column.offsets = (GraphTensor){};
    return graph_add_reduction(builder->graph, graph_add_virtual(builder->graph, column), reduction,
                               x);
}

static GraphTensor add_gemm_over_keys(const AttentionBuilder *builder, GraphTensor result,
                                      GraphTensor probabilities, GraphTensor keys) {
    GemmOperands gemm = {.c = result,
                         .a = probabilities,
                         .b = keys,
                         .m = builder->query_counts,
                         .k = builder->key_counts};
    return graph_add_gemm(builder->graph, gemm);
}

static void add_forward(const AttentionBuilder *builder) {
    GraphTensor scores = mask_causal(builder, compute_padded_scores(builder));
    GraphTensor row_max = reduce_rows(builder, CUDNN_REDUCE_TENSOR_MAX, scores);
    GraphTensor shifted_scores = APPLY(SUB, FLOAT, .x = scores, .b = row_max);
    GraphTensor exponentials = APPLY(EXP, FLOAT, .x = shifted_scores);
    GraphTensor row_sum = reduce_rows(builder, CUDNN_REDUCE_TENSOR_ADD, exponentials);
    GraphTensor log_row_sum = APPLY(LOG, FLOAT, .x = row_sum);
    APPLY(ADD, FLOAT, .x = row_max, .b = log_row_sum, .y = builder->lse);
    GraphTensor probabilities =
        graph_add_virtual(builder->graph, make_typed_layout(builder->scores, BFLOAT));
    APPLY(DIV, FLOAT, .x = exponentials, .b = row_sum, .y = probabilities);
    add_gemm_over_keys(builder, builder->out, probabilities,
                       graph_add_buffer(builder->graph, builder->keys, STAGED_V));
}

/* result = probabilities^T queries, added over the query heads that share a KV head. */
static void add_gemm_over_queries(const AttentionBuilder *builder, StagedTensor result,
                                  StagedTensor per_head_partials, GraphTensor probabilities,
                                  GraphTensor queries) {
    Graph *graph = builder->graph;
    /* The partials keep the keys' offsets, which cuDNN itself multiplies by the size of a group. */
    TensorLayout per_head_layout = builder->keys;
    per_head_layout.sizes[HEAD] = builder->queries.sizes[HEAD];
    bool is_grouped = per_head_layout.sizes[HEAD] > builder->keys.sizes[HEAD];
    GraphTensor transposed_probabilities = graph_add_virtual(
        graph, make_transposed_layout(make_typed_layout(builder->scores, BFLOAT)));
    GemmOperands gemm = {
        .c = graph_add_buffer(graph, per_head_layout, is_grouped ? per_head_partials : result),
        .a = graph_add_reshape(graph, transposed_probabilities, probabilities),
        .b = queries,
        .m = builder->key_counts,
        .k = builder->query_counts};
    graph_add_gemm(graph, gemm);
    if (is_grouped)
        graph_add_reduction(graph, graph_add_buffer(graph, builder->keys, result),
                            CUDNN_REDUCE_TENSOR_ADD, gemm.c);
}

static void add_backward(const AttentionBuilder *builder) {
    Graph *graph = builder->graph;
    GraphTensor dout = graph_add_buffer(graph, builder->queries, STAGED_DOUT);
    GraphTensor softmax_delta = graph_add_buffer(graph, builder->statistics, STAGED_SOFTMAX_DELTA);
    GraphTensor result = reduce_rows(builder, CUDNN_REDUCE_TENSOR_ADD,
                                     APPLY(MUL, FLOAT, .x = dout, .b = builder->out));
    APPLY(MUL, FLOAT, .x = result, .b = graph_add_constant(graph, 1),
          .y = softmax_delta); /* no dropout */

    GraphTensor shifted_scores =
        APPLY(SUB, FLOAT, .x = compute_padded_scores(builder), .b = builder->lse);
    GraphTensor probabilities = APPLY(EXP, FLOAT, .x = mask_causal(builder, shifted_scores));
    add_gemm_over_queries(builder, STAGED_DV, STAGED_DV_PER_HEAD, probabilities, dout);

    GraphTensor dprobabilities = add_score_gemm(
        builder, dout, graph_add_buffer(graph, make_transposed_layout(builder->keys), STAGED_V));
    GraphTensor dprobabilities_minus_delta =
        APPLY(SUB, FLOAT, .x = dprobabilities, .b = softmax_delta);
    GraphTensor dscores = APPLY(MUL, FLOAT, .x = dprobabilities_minus_delta, .b = probabilities);
    GraphTensor scaled_dscores = APPLY(MUL, FLOAT, .x = dscores, .b = builder->scale);
    add_gemm_over_queries(builder, STAGED_DK, STAGED_DK_PER_HEAD, scaled_dscores, builder->q);

    /* Summing dQ in an fp32 buffer of its own makes cuDNN choose its kernel with atomics. Its
     * deterministic one needs a workspace that holds every score. */
    GraphTensor k =
        graph_add_reshape(graph, graph_add_virtual(graph, make_typed_layout(builder->keys, FLOAT)),
                          builder->transposed_k);
    GraphTensor dq =
        graph_add_buffer(graph, make_typed_layout(builder->queries, FLOAT), STAGED_DQ_ACCUMULATOR);
    add_gemm_over_keys(builder, dq, scaled_dscores, k);
    APPLY(IDENTITY, FLOAT, .x = dq, .y = graph_add_buffer(graph, builder->queries, STAGED_DQ));
}

Graph build_attention_graph(Library *library, Pass pass, VarlenShape shape,
                            const Staging *staging) {
    Graph graph = {.library = library};
    AttentionBuilder builder = make_builder(&graph, shape, staging);
    if (pass == PASS_FORWARD)
        add_forward(&builder);
    else
        add_backward(&builder);
    return graph;
}
