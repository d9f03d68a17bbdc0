/* Expert load balancing over a step: assignment counts, the auxiliary loss and the routers'
 * selection biases. An assignment is a token paired with one of its top_k experts. */
#pragma once

#include "base/arena.h"
#include "model/config.h"
#include "parallel/comm/transport.h"
#include "parallel/parameters.h"

typedef struct {
    Device *device;
    const ProcessGroup *tensor_group;
    const MoeConfig *config;
    int64_t moe_layer_count;
    int *bias_indices;    /* per MoE layer, into ParameterTable.parameters; set by the routers */
    Tensor loss_sum;      /* (1, 1) fp64: the auxiliary loss of this rank's tokens in the step */
    double mean_scale;    /* 1 / (the step's token count * moe_layer_count) */
    Tensor loads;         /* (moe_layer_count * expert count, 1) fp32: this rank's assignments */
    double *global_loads; /* the same on the host, summed over all ranks */
} LoadBalancer;

LoadBalancer balancer_create(Device *device, const ProcessGroup *tensor_group,
                             const ModelConfig *config);
void balancer_allocate_buffers(LoadBalancer *balancer, Arena *arena);
void balancer_free(LoadBalancer *balancer);

/* Returns the index of a layer among the MoE layers. */
int64_t get_moe_layer_index(const LoadBalancer *balancer, int64_t layer_index);

/* Returns one MoE layer's rows of `loads`. */
Tensor get_layer_loads(const LoadBalancer *balancer, int64_t moe_layer_index);

/* `token_count` is the step's, over all ranks and without padding. Local. */
void balance_begin_step(LoadBalancer *balancer, int64_t token_count);

typedef struct {
    double aux_loss;  /* before multiplication by aux_weight */
    double imbalance; /* the largest ratio of an expert's load to its layer's mean load */
} BalanceReport;

/* After the step's backward passes. Synchronizes with the device; collective over the world. */
BalanceReport balance_end_step(LoadBalancer *balancer, World *world);

/* Adds bias_rate to the bias of each underloaded expert, and subtracts it from that of each
 * overloaded one. Local. */
void update_router_biases(const LoadBalancer *balancer, const ParameterTable *table);
