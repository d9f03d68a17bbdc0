/* Declaration of weights: their names, shapes and tensor-parallel splits. A module declares each
 * weight into an FSDP unit and keeps the returned index, with which it finds the tensor in a pass.
 * All functions are local. */
#pragma once

#include "model/tensor_names.h"
#include "parallel/fsdp.h"

/* The state that consecutive declarations share. Passed by value, so that scopes nest. */
typedef struct {
    ParameterTable *table;
    FsdpUnit *unit;
    const RoleName *tensor_names;
    const ProcessGroup *tensor_group;
    DType type; /* of matrices, as GEMMs read them */
    bool is_local, is_expert;
    char path[NAME_BYTES]; /* the stored name of the current scope */
} ParameterBuilder;

/* Return `builder` with one more component in its path. */
ParameterBuilder enter_scope(ParameterBuilder builder, const char *role);
ParameterBuilder enter_indexed_scope(ParameterBuilder builder, const char *role, int64_t index);

/* `count` heads, columns or token ids of `width` elements each, which tensor parallelism splits. */
typedef struct {
    int64_t count, width;
} SplitDimension;

/* The parameters below are named `role`.weight or `role`.bias in the builder's scope. */

/* (output, input_dim), split along its outputs. */
Parameter make_column_parallel(ParameterBuilder builder, const char *role, SplitDimension output,
                               int64_t input_dim);
Parameter make_column_parallel_bias(ParameterBuilder builder, const char *role,
                                    SplitDimension output);

/* (output_dim, input), split along its inputs. */
Parameter make_row_parallel(ParameterBuilder builder, const char *role, int64_t output_dim,
                            SplitDimension input);

/* Named by the scope itself. Every tensor-parallel rank stores all of it, and computes a partial
 * gradient. */
Parameter make_replicated(ParameterBuilder scope, int64_t row_count, int64_t column_count);

/* Adds one fused weight to the table and to the unit. Returns its index in the unit. */
int declare_weight(ParameterBuilder builder, DType type, const Parameter *members,
                   int member_count);

/* Declares the fp32 scale (dim, 1) of a norm, as "weight" in `scope`. */
int declare_norm_weight(ParameterBuilder scope, int64_t dim);

/* Adds an entry of the table to `unit`, as for tied weights. Returns its index in the unit. */
int add_unit_weight(FsdpUnit *unit, int fused_index);

/* A unit's unsharded tensors during a pass. `gradients` is zeroed in a forward pass. */
typedef struct {
    UnitTensors values, gradients;
} UnitWeights;

/* Absent for NO_WEIGHT. */
static inline Tensor get_weight(UnitWeights weights, int index) {
    return index == NO_WEIGHT ? (Tensor){} : weights.values.of[index];
}

/* Absent in a forward pass, and for a weight that is not trainable. */
static inline Tensor get_weight_gradient(UnitWeights weights, int index) {
    return weights.gradients.of ? weights.gradients.of[index] : (Tensor){};
}
