/* Checks the arguments of the kernels in kernels.h for every backend, and skips empty calls. */
#include "kernels/checks.h"

#include <math.h>

void fill_tensor(Device *device, Tensor out, float value) {
    REQUIRE(out.type != INT32);
    if (is_nonempty(out))
        device->kernels->fill_tensor(device, out, value);
}

void copy_tensor(Device *device, Tensor out, Tensor in) {
    REQUIRE(is_floating_point(out) && is_floating_point(in) && out.rows == in.rows &&
            out.cols == in.cols);
    if (is_nonempty(out))
        device->kernels->add_tensors(device, out, in, (Tensor){});
}

void add_tensors(Device *device, Tensor out, Tensor a, Tensor b) {
    REQUIRE(is_floating_point(out) && is_floating_point(a) && is_floating_point(b));
    REQUIRE(has_type_and_shape(a, a.type, out.rows, out.cols) &&
            has_type_and_shape(b, b.type, out.rows, out.cols));
    if (is_nonempty(out))
        device->kernels->add_tensors(device, out, a, b);
}

void gather_rows(Device *device, Tensor out, Tensor in, Tensor indices) {
    REQUIRE(is_floating_point(in) && has_type_and_shape(out, in.type, out.rows, in.cols));
    REQUIRE(is_contiguous_with_shape(indices, INT32, out.rows, 1));
    if (is_nonempty(out))
        device->kernels->gather_rows(device, out, in, indices);
}

void scatter_add_rows(Device *device, Tensor out, Tensor in, Tensor indices) {
    REQUIRE(out.type == FP32 && has_type_and_shape(in, FP32, in.rows, out.cols));
    REQUIRE(is_contiguous_with_shape(indices, INT32, in.rows, 1));
    if (is_nonempty(in))
        device->kernels->scatter_add_rows(device, out, in, indices);
}

static void run_reduction(Device *device, Tensor total, Tensor x, bool squares) {
    REQUIRE(has_type_and_shape(total, FP64, 1, 1) &&
            is_contiguous_with_shape(x, FP32, x.rows, x.cols));
    if (is_nonempty(x))
        device->kernels->reduce_sum(device, total, x, squares);
}

void reduce_sum(Device *device, Tensor total, Tensor x) { run_reduction(device, total, x, false); }

void sum_squares(Device *device, Tensor total, Tensor x) { run_reduction(device, total, x, true); }

static void run_gemm(Device *device, Gemm gemm) {
    if (check_gemm(gemm) > 0 && is_nonempty(gemm.c))
        device->kernels->gemm(device, gemm);
    else if (!gemm.accumulate)
        fill_tensor(device, gemm.c, 0);
}

void gemm_forward(Device *device, Tensor y, Tensor x, Tensor weight) {
    run_gemm(device, (Gemm){.c = y, .a = x, .b = weight, .transpose_b = true});
}

void gemm_backward_input(Device *device, Tensor dx, Tensor dy, Tensor weight) {
    run_gemm(device, (Gemm){.c = dx, .a = dy, .b = weight});
}

void gemm_backward_weight(Device *device, Tensor dweight, Tensor dy, Tensor x) {
    run_gemm(device,
             (Gemm){.c = dweight, .a = dy, .b = x, .transpose_a = true, .accumulate = true});
}

void embedding_forward(Device *device, Tensor out, Tensor table, Tensor ids, int64_t first_id) {
    REQUIRE(is_floating_point(table) && has_type_and_shape(out, FP32, out.rows, table.cols));
    REQUIRE(is_contiguous_with_shape(ids, INT32, out.rows, 1));
    if (is_nonempty(out))
        device->kernels->embedding_forward(device, out, table, ids, first_id);
}

void embedding_backward(Device *device, Tensor dtable, Tensor dout, Tensor ids, Tensor order,
                        int64_t first_id) {
    REQUIRE(dtable.type == FP32 && has_type_and_shape(dout, FP32, dout.rows, dtable.cols));
    REQUIRE(is_contiguous_with_shape(ids, INT32, dout.rows, 1) &&
            is_contiguous_with_shape(order, INT32, dout.rows, 1));
    if (is_nonempty(dout))
        device->kernels->embedding_backward(device, dtable, dout, ids, order, first_id);
}

