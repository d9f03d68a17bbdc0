#include "engine/executor.h"

/* Returns the first FSDP unit that the schedule uses after `action`, to prefetch it, or null. */
static const FsdpUnit *find_next_unit(const Model *model, const PipelineSchedule *schedule,
                                      const PipelineAction *action) {
    const FsdpUnit *unit = nullptr;
    for (action++; !unit && action < schedule->actions + schedule->count; action++) {
        if (action->kind == ACTION_FORWARD)
            unit = get_first_forward_unit(model, model->stages[action->virtual_stage]);
        else if (action->kind == ACTION_LOSS)
            unit = get_lm_head_unit(model);
        else if (action->kind == ACTION_BACKWARD)
            unit = get_first_backward_unit(model, model->stages[action->virtual_stage]);
    }
    return unit;
}

static void run_pipeline_exchange(const Engine *engine, const PipelineAction *action) {
    Transfer transfers[MAX_TICK_MESSAGE_COUNT];
    for (int i = 0; i < action->message_count; i++) {
        PipelineMessage message = action->messages[i];
        Tensor tensor = message.is_gradient ? engine->gradients[message.buffer]
                        : message.send      ? engine->slots[message.buffer].output
                                            : engine->slots[message.buffer].input;
        transfers[i] = (Transfer){message.send ? SEND : RECEIVE, tensor, message.peer};
    }
    transfer_wait(transfer_start(&engine->groups[AXIS_PIPELINE], transfers, action->message_count));
}

static void record_losses(const Engine *engine, const Batch *batch, bool is_training) {
    Device *device = engine->device;
    if (!engine_computes_loss(engine))
        return;
    if (is_training)
        reduce_sum(device, slice_rows(engine->totals, TOTAL_LOSS, 1),
                   engine->model->lm_head.losses);
    else
        device_download(device, device->compute, batch->losses, engine->model->lm_head.losses);
}

static void begin_pass(Device *device, const char *name, const PipelineAction *action) {
    error_set_operation(name);
    span_begin(device, (SpanInfo){name, .details = {{"micro_batch", action->micro_batch},
                                                    {"virtual_stage", action->virtual_stage}}});
}

static void execute_schedule(Engine *engine, const PipelineSchedule *schedule, const Batch *batches,
                             float scale) {
    Device *device = engine->device;
    Model *model = engine->model;
    bool is_training = schedule == &engine->training;
    for (const PipelineAction *action = schedule->actions;
         action < schedule->actions + schedule->count; action++) {
        const Batch *batch = &batches[action->micro_batch];
        const FsdpUnit *next_unit = find_next_unit(model, schedule, action);
        MicroBatchState *slot = &engine->slots[action->slot];
        Tensor dx = is_training ? engine->gradients[action->gradient] : (Tensor){};
        engine->current_micro_batch = action->micro_batch;
        switch (action->kind) {
        case ACTION_EXCHANGE:
            error_set_operation("pipeline exchange");
            run_pipeline_exchange(engine, action);
            continue;
        case ACTION_FORWARD:
            begin_pass(device, "forward pass", action);
            batch_upload(device, &slot->batch, batch);
            stage_forward(model, model->stages[action->virtual_stage], slot, is_training,
                          next_unit);
            break;
        case ACTION_LOSS:
            begin_pass(device, "loss", action);
            stage_compute_loss(model, slot, dx, scale, next_unit);
            record_losses(engine, batch, is_training);
            break;
        case ACTION_BACKWARD:
            begin_pass(device, "backward pass", action);
            stage_backward(model, model->stages[action->virtual_stage], slot, dx, next_unit);
            break;
        }
        span_end(device);
    }
}

void execute_training(Engine *engine, const Batch *batches, float scale) {
    execute_schedule(engine, &engine->training, batches, scale);
}

void execute_evaluation(Engine *engine, const Batch *batches) {
    execute_schedule(engine, &engine->evaluation, batches, 0);
}
