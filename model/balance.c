#include "model/balance.h"

#include "base/heap.h"
#include "kernels/kernels.h"

#include <math.h>

LoadBalancer balancer_create(Device *device, const ProcessGroup *tensor_group,
                             const ModelConfig *config) {
    int64_t moe_layer_count = count_moe_layers(config);
    return (LoadBalancer){.device = device,
                          .tensor_group = tensor_group,
                          .config = &config->moe,
                          .moe_layer_count = moe_layer_count,
                          .bias_indices = NEW(int, moe_layer_count),
                          .global_loads = NEW(double, moe_layer_count * config->moe.expert_count)};
}

void balancer_allocate_buffers(LoadBalancer *balancer, Arena *arena) {
    if (balancer->config->expert_count == 0)
        return;
    balancer->loss_sum = arena_allocate_tensor(arena, MEMORY_WORKSPACE, FP64, 1, 1);
    balancer->loads =
        arena_allocate_tensor(arena, MEMORY_WORKSPACE, FP32,
                              balancer->moe_layer_count * balancer->config->expert_count, 1);
}

void balancer_free(LoadBalancer *balancer) {
    free(balancer->bias_indices);
    free(balancer->global_loads);
}

int64_t get_moe_layer_index(const LoadBalancer *balancer, int64_t layer_index) {
    return layer_index - balancer->config->dense_layer_count;
}

Tensor get_layer_loads(const LoadBalancer *balancer, int64_t moe_layer_index) {
    return slice_tensor(balancer->loads, balancer->moe_layer_count, moe_layer_index);
}

void balance_begin_step(LoadBalancer *balancer, int64_t token_count) {
    balancer->mean_scale = 1 / ((double)token_count * (double)balancer->moe_layer_count);
    fill_tensor(balancer->device, balancer->loads, 0);
    fill_tensor(balancer->device, balancer->loss_sum, 0);
}

static double compute_mean_load(const double *loads, int64_t expert_count) {
    double total = 0;
    for (int64_t expert = 0; expert < expert_count; expert++)
        total += loads[expert];
    return total / (double)expert_count;
}

BalanceReport balance_end_step(LoadBalancer *balancer, World *world) {
    int64_t load_count = balancer->loads.rows, expert_count = balancer->config->expert_count;
    float *local_loads = NEW(float, load_count);
    double loss = 0;
    /* Tensor-parallel ranks all route the same tokens, so only the first counts them. */
    if (balancer->tensor_group->index == 0) {
        device_read(balancer->device, local_loads, balancer->loads);
        device_read(balancer->device, &loss, balancer->loss_sum);
    }
    for (int64_t i = 0; i < load_count; i++)
        balancer->global_loads[i] = local_loads[i];
    free(local_loads);
    world_sum(world, balancer->global_loads, cast_to_int(load_count));
    world_sum(world, &loss, 1);

    BalanceReport report = {.aux_loss = loss * balancer->mean_scale};
    for (int64_t first = 0; first < load_count; first += expert_count) {
        const double *loads = balancer->global_loads + first;
        double mean = compute_mean_load(loads, expert_count);
        for (int64_t expert = 0; expert < expert_count; expert++)
            report.imbalance = fmax(report.imbalance, loads[expert] / mean);
    }
    return report;
}

void update_router_biases(const LoadBalancer *balancer, const ParameterTable *table) {
    int64_t expert_count = balancer->config->expert_count;
    if (expert_count == 0 || balancer->config->bias_rate == 0)
        return;
    const double *loads = balancer->global_loads;
    float *updates = NEW(float, balancer->loads.rows), rate = (float)balancer->config->bias_rate;
    for (int64_t first = 0; first < balancer->loads.rows; first += expert_count) {
        double mean = compute_mean_load(loads + first, expert_count);
        for (int64_t i = first; i < first + expert_count; i++)
            updates[i] = loads[i] < mean ? rate : loads[i] > mean ? -rate : 0;
    }
    /* The device's counts have been read, so their buffer carries the updates. */
    device_write(balancer->device, balancer->loads, updates);
    free(updates);

    for (int64_t i = 0; i < balancer->moe_layer_count; i++) {
        const Parameter *bias = &table->parameters[balancer->bias_indices[i]];
        if (bias->is_local)
            add_tensors(balancer->device, bias->master, bias->master,
                        slice_rows(get_layer_loads(balancer, i), bias->shard_rows.first,
                                   bias->shard_rows.count));
    }
}
