/* FSDP: each rank of the shard axis stores an equal range of the rows of every weight, of its fp32
 * master copy and of its gradient.
 *
 * SHARD_FULL has buffers for two unsharded units: while one unit computes, the next unit's weights
 * are all-gathered and the previous unit's gradients are reduce-scattered. With SHARD_OPTIMIZER, or
 * with one rank, unsharded weights and gradients stay resident, and the collectives run once per
 * step. Experts are sharded in the same way, along AXIS_EXPERT_SHARD. */
#pragma once

#include "base/arena.h"
#include "parallel/comm/transport.h"
#include "parallel/context/choices.h"
#include "parallel/parameters.h"

constexpr int NO_WEIGHT = -1;

/* Weights that are all-gathered together, such as a layer's. Two units may share a weight. */
typedef struct {
    int *weights; /* indices into ParameterTable.fused, or NO_WEIGHT */
    int weight_count;
    bool is_local;
} FsdpUnit;

/* Returns a unit whose `weight_count` entries are all NO_WEIGHT. */
FsdpUnit fsdp_unit_create(int weight_count, bool is_local);
void fsdp_unit_free(FsdpUnit *unit);

/* A unit's unsharded weights or gradients, indexed like FsdpUnit.weights. An entry is absent for
 * NO_WEIGHT, and so is the gradient of a weight that is not trainable. */
typedef struct {
    const Tensor *of;
} UnitTensors;

/* Stores one unit's unsharded weights, or their gradients, while the model uses them. */
typedef struct {
    Tensor memory;
    bool stores_gradients;
    const FsdpUnit *unit;        /* the current occupant, or null */
    Tensor *padded;              /* for each of its weights: the region of `memory`, or absent */
    Tensor *views;               /* backs UnitTensors.of */
    TransferRequest requests[2]; /* along AXIS_SHARD and AXIS_EXPERT_SHARD */
} UnitBuffer;

/* This rank's memory for one FusedParameter, whose rows are padded to equal shards. */
typedef struct {
    Tensor master, gradient; /* fp32 shards; no `gradient` unless the job trains the weight */
    Tensor weight;           /* the shard in FusedParameter.type; aliases `master` for fp32 */
    /* The allocations: all rows if the weight is resident, else `weight` and `gradient`. */
    Tensor stored_weight, stored_gradient;
} Shard;

typedef struct {
    Device *device;
    const ProcessGroup *groups;
    ParameterTable *table;
    Sharding sharding;
    bool training;
    Shard *shards; /* indexed like table->fused */
    UnitBuffer weight_buffers[2], gradient_buffers[2];
    int weight_buffer_index, gradient_buffer_index; /* of the buffers in use */
} Fsdp;

Fsdp fsdp_create(Device *device, const ProcessGroup groups[AXIS_COUNT], ParameterTable *table,
                 Sharding sharding, bool training);
void fsdp_free(Fsdp *fsdp);

/* Also sets every local parameter's shard. Local. */
void fsdp_allocate_buffers(Fsdp *fsdp, Arena *arena, const FsdpUnit *units, int64_t unit_count);

/* Returns the rows of `fused_shard`, which is shaped like Shard.master, that belong to the local
 * `parameter`. Local. */
Tensor fsdp_slice_parameter(const Fsdp *fsdp, const Parameter *parameter, Tensor fused_shard);

/* Shard.weight = Shard.master, rounded to bf16, after loading. The optimizer fuses this cast into
 * its update. Local. */
void fsdp_cast_weights(Fsdp *fsdp);

/* The remaining functions are collective over the shard axes. */

/* Call after the shards change: all-gathers resident weights and invalidates the unit buffers. */
void fsdp_sync_weights(Fsdp *fsdp);

/* Returns the weights of `unit`, valid until the next call, and prefetches `next` unless null. */
UnitTensors fsdp_unshard_unit(Fsdp *fsdp, const FsdpUnit *unit, const FsdpUnit *next);

void fsdp_zero_gradients(Fsdp *fsdp);

/* Returns the tensors to accumulate (+=) the gradients of `unit` into. */
UnitTensors fsdp_begin_gradients(Fsdp *fsdp, const FsdpUnit *unit);

/* Starts their reduce-scatter, which overlaps the next unit's backward pass. */
void fsdp_reduce_scatter_gradients(Fsdp *fsdp);

/* Parameter.gradient = the sum over all ranks. Collective over the world. */
void fsdp_reduce_gradients(Fsdp *fsdp);
