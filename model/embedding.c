#include "model/embedding.h"

#include "parallel/tensor_parallel.h"

int declare_vocabulary_weight(ParameterBuilder builder, const char *role,
                              const ModelConfig *config) {
    Parameter weight =
        make_column_parallel(builder, role, (SplitDimension){config->vocab_size, 1}, config->dim);
    weight.is_replicated = config->tie_embeddings;
    weight.replication_axis = AXIS_TIED;
    return declare_weight(builder, builder.type, &weight, 1);
}

Range get_local_token_ids(const Workspace *workspace) {
    return get_local_columns(workspace->tensor_group, workspace->options->config.vocab_size);
}

Embedding embedding_create(const Workspace *workspace, ParameterBuilder builder) {
    return (Embedding){
        .workspace = workspace,
        .weight = declare_vocabulary_weight(builder, "embedding", &workspace->options->config)};
}

Residual embed_forward(const Embedding *embedding, const DeviceBatch *batch, UnitWeights weights) {
    const Workspace *workspace = embedding->workspace;
    embedding_forward(workspace->device, workspace->partial_sum,
                      get_weight(weights, embedding->weight), batch->arrays.ids,
                      get_local_token_ids(workspace).first);
    return (Residual){.delta =
                          reduce_scatter_tokens(workspace->tensor_group, workspace->partial_sum)};
}

void embed_backward(const Embedding *embedding, const DeviceBatch *batch, UnitWeights weights,
                    Tensor dx) {
    const Workspace *workspace = embedding->workspace;
    /* The kernel takes fp32, and this is the only fp32 buffer for all n tokens. */
    Tensor gathered_dx = workspace->partial_sum;
    copy_tensor(workspace->device, get_local_tokens(workspace->tensor_group, gathered_dx), dx);
    all_gather_tokens(workspace->tensor_group, gathered_dx);
    embedding_backward(workspace->device, get_weight_gradient(weights, embedding->weight),
                       gathered_dx, batch->arrays.ids, batch->arrays.order,
                       get_local_token_ids(workspace).first);
}
