/* Checks the arguments of the kernels in heads.h, and skips empty calls. */
#include "kernels/checks.h"

void bias_forward(Device *device, Tensor x, Tensor bias) {
    REQUIRE(is_contiguous_with_shape(bias, FP32, x.cols, 1));
    Tensor broadcast_bias = {bias.data, FP32, x.rows, x.cols, .stride = 0};
    add_tensors(device, x, x, broadcast_bias);
}

void sum_rows(Device *device, Tensor total, Tensor x) {
    REQUIRE(is_floating_point(x) && is_contiguous_with_shape(total, FP32, x.cols, 1));
    if (is_nonempty(x))
        device->kernels->sum_rows(device, total, x);
}

static void check_head_norm(RmsNormParams norm) {
    int64_t head_dim = norm.weight.rows;
    REQUIRE(is_contiguous_with_shape(norm.weight, FP32, head_dim, 1) && head_dim > 0 &&
            head_dim <= MAX_HEAD_DIM);
    REQUIRE(is_floating_point(norm.x) && norm.x.cols % head_dim == 0);
}

void head_norm_forward(Device *device, Tensor normed, RmsNormParams norm) {
    check_head_norm(norm);
    REQUIRE(has_same_shape(normed, norm.x));
    if (is_nonempty(normed))
        device->kernels->head_norm_forward(device, normed, norm);
}

void head_norm_backward(Device *device, Tensor dx, Tensor dweight, RmsNormParams norm) {
    check_head_norm(norm);
    REQUIRE(has_same_shape_in_fp32(dx, norm.x) &&
            is_contiguous_with_shape(dweight, FP32, norm.weight.rows, 1));
    if (is_nonempty(dx))
        device->kernels->head_norm_backward(device, dx, dweight, norm);
}