static void check_norm(RmsNormParams norm) {
    REQUIRE(is_floating_point(norm.x) &&
            is_contiguous_with_shape(norm.weight, FP32, norm.x.cols, 1));
}

void rmsnorm_forward(Device *device, Tensor normed, RmsNormParams norm, Tensor residual,
                     Tensor delta) {
    check_norm(norm);
    REQUIRE(has_same_shape(normed, norm.x));
    REQUIRE(!delta.data || has_same_shape_in_fp32(delta, norm.x));
    REQUIRE(!residual.data || (delta.data && has_same_shape(residual, norm.x)));
    if (is_nonempty(normed))
        device->kernels->rmsnorm_forward(device, normed, norm, residual, delta);
}

void rmsnorm_backward(Device *device, Tensor dx, Tensor dweight, Tensor dnormed,
                      RmsNormParams norm) {
    check_norm(norm);
    REQUIRE(has_same_shape_in_fp32(dx, norm.x) && has_same_shape_in_fp32(dnormed, norm.x));
    REQUIRE(is_contiguous_with_shape(dweight, FP32, norm.x.cols, 1));
    REQUIRE(!norm.rounded_dx.data || has_same_shape(norm.rounded_dx, norm.x));
    if (is_nonempty(dx))
        device->kernels->rmsnorm_backward(device, dx, dweight, dnormed, norm);
}

void compute_rope_cos_sin(Device *device, Tensor rope_cos_sin, Tensor positions, Tensor frequencies,
                          float scale) {
    REQUIRE(is_contiguous_with_shape(frequencies, FP64, 1, frequencies.cols));
    REQUIRE(is_contiguous_with_shape(positions, INT32, rope_cos_sin.rows, 1));
    REQUIRE(has_type_and_shape(rope_cos_sin, FP32, rope_cos_sin.rows, 2 * frequencies.cols));
    if (is_nonempty(rope_cos_sin))
        device->kernels->compute_rope_cos_sin(device, rope_cos_sin, positions, frequencies, scale);
}

static void run_rope(Device *device, Tensor out, Tensor x, Tensor rope_cos_sin, float sign) {
    REQUIRE(is_floating_point(out) && (has_same_shape(x, out) || has_same_shape_in_fp32(x, out)));
    REQUIRE(has_type_and_shape(rope_cos_sin, FP32, x.rows, rope_cos_sin.cols));
    REQUIRE(rope_cos_sin.cols > 0 && rope_cos_sin.cols % 2 == 0 && x.cols % rope_cos_sin.cols == 0);
    if (is_nonempty(x))
        device->kernels->apply_rope(device, out, x, rope_cos_sin, sign);
}

void rope_forward(Device *device, Tensor x, Tensor rope_cos_sin) {
    run_rope(device, x, x, rope_cos_sin, 1);
}

void rope_backward(Device *device, Tensor dx, Tensor dy, Tensor rope_cos_sin) {
    run_rope(device, dx, dy, rope_cos_sin, -1);
}

static void check_swiglu(Tensor hidden, Tensor gate_up) {
    REQUIRE(is_floating_point(hidden) &&
            has_type_and_shape(gate_up, hidden.type, hidden.rows, 2 * hidden.cols));
}

void swiglu_forward(Device *device, Tensor hidden, Tensor gate_up) {
    check_swiglu(hidden, gate_up);
    if (is_nonempty(hidden))
        device->kernels->swiglu_forward(device, hidden, gate_up);
}

void swiglu_backward(Device *device, Tensor hidden, Tensor gate_up) {
    check_swiglu(hidden, gate_up);
    if (is_nonempty(hidden))
        device->kernels->swiglu_backward(device, hidden, gate_up);
}

static int64_t check_logits(CrossEntropyParams logits) {
    REQUIRE(is_floating_point(logits.logits) && logits.logits.cols > 0);
    REQUIRE(is_contiguous_with_shape(logits.targets, INT32, logits.logits.rows, 1));
    return logits.logits.rows;
}

void compute_logit_statistics(Device *device, Tensor statistics, CrossEntropyParams logits) {
    int64_t token_count = check_logits(logits);
    REQUIRE(is_contiguous_with_shape(statistics, FP32, token_count, 2));
    if (token_count > 0)
        device->kernels->compute_logit_statistics(device, statistics, logits);
}

