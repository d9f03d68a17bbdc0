/* The parameter table. The model fills it; initialization, FSDP, gradient clipping, the optimizer
 * and checkpoints iterate over it. Every rank lists all parameters, in the same order. */
#pragma once

#include "base/tensor.h"
#include "parallel/comm/mesh.h"

constexpr int NAME_BYTES = 96;
constexpr int MAX_OPTIMIZER_STATES = 4;

/* One of the optimizer's tensors for a parameter, such as AdamW's first moment. */
typedef struct {
    const char *name;
    Tensor shard; /* the same region as Parameter.master, in contiguous fp32 */
} OptimizerState;

/* One named tensor of the model. A vector has shape (rows, 1). */
typedef struct {
    /* Set by the model. */
    char name[NAME_BYTES];
    int dimensions;     /* 1 or 2. Matrices have weight decay and random initial values. */
    bool is_bias;       /* a vector that is initialized to zeros instead of ones */
    bool trainable;     /* if false, it has no gradient and no optimizer state */
    int64_t rows, cols; /* of the unsharded tensor */
    Range local_rows;   /* the region that tensor parallelism assigns to this rank */
    Range local_cols;
    bool is_local;      /* this rank runs its pipeline stage and, if `is_expert`, its expert */
    bool is_expert;     /* sharded along AXIS_EXPERT_SHARD instead of AXIS_SHARD */
    bool is_replicated; /* along `replication_axis`, whose ranks compute partial gradients */
    Axis replication_axis;

    /* Set by parameter_table_add. */
    int fused_index;   /* of the FusedParameter that contains it */
    int64_t fused_row; /* its first row in that FusedParameter */

    /* Set by FSDP. This rank's shard is the region shard_rows x local_cols, and may be empty. */
    Range shard_rows;
    bool is_primary;         /* this is the replica that gradient norms and checkpoints use */
    Tensor master, gradient; /* contiguous fp32; no `gradient` unless the job trains it */

    /* Set by the optimizer. Ranks on which the parameter is not local have only the names. */
    OptimizerState states[MAX_OPTIMIZER_STATES];
    int state_count;
} Parameter;

/* Consecutive parameters whose local members are concatenated by rows, so that one GEMM computes
 * all of them. */
typedef struct {
    DType type;         /* of the kernels' operand */
    int64_t rows, cols; /* after tensor parallelism */
    bool is_local, trainable;
    Axis shard_axis;
    int first_parameter, parameter_count; /* the members, in ParameterTable.parameters */
} FusedParameter;

typedef struct {
    Parameter *parameters;
    FusedParameter *fused;
    int parameter_count, fused_count;
} ParameterTable;

/* Adds a FusedParameter made of `members`, and returns its index. All members must have the same
 * `local_cols.count` and `trainable`. */
int parameter_table_add(ParameterTable *table, DType type, const Parameter *members,
                        int member_count);
void parameter_table_free(ParameterTable *table);

/* Returns the element count of the unsharded model. */
int64_t parameter_table_count_elements(const ParameterTable *table);
