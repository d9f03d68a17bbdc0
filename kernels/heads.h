/* The kernels of `qkv_bias` and `qk_norm`, which act on attention's heads after the projection. The
 * conventions of kernels.h apply. */
#pragma once

#include "kernels/kernels.h"

/* x (n, width) A += bias (width, 1) fp32, in every row. */
void bias_forward(Device *device, Tensor x, Tensor bias);

/* total (width, 1) fp32 += the sum of the rows of x (n, width) A. That is a bias's gradient. */
void sum_rows(Device *device, Tensor total, Tensor x);

/* normed A = the RMSNorm of each head of norm.x (n, heads * head_dim), which it must not overlap.
 * norm.weight is (head_dim, 1), and head_dim is at most MAX_HEAD_DIM. */
void head_norm_forward(Device *device, Tensor normed, RmsNormParams norm);

/* dx fp32 enters as the gradient of `normed`, and leaves as that of norm.x.
 * dweight (head_dim, 1) fp32 +=. */
void head_norm_backward(Device *device, Tensor dx, Tensor dweight, RmsNormParams norm);
