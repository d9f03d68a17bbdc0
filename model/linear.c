#include "model/linear.h"

#include "kernels/experts.h"
#include "kernels/kernels.h"

Linear bind_linear(Device *device, UnitWeights weights, int weight_index, Tensor input) {
    return (Linear){.device = device,
                    .weight = get_weight(weights, weight_index),
                    .weight_gradient = get_weight_gradient(weights, weight_index),
                    .input = input};
}

Linear bind_grouped_linear(Device *device, UnitWeights weights, int weight_index, Tensor input,
                           Tensor group_offsets) {
    Linear linear = bind_linear(device, weights, weight_index, input);
    linear.group_offsets = group_offsets;
    return linear;
}

static bool is_grouped(const Linear *linear) { return linear->group_offsets.rows > 0; }

void linear_forward(const Linear *linear, Tensor output) {
    if (is_grouped(linear))
        grouped_gemm_forward(linear->device, output, linear->input, linear->weight,
                             linear->group_offsets);
    else
        gemm_forward(linear->device, output, linear->input, linear->weight);
}

void linear_backward_input(const Linear *linear, Tensor input_gradient, Tensor output_gradient) {
    if (is_grouped(linear))
        grouped_gemm_backward_input(linear->device, input_gradient, output_gradient, linear->weight,
                                    linear->group_offsets);
    else
        gemm_backward_input(linear->device, input_gradient, output_gradient, linear->weight);
}

void linear_backward_weight(const Linear *linear, Tensor output_gradient) {
    if (!linear->weight_gradient.data)
        return;
    if (is_grouped(linear))
        grouped_gemm_backward_weight(linear->device, linear->weight_gradient, output_gradient,
                                     linear->input, linear->group_offsets);
    else
        gemm_backward_weight(linear->device, linear->weight_gradient, output_gradient,
                             linear->input);
}
