#include "optimizer/gradient_clipping.h"

#include "kernels/kernels.h"

#include <math.h>

/* Shards that are adjacent in memory share a kernel call, since a layer may have many experts. */
void accumulate_squared_gradients(Device *device, Tensor total, const ParameterTable *table) {
    Tensor adjacent = {};
    const Parameter *previous = nullptr;
    for (int i = 0; i < table->parameter_count; i++) {
        const Parameter *parameter = &table->parameters[i];
        if (parameter->gradient.rows == 0)
            continue;
        if (parameter->is_primary && previous && previous->fused_index == parameter->fused_index) {
            adjacent.rows += parameter->gradient.rows;
            continue;
        }
        sum_squares(device, total, adjacent);
        adjacent = parameter->is_primary ? parameter->gradient : (Tensor){};
        previous = parameter->is_primary ? parameter : nullptr;
    }
    sum_squares(device, total, adjacent);
}

float compute_clipping_scale(double grad_norm, double max_norm) {
    return max_norm > 0 ? (float)fmin(max_norm / (grad_norm + 1e-6), 1) : 1;
}
