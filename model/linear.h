/* A linear projection, dense or grouped by expert. Every GEMM of the model runs here. The two
 * gradients are separate calls, so that a caller orders them as its buffers require. All local. */
#pragma once

#include "model/weights.h"

/* One weight, bound to the input that it is applied to. */
typedef struct {
    Device *device;
    Tensor weight;          /* (group_count * output_dim, input_dim) */
    Tensor weight_gradient; /* fp32; absent in a forward pass or if the weight is not trainable */
    /* (n, input_dim). Must hold the forward pass's values during linear_backward_weight, whether
     * saved or recomputed; linear_backward_input does not read it. */
    Tensor input;
    Tensor group_offsets; /* (group_count + 1, 1) int32: each expert's first row; absent if dense */
} Linear;

Linear bind_linear(Device *device, UnitWeights weights, int weight_index, Tensor input);
Linear bind_grouped_linear(Device *device, UnitWeights weights, int weight_index, Tensor input,
                           Tensor group_offsets);

/* output (n, output_dim) = input weight^T. */
void linear_forward(const Linear *linear, Tensor output);

/* input_gradient (n, input_dim) = output_gradient weight. */
void linear_backward_input(const Linear *linear, Tensor input_gradient, Tensor output_gradient);

/* weight_gradient += output_gradient^T input. Does nothing if the weight is not trainable. */
void linear_backward_weight(const Linear *linear, Tensor output_gradient);
