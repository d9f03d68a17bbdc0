#include "parallel/parameters.h"

#include "base/heap.h"

int parameter_table_add(ParameterTable *table, DType type, const Parameter *members,
                        int member_count) {
    FusedParameter fused = {.type = type,
                            .cols = members[0].local_cols.count,
                            .trainable = members[0].trainable,
                            .shard_axis = members[0].is_expert ? AXIS_EXPERT_SHARD : AXIS_SHARD,
                            .first_parameter = table->parameter_count,
                            .parameter_count = member_count};
    table->parameters =
        heap_resize(table->parameters, table->parameter_count + member_count, sizeof(Parameter));
    for (int i = 0; i < member_count; i++) {
        Parameter member = members[i];
        REQUIRE(member.local_cols.count == fused.cols && member.trainable == fused.trainable);
        member.fused_index = table->fused_count;
        member.fused_row = fused.rows;
        fused.rows += member.is_local ? member.local_rows.count : 0;
        fused.is_local |= member.is_local;
        table->parameters[table->parameter_count++] = member;
    }
    table->fused = heap_resize(table->fused, table->fused_count + 1, sizeof(FusedParameter));
    table->fused[table->fused_count] = fused;
    return table->fused_count++;
}

void parameter_table_free(ParameterTable *table) {
    free(table->parameters);
    free(table->fused);
}

int64_t parameter_table_count_elements(const ParameterTable *table) {
    int64_t element_count = 0;
    for (int i = 0; i < table->parameter_count; i++)
        element_count += table->parameters[i].rows * table->parameters[i].cols;
    return element_count;
}
