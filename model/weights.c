#include "model/weights.h"

#include "base/heap.h"
#include "parallel/tensor_parallel.h"

#include <stdio.h>
#include <string.h>

static void append_component(char path[NAME_BYTES], const char *component) {
    size_t length = strlen(path), component_bytes = strlen(component) + 1;
    if (length > 0)
        path[length++] = '.';
    REQUIRE(length + component_bytes <= NAME_BYTES);
    memcpy(path + length, component, component_bytes);
}

ParameterBuilder enter_scope(ParameterBuilder builder, const char *role) {
    append_component(builder.path, get_tensor_name(builder.tensor_names, role));
    return builder;
}

ParameterBuilder enter_indexed_scope(ParameterBuilder builder, const char *role, int64_t index) {
    char digits[12];
    snprintf(digits, sizeof digits, "%d", cast_to_int(index));
    builder = enter_scope(builder, role);
    append_component(builder.path, digits);
    return builder;
}

static Parameter make_unsplit(ParameterBuilder scope, int64_t row_count, int64_t column_count) {
    Parameter parameter = {.dimensions = 2,
                           .rows = row_count,
                           .cols = column_count,
                           .local_rows = {0, row_count},
                           .local_cols = {0, column_count},
                           .trainable = true,
                           .is_local = scope.is_local,
                           .is_expert = scope.is_expert};
    memcpy(parameter.name, scope.path, sizeof parameter.name);
    return parameter;
}

static Range get_local_range(const ProcessGroup *tensor_group, SplitDimension dimension) {
    Range local = get_local_columns(tensor_group, dimension.count);
    return (Range){local.first * dimension.width, local.count * dimension.width};
}

static Parameter make_split_by_rows(ParameterBuilder scope, SplitDimension rows,
                                    int64_t column_count) {
    Parameter parameter = make_unsplit(scope, rows.count * rows.width, column_count);
    parameter.local_rows = get_local_range(scope.tensor_group, rows);
    parameter.is_replicated = rows.count < scope.tensor_group->size;
    parameter.replication_axis = AXIS_KV;
    return parameter;
}

Parameter make_column_parallel(ParameterBuilder builder, const char *role, SplitDimension output,
                               int64_t input_dim) {
    return make_split_by_rows(enter_scope(enter_scope(builder, role), "weight"), output, input_dim);
}

Parameter make_column_parallel_bias(ParameterBuilder builder, const char *role,
                                    SplitDimension output) {
    Parameter bias = make_split_by_rows(enter_scope(enter_scope(builder, role), "bias"), output, 1);
    bias.dimensions = 1;
    bias.is_bias = true;
    return bias;
}

Parameter make_row_parallel(ParameterBuilder builder, const char *role, int64_t output_dim,
                            SplitDimension input) {
    Parameter parameter = make_unsplit(enter_scope(enter_scope(builder, role), "weight"),
                                       output_dim, input.count * input.width);
    parameter.local_cols = get_local_range(builder.tensor_group, input);
    return parameter;
}

Parameter make_replicated(ParameterBuilder scope, int64_t row_count, int64_t column_count) {
    Parameter parameter = make_unsplit(scope, row_count, column_count);
    parameter.is_replicated = true;
    parameter.replication_axis = AXIS_TENSOR;
    return parameter;
}

int add_unit_weight(FsdpUnit *unit, int fused_index) {
    unit->weights = heap_resize(unit->weights, unit->weight_count + 1, sizeof *unit->weights);
    unit->weights[unit->weight_count] = fused_index;
    return unit->weight_count++;
}

int declare_weight(ParameterBuilder builder, DType type, const Parameter *members,
                   int member_count) {
    return add_unit_weight(builder.unit,
                           parameter_table_add(builder.table, type, members, member_count));
}

int declare_norm_weight(ParameterBuilder scope, int64_t dim) {
    Parameter scale = make_replicated(enter_scope(scope, "weight"), dim, 1);
    scale.dimensions = 1;
    return declare_weight(scope, FP32, &scale, 1);
}
