#include "engine/step.h"

#include "engine/executor.h"
#include "optimizer/gradient_clipping.h"

#include <math.h>

/* The span measures the time that this rank waits for the slowest rank. */
static void sum_over_ranks(const Engine *engine, double *values, int count) {
    span_begin(engine->device, (SpanInfo){"waiting for all ranks", .kind = SPAN_HOST});
    world_sum(engine->world, values, count);
    span_end(engine->device);
}

BatchCounts count_step_tokens(Engine *engine, const Batch *batches) {
    error_set_operation("counting targets");
    enum { TOKENS, TARGETS, PAIRS, MAX_RANK_PAIRS, SENT_KEYS, SUM_COUNT };
    double sums[SUM_COUNT] = {};
    /* The ranks of one data-parallel index have the same counts, so only the first adds them. */
    bool is_first =
        engine->coordinates.tp == 0 && engine->coordinates.cp == 0 && engine->coordinates.pp == 0;
    for (int i = 0; is_first && i < engine->micro_batch_count; i++) {
        sums[TOKENS] += (double)batches[i].counts.tokens;
        sums[TARGETS] += (double)batches[i].counts.targets;
        sums[PAIRS] += (double)batches[i].counts.pairs;
        sums[MAX_RANK_PAIRS] += (double)batches[i].counts.max_rank_pairs;
        sums[SENT_KEYS] += (double)batches[i].counts.sent_keys;
    }
    sum_over_ranks(engine, sums, SUM_COUNT);
    return (BatchCounts){.tokens = (int64_t)sums[TOKENS],
                         .targets = (int64_t)sums[TARGETS],
                         .pairs = (int64_t)sums[PAIRS],
                         .max_rank_pairs = (int64_t)sums[MAX_RANK_PAIRS],
                         .sent_keys = (int64_t)sums[SENT_KEYS]};
}

StepResult compute_step_gradients(Engine *engine, const Batch *batches, BatchCounts counts) {
    Model *model = engine->model;
    bool uses_experts = model->options.config.moe.expert_count > 0;
    fill_tensor(engine->device, engine->totals, 0);
    fsdp_zero_gradients(&model->fsdp);
    if (uses_experts)
        balance_begin_step(&model->workspace.balancer, counts.tokens);
    execute_training(engine, batches, (float)(1 / (double)counts.targets));

    error_set_operation("summing gradients");
    span_begin(engine->device, (SpanInfo){.name = "summing gradients"});
    fsdp_reduce_gradients(&model->fsdp);
    accumulate_squared_gradients(engine->device, slice_rows(engine->totals, TOTAL_SQUARES, 1),
                                 model->fsdp.table);
    span_end(engine->device);
    double totals[TOTAL_COUNT];
    device_download(engine->device, engine->device->compute, totals, engine->totals);
    spans_synchronize_compute(engine->device);
    sum_over_ranks(engine, totals, TOTAL_COUNT);
    return (StepResult){.loss = totals[TOTAL_LOSS] / (double)counts.targets,
                        .grad_norm = sqrt(totals[TOTAL_SQUARES]),
                        .balance = uses_experts
                                       ? balance_end_step(&model->workspace.balancer, engine->world)
                                       : (BalanceReport){}};
}

void run_optimizer_step(Engine *engine, OptimizerStep step) {
    error_set_operation("optimizer");
    span_begin(engine->device, (SpanInfo){.name = "optimizer"});
    update_router_biases(&engine->model->workspace.balancer, &engine->model->weights.table);
    optimizer_step(&engine->optimizer, step);
    span_end(engine->device);
}

bool step_has_finite_state(Engine *engine) {
    Tensor device_total = slice_rows(engine->totals, 0, 1);
    fill_tensor(engine->device, device_total, 0);
    optimizer_sum_weights_and_states(&engine->optimizer, device_total);
    double total = 0;
    device_read(engine->device, &total, device_total);
    double is_non_finite = !isfinite(total);
    world_max(engine->world, &is_non_finite, 1);
    return is_non_finite == 0;
}

bool step_has_finite_gradients(const Engine *engine, const Batch *batch) {
    /* Shares the model and buffers of `engine`, with a schedule for one micro-batch. */
    Engine probe = *engine;
    probe.micro_batch_count = 1;
    probe.training = make_pipeline_schedule(
        (PipelineShape){.rank_count = engine->mesh.pp,
                        .virtual_stages = engine->model->options.virtual_stage_count,
                        .micro_batch_count = 1,
                        .is_training = true},
        engine->coordinates.pp);
    REQUIRE(probe.training.slot_count <= engine->slot_count &&
            probe.training.gradient_buffer_count <= engine->training.gradient_buffer_count);
    StepResult result = compute_step_gradients(&probe, batch, count_step_tokens(&probe, batch));
    pipeline_schedule_free(&probe.training);
    return is_finite_result(result);
}
