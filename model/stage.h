/* The passes of a pipeline stage, a range of layers, over one micro-batch. `next_unit` is the FSDP
 * unit to prefetch for the rank's following pass, or null. The passes are collective over every
 * axis except the pipeline's. */
#pragma once

#include "model/model.h"

/* One micro-batch's buffers on a stage, from its forward pass to its backward pass. */
typedef struct {
    DeviceBatch batch;
    LayerActivations *activations; /* by depth; without offloading */
    char *host_activations;        /* with offloading: pinned, by depth */
    Tensor input, output; /* (local_n, dim) A: from the previous stage, and for the next one */
} MicroBatchState;

/* Large enough for any of the rank's stages. */
MicroBatchState micro_batch_state_create(const Model *model);
void micro_batch_state_allocate_buffers(MicroBatchState *state, const Model *model, Arena *arena);
void micro_batch_state_free(MicroBatchState *state, const Model *model);

/* The size of host_activations, and its allocation. */
int64_t get_host_activation_bytes(const Model *model);
void allocate_host_activations(MicroBatchState *state, const Model *model);

/* state->output =, from state->input or, in the first stage, from the batch's token ids. */
void stage_forward(Model *model, Stage stage, MicroBatchState *state, bool has_backward,
                   const FsdpUnit *next_unit);

/* model->lm_head.losses =, from state->output. If dx is given, dx = the output's gradient for
 * `scale` times their sum. */
void stage_compute_loss(Model *model, MicroBatchState *state, Tensor dx, float scale,
                        const FsdpUnit *next_unit);

/* dx (local_n, dim) fp32 enters as the output's gradient and leaves as the input's. */
void stage_backward(Model *model, Stage stage, MicroBatchState *state, Tensor dx,
                    const FsdpUnit *next_unit);

/* Return the first unit that the pass unshards, or null if it unshards none. */
const FsdpUnit *get_first_forward_unit(const Model *model, Stage stage);
const FsdpUnit *get_first_backward_unit(const Model *model, Stage stage);
