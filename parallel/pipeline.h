/* Pipeline schedules, as lists of actions. Pure functions.
 *
 * The model is split into rank_count x virtual_stages stages; stage s is virtual stage s /
 * rank_count of rank s % rank_count. With one rank the schedule is gradient accumulation, with one
 * stage per rank it is 1F1B, and with more it is interleaved 1F1B. All ranks' schedules use one
 * logical clock, and both ranks post a message at the tick that consumes it, so they cannot
 * deadlock even if every exchange blocks. */
#pragma once

#include "base/integers.h"

typedef struct {
    int rank_count, virtual_stages, micro_batch_count;
    bool is_training; /* false: no backward pass */
} PipelineShape;

typedef enum { ACTION_EXCHANGE, ACTION_FORWARD, ACTION_LOSS, ACTION_BACKWARD } ActionKind;

/* A stage's input or output, where `buffer` is a slot, or its gradient, where `buffer` is a
 * gradient buffer. */
typedef struct {
    bool send, is_gradient;
    int peer, buffer;
} PipelineMessage;

constexpr int MAX_TICK_MESSAGE_COUNT = 3; /* one receive, and one send per neighbor */

typedef struct {
    ActionKind kind;
    int tick;
    int virtual_stage, micro_batch;
    int slot;     /* of saved activations, from the forward to the backward pass */
    int gradient; /* buffer that the loss writes and the backward pass updates */
    int message_count;
    PipelineMessage messages[MAX_TICK_MESSAGE_COUNT];
} PipelineAction;

typedef struct {
    PipelineAction *actions;
    int count;
    int slot_count, gradient_buffer_count; /* buffers to allocate */
} PipelineSchedule;

/* Returns an upper bound on the host memory that make_pipeline_schedule writes per micro-batch. */
int64_t get_schedule_bytes_per_micro_batch(PipelineShape shape);

PipelineSchedule make_pipeline_schedule(PipelineShape shape, int rank);
void pipeline_schedule_free(PipelineSchedule *schedule);

/* Returns each stage's range of layers, which may be empty, balancing the cost. The last stage also
 * has the LM head, which costs as much as `head_cost` layers. The caller frees the result. */
Range *split_layers(int64_t layer_count, int rank_count, int virtual_stages, double head_cost);
