#include "optimizer/optimizer.h"

#include "base/heap.h"
#include "kernels/kernels.h"
#include "optimizer/gradient_clipping.h"
#include "optimizer/method.h"

#include <math.h>
#include <string.h>

static_assert(MAX_UPDATE_STATES <= MAX_OPTIMIZER_STATES);

#define LIST_OPTIMIZER_NAME(kind, name) name,
const char *const OPTIMIZER_NAMES[] = {FOR_EACH_OPTIMIZER(LIST_OPTIMIZER_NAME) nullptr};

static const OptimizerMethod *get_method(const OptimizerConfig *config) {
#define LIST_OPTIMIZER_METHOD(kind, name) &kind##_METHOD,
    static const OptimizerMethod *const METHODS[] = {FOR_EACH_OPTIMIZER(LIST_OPTIMIZER_METHOD)};
    return METHODS[config->kind];
}

int count_optimizer_states(const OptimizerConfig *config, const Parameter *parameter) {
    const char *const *names = get_method(config)->get_state_names(parameter);
    int count = 0;
    while (names[count])
        count++;
    REQUIRE(count <= MAX_OPTIMIZER_STATES);
    return count;
}

static const Parameter *get_first_member(const ParameterTable *table, int fused_index) {
    return &table->parameters[table->fused[fused_index].first_parameter];
}

Optimizer optimizer_create(const OptimizerConfig *config, Fsdp *fsdp) {
    const ParameterTable *table = fsdp->table;
    for (int i = 0; i < table->parameter_count; i++) {
        Parameter *parameter = &table->parameters[i];
        if (!fsdp->training || !parameter->trainable)
            continue;
        const char *const *names = get_method(config)->get_state_names(parameter);
        const Parameter *first = get_first_member(table, parameter->fused_index);
        parameter->state_count = count_optimizer_states(config, parameter);
        REQUIRE(parameter->state_count == first->state_count);
        for (int state = 0; state < parameter->state_count; state++)
            parameter->states[state].name = names[state];
    }
    return (Optimizer){*config, fsdp, NEW(ShardStates, table->fused_count)};
}

void optimizer_free(Optimizer *optimizer) { free(optimizer->states); }

void optimizer_allocate_buffers(Optimizer *optimizer, Arena *arena) {
    const Fsdp *fsdp = optimizer->fsdp;
    const ParameterTable *table = fsdp->table;
    for (int i = 0; i < table->fused_count; i++) {
        if (!table->fused[i].is_local)
            continue;
        Tensor master = fsdp->shards[i].master;
        for (int state = 0; state < get_first_member(table, i)->state_count; state++)
            optimizer->states[i].tensors[state] =
                arena_allocate_tensor(arena, MEMORY_OPTIMIZER, FP32, master.rows, master.cols);
    }
    for (int i = 0; i < table->parameter_count; i++) {
        Parameter *parameter = &table->parameters[i];
        const Tensor *states = optimizer->states[parameter->fused_index].tensors;
        for (int state = 0; parameter->is_local && state < parameter->state_count; state++)
            parameter->states[state].shard = fsdp_slice_parameter(fsdp, parameter, states[state]);
    }
}

void optimizer_zero_states(const Optimizer *optimizer) {
    const Fsdp *fsdp = optimizer->fsdp;
    for (int i = 0; i < fsdp->table->fused_count; i++)
        for (int state = 0; state < get_first_member(fsdp->table, i)->state_count; state++)
            fill_tensor(fsdp->device, optimizer->states[i].tensors[state], 0);
}

void optimizer_sum_weights_and_states(const Optimizer *optimizer, Tensor total) {
    const Fsdp *fsdp = optimizer->fsdp;
    for (int i = 0; i < fsdp->table->fused_count; i++) {
        reduce_sum(fsdp->device, total, fsdp->shards[i].master);
        for (int state = 0; state < get_first_member(fsdp->table, i)->state_count; state++)
            reduce_sum(fsdp->device, total, optimizer->states[i].tensors[state]);
    }
}

void optimizer_step(const Optimizer *optimizer, OptimizerStep step) {
    Fsdp *fsdp = optimizer->fsdp;
    const ParameterTable *table = fsdp->table;
    float gradient_scale = compute_clipping_scale(step.grad_norm, optimizer->config.clip);
    for (int i = 0; i < table->fused_count; i++) {
        if (!table->fused[i].is_local || !table->fused[i].trainable)
            continue;
        ShardUpdate update = {.optimizer = optimizer,
                              .step = step,
                              .gradient_scale = gradient_scale,
                              .parameters = get_first_member(table, i),
                              .parameter_count = table->fused[i].parameter_count,
                              .shard = &fsdp->shards[i],
                              .states = optimizer->states[i].tensors};
        get_method(&optimizer->config)->update(&update);
    }
    fsdp_sync_weights(fsdp);
}

void apply_elementwise_update(const ShardUpdate *update, UpdateRule rule) {
    const OptimizerConfig *config = &update->optimizer->config;
    const Shard *shard = update->shard;
    bool has_weight_decay = update->parameters[0].dimensions > 1;
    double number = (double)update->step.number;
    WeightUpdate arguments = {
        .rule = rule,
        .weight = shard->master,
        .bf16_weight = shard->weight.type == BF16 ? shard->weight : (Tensor){},
        .gradient = shard->gradient,
        .gradient_scale = update->gradient_scale,
        .coefficients = {.lr = (float)update->step.lr,
                         .beta1 = (float)config->beta1,
                         .beta2 = (float)config->beta2,
                         .epsilon = (float)config->eps,
                         .weight_decay = has_weight_decay ? (float)config->weight_decay : 0,
                         .bias_correction1 = (float)(1 - pow(config->beta1, number)),
                         .bias_correction2 = (float)(1 - pow(config->beta2, number))}};
    memcpy(arguments.states, update->states, sizeof arguments.states);
    apply_weight_update(update->optimizer->fsdp->device, arguments);
}
