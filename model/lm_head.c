#include "model/lm_head.h"

#include "model/embedding.h"
#include "model/norm.h"

void lm_head_init(LmHead *head, Workspace *workspace, ParameterBuilder builder,
                  int tied_fused_index) {
    const ModelConfig *config = &workspace->options->config;
    *head = (LmHead){.workspace = workspace, .norm_config = resolve_final_norm_config(config)};
    head->norm =
        sublayer_create(&NORM_SUBLAYER, &head->norm_config, workspace, config->layer_count);
    declare_sublayer_parameters(&head->norm, builder);
    head->weight = tied_fused_index == NO_WEIGHT
                       ? declare_vocabulary_weight(builder, "lm_head", config)
                       : add_unit_weight(builder.unit, tied_fused_index);
}

void lm_head_free(LmHead *head) { sublayer_free(&head->norm); }

void lm_head_allocate_buffers(LmHead *head, Arena *arena) {
    const Workspace *workspace = head->workspace;
    const ModelOptions *options = workspace->options;
    int64_t row_count = workspace->chunk_token_count;
    int64_t id_count = get_local_token_ids(workspace).count;
    /* Tensor cores need rows aligned to 16 bytes, for any vocabulary size. */
    Tensor padded = arena_allocate_tensor(arena, MEMORY_LOGITS, options->type, row_count,
                                          round_up(id_count, 8));
    head->logits = slice_columns(padded, 0, id_count);
    head->statistics = arena_allocate_tensor(arena, MEMORY_LOGITS, FP32,
                                             row_count * workspace->tensor_group->size, 2);
    head->losses = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, options->batch.tokens, 1);
}

/* losses =, and the logits become their gradient times `scale`. */
static void compute_chunk_loss(const LmHead *head, Tensor losses, CrossEntropyParams logits,
                               float scale) {
    Device *device = head->workspace->device;
    const ProcessGroup *group = head->workspace->tensor_group;
    Tensor statistics = slice_rows(head->statistics, 0, group->size * losses.rows);
    compute_logit_statistics(device, slice_tensor(statistics, group->size, group->index), logits);
    transfer_run_blocking(group, ALL_GATHER, statistics);
    compute_cross_entropy(device, losses, logits, statistics, scale);
}

void lm_head_compute_loss(const LmHead *head, const DeviceBatch *batch, UnitWeights weights,
                          Tensor x, Tensor dx, float scale) {
    const Workspace *workspace = head->workspace;
    SublayerCall norm = {.sublayer = &head->norm, .weights = weights};
    SublayerInput input = {.x = x, .pre_norm = &norm};
    Tensor normed = evaluate_input(input), dnormed = workspace->partial_sum;
    for (int64_t first = 0; first < normed.rows; first += head->logits.rows) {
        int64_t count = min64(head->logits.rows, normed.rows - first);
        Tensor logits = slice_rows(head->logits, 0, count);
        Tensor targets = slice_rows(batch->arrays.targets, first, count);
        Linear projection =
            bind_linear(workspace->device, weights, head->weight, slice_rows(normed, first, count));
        linear_forward(&projection, logits);
        compute_chunk_loss(
            head, slice_rows(head->losses, first, count),
            (CrossEntropyParams){logits, targets, get_local_token_ids(workspace).first},
            dx.data ? scale : 0);
        if (dx.data) {
            linear_backward_weight(&projection, logits);
            linear_backward_input(&projection, slice_rows(dnormed, first, count), logits);
        }
    }
    if (dx.data) {
        fill_tensor(workspace->device, dx, 0);
        pre_norm_backward(input, dx, dnormed);
    }
}

Tensor lm_head_compute_logits(const LmHead *head, UnitWeights weights, Tensor x,
                              int64_t token_index) {
    SublayerCall norm = {.sublayer = &head->norm, .weights = weights};
    Tensor normed = evaluate_input((SublayerInput){.x = x, .pre_norm = &norm});
    Tensor logits = slice_rows(head->logits, 0, 1);
    Linear projection = bind_linear(head->workspace->device, weights, head->weight,
                                    slice_rows(normed, token_index, 1));
    linear_forward(&projection, logits);
    return logits;
}