void compute_cross_entropy(Device *device, Tensor losses, CrossEntropyParams logits,
                           Tensor statistics, float scale) {
    int64_t token_count = check_logits(logits);
    if (token_count == 0)
        return;
    REQUIRE(is_contiguous_with_shape(losses, FP32, token_count, 1) &&
            is_contiguous_with_shape(statistics, FP32, statistics.rows, 2));
    REQUIRE(statistics.rows > 0 && statistics.rows % token_count == 0);
    device->kernels->compute_cross_entropy(device, losses, logits, statistics, scale);
}

static int64_t check_attention_params(AttentionParams a) {
    REQUIRE(a.head_dim > 0 && a.head_dim % 2 == 0 && a.head_dim <= MAX_HEAD_DIM);
    REQUIRE(a.scale > 0 && isfinite(a.scale));
    REQUIRE(is_floating_point(a.q) && a.k.type == a.q.type && has_same_shape(a.v, a.k));
    REQUIRE(a.k.cols > 0 && a.k.cols % a.head_dim == 0 && a.q.cols % a.k.cols == 0);
    REQUIRE(is_contiguous_with_shape(a.key_ranges, INT32, a.q.rows, 2));
    return a.q.cols / a.head_dim;
}

static void merge_empty_block(Device *device, AttentionOutput output) {
    if (output.is_first) {
        fill_tensor(device, output.lse, -INFINITY);
        fill_tensor(device, output.out.data ? output.out : output.partial, 0);
    } else if (output.out.data) {
        copy_tensor(device, output.out, output.partial);
    }
}

void attention_forward(Device *device, AttentionOutput output, AttentionParams attention) {
    int64_t head_count = check_attention_params(attention);
    REQUIRE(is_contiguous_with_shape(output.lse, FP32, attention.q.rows, head_count));
    if (!is_nonempty(attention.q))
        return;
    REQUIRE(!output.out.data || has_same_shape(output.out, attention.q));
    REQUIRE(output.partial.data || (output.is_first && output.out.data));
    REQUIRE(!output.partial.data || has_same_shape_in_fp32(output.partial, attention.q));
    if (output.out.data == output.partial.data) {
        REQUIRE(output.out.type == FP32 && output.out.stride == output.partial.stride);
        output.out = (Tensor){};
    }
    if (is_nonempty(attention.k))
        device->kernels->attention_forward(device, output, attention);
    else
        merge_empty_block(device, output);
}

void compute_rowwise_dot(Device *device, Tensor result, Tensor dout, Tensor out) {
    REQUIRE(is_floating_point(out) && has_same_shape(dout, out) &&
            is_contiguous_with_shape(result, FP32, out.rows, result.cols));
    REQUIRE(result.cols > 0 && out.cols % result.cols == 0);
    if (is_nonempty(out))
        device->kernels->compute_rowwise_dot(device, result, dout, out);
}

void attention_backward(Device *device, AttentionGradients gradients, AttentionParams attention) {
    int64_t head_count = check_attention_params(attention);
    REQUIRE(has_same_shape_in_fp32(gradients.dq, attention.q) &&
            has_same_shape(gradients.dout, attention.q));
    REQUIRE(has_same_shape_in_fp32(gradients.dk, attention.k) &&
            has_same_shape_in_fp32(gradients.dv, attention.v));
    REQUIRE(is_contiguous_with_shape(gradients.lse, FP32, attention.q.rows, head_count));
    REQUIRE(is_contiguous_with_shape(gradients.softmax_delta, FP32, attention.q.rows, head_count));
    if (is_nonempty(attention.q) && is_nonempty(attention.k))
        device->kernels->attention_backward(device, gradients, attention);
}

void apply_weight_update(Device *device, WeightUpdate update) {
    int64_t rows = update.weight.rows, cols = update.weight.cols;
    REQUIRE(is_contiguous_with_shape(update.weight, FP32, rows, cols));
    REQUIRE(is_contiguous_with_shape(update.gradient, FP32, rows, cols));
    for (int i = 0; i < get_update_state_count(update.rule); i++)
        REQUIRE(is_contiguous_with_shape(update.states[i], FP32, rows, cols));
    REQUIRE(!update.bf16_weight.data ||
            is_contiguous_with_shape(update.bf16_weight, BF16, rows, cols));
    if (is_nonempty(update.weight))
        device->kernels->apply_weight_update(device, update);
}
