#include "model/workspace.h"

#include "base/heap.h"

#include <math.h>

Workspace workspace_create(Device *device, const ProcessGroup groups[AXIS_COUNT],
                           const ModelOptions *options, int64_t depth_count) {
    const ModelConfig *config = &options->config;
    int64_t token_count = options->batch.tokens;
    Workspace workspace = {.device = device,
                           .groups = groups,
                           .tensor_group = &groups[AXIS_TENSOR],
                           .options = options,
                           .chunk_token_count = min64(token_count, device->chunk_tokens),
                           .activations = {.depth_count = depth_count},
                           .dispatcher = dispatcher_create(device, &groups[AXIS_EXPERT],
                                                           config->moe.expert_count,
                                                           token_count * config->moe.top_k),
                           .balancer = balancer_create(device, &groups[AXIS_TENSOR], config)};
    workspace.gathered_input =
        declare_activation(&workspace.activations, GATHERED_INPUT_NAME, MEMORY_SCRATCH,
                           make_shape(options->type, token_count, config->dim));
    return workspace;
}

void workspace_free(Workspace *workspace) {
    activation_table_free(&workspace->activations);
    dispatcher_free(&workspace->dispatcher);
    balancer_free(&workspace->balancer);
    free(workspace->rope_tables);
    free(workspace->contexts);
}

int declare_rope_table(Workspace *workspace, const RopeConfig *config, int64_t head_dim) {
    int count = workspace->rope_table_count;
    for (int i = 0; i < count; i++)
        if (workspace->rope_tables[i].config == config &&
            workspace->rope_tables[i].head_dim == head_dim)
            return i;
    workspace->rope_tables = heap_resize(workspace->rope_tables, count + 1, sizeof(RopeTable));
    workspace->rope_tables[count] = (RopeTable){.config = config, .head_dim = head_dim};
    return workspace->rope_table_count++;
}

int declare_context(Workspace *workspace, int64_t head_count, int64_t kv_head_count,
                    int64_t head_dim) {
    int count = workspace->context_count;
    for (int i = 0; i < count; i++) {
        const ContextParallelShape *existing = &workspace->contexts[i].shape;
        if (existing->heads == head_count && existing->kv_heads == kv_head_count &&
            existing->head_dim == head_dim)
            return i;
    }
    const ModelOptions *options = workspace->options;
    ContextParallelShape context_shape = {.heads = head_count,
                                          .kv_heads = kv_head_count,
                                          .head_dim = head_dim,
                                          .scale = (float)(1 / sqrt((double)head_dim)),
                                          .type = options->type,
                                          .method = options->method,
                                          .batch = options->batch,
                                          .is_training = options->training};
    workspace->contexts = heap_resize(workspace->contexts, count + 1, sizeof(ContextParallel));
    /* A counting arena initializes the context's shapes, which declarations need. */
    workspace->contexts[count] = context_parallel_allocate_buffers(
        &(Arena){}, workspace->device, workspace->groups, context_shape);
    return workspace->context_count++;
}

void workspace_allocate_buffers(Workspace *workspace, Arena *arena) {
    const ModelOptions *options = workspace->options;
    int64_t token_count = options->batch.tokens, dim = options->config.dim;
    for (int i = 0; i < workspace->context_count; i++)
        workspace->contexts[i] = context_parallel_allocate_buffers(
            arena, workspace->device, workspace->groups, workspace->contexts[i].shape);
    for (int i = 0; i < workspace->rope_table_count; i++) {
        RopeTable *table = &workspace->rope_tables[i];
        table->frequencies =
            arena_allocate_tensor(arena, MEMORY_WORKSPACE, FP64, 1, table->head_dim / 2);
        table->cos_sin =
            arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, token_count, table->head_dim);
    }
    workspace->partial_sum = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, token_count, dim);
    if (options->training && (options->type != FP32 || workspace->tensor_group->size > 1))
        workspace->gathered_gradient =
            arena_allocate_tensor(arena, MEMORY_SCRATCH, options->type, token_count, dim);
    balancer_allocate_buffers(&workspace->balancer, arena);
    if (workspace->has_local_experts)
        dispatcher_allocate_buffers(&workspace->dispatcher, arena);
    allocate_shared_activations(&workspace->activations, arena);
}

void upload_rope_frequencies(const Workspace *workspace) {
    for (int i = 0; i < workspace->rope_table_count; i++) {
        const RopeTable *table = &workspace->rope_tables[i];
        int64_t pair_count = table->frequencies.cols;
        double *frequencies = NEW(double, pair_count);
        for (int64_t pair = 0; pair < pair_count; pair++)
            frequencies[pair] = compute_rope_frequency(table->config, pair, pair_count);
        device_write(workspace->device, table->frequencies, frequencies);
        free(frequencies);
    }
}

void update_rope_tables(const Workspace *workspace, Tensor positions) {
    for (int i = 0; i < workspace->rope_table_count; i++) {
        const RopeTable *table = &workspace->rope_tables[i];
        compute_rope_cos_sin(workspace->device, table->cos_sin, positions, table->frequencies,
                             (float)compute_rope_amplitude(table->config));
    }
}
