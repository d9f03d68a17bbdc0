/* Checks the arguments of the kernels in experts.h, and skips empty calls. */
#include "kernels/checks.h"

static int64_t check_routing(Routing routing) {
    int64_t token_count = routing.sequence_indices.rows, expert_count = routing.scores.cols;
    int64_t k = routing.expert_indices.cols;
    REQUIRE(expert_count <= MAX_EXPERTS && k >= 1 && k <= min64(expert_count, MAX_TOP_K));
    REQUIRE(token_count * k <= INT32_MAX &&
            is_contiguous_with_shape(routing.sequence_indices, INT32, token_count, 1));
    REQUIRE(is_contiguous_with_shape(routing.scores, FP32, token_count, expert_count));
    REQUIRE(is_contiguous_with_shape(routing.expert_indices, INT32, token_count, k));
    REQUIRE(is_contiguous_with_shape(routing.weights, FP32, token_count, k));
    REQUIRE(is_contiguous_with_shape(routing.permuted_indices, INT32, token_count, k));
    return expert_count;
}

void select_top_k_experts(Device *device, Routing routing, Tensor bias) {
    int64_t expert_count = check_routing(routing);
    REQUIRE(!bias.data || is_contiguous_with_shape(bias, FP32, expert_count, 1));
    if (is_nonempty(routing.sequence_indices))
        device->kernels->select_top_k_experts(device, routing, bias);
}

void sort_assignments(Device *device, Routing routing, Tensor offsets, Tensor counts) {
    int64_t expert_count = check_routing(routing);
    REQUIRE(is_contiguous_with_shape(offsets, INT32, expert_count + 1, 1));
    REQUIRE(is_contiguous_with_shape(counts, FP32, counts.rows, expert_count));
    if (is_nonempty(routing.sequence_indices)) {
        REQUIRE(counts.rows > 0);
        device->kernels->sort_assignments(device, routing, offsets, counts);
    } else {
        /* fill_tensor takes no int32, but zero has the same bits in fp32. */
        fill_tensor(device, reinterpret_tensor(offsets, FP32, offsets.rows, 1), 0);
        fill_tensor(device, counts, 0);
    }
}

static void check_permutation(Tensor sorted, Tensor tokens, Tensor permuted_indices,
                              Tensor weights) {
    REQUIRE(is_contiguous_with_shape(permuted_indices, INT32, tokens.rows, permuted_indices.cols));
    REQUIRE(!weights.data ||
            is_contiguous_with_shape(weights, FP32, permuted_indices.rows, permuted_indices.cols));
    REQUIRE(
        is_floating_point(sorted) &&
        has_type_and_shape(sorted, sorted.type, get_element_count(permuted_indices), tokens.cols));
}

void permute_tokens(Device *device, Tensor sorted, Tensor x, Tensor permuted_indices,
                    Tensor weights) {
    check_permutation(sorted, x, permuted_indices, weights);
    REQUIRE(x.type == sorted.type);
    if (is_nonempty(sorted))
        device->kernels->permute_tokens(device, sorted, x, permuted_indices, weights);
}

void unpermute_tokens(Device *device, Tensor out, Tensor sorted, Tensor permuted_indices,
                      Tensor weights) {
    check_permutation(sorted, out, permuted_indices, weights);
    REQUIRE(out.type == FP32);
    if (is_nonempty(sorted))
        device->kernels->unpermute_tokens(device, out, sorted, permuted_indices, weights);
}

void routing_backward(Device *device, Routing routing, Tensor dlog_weights,
                      BalanceLossParams balance) {
    int64_t expert_count = check_routing(routing);
    REQUIRE(is_contiguous_with_shape(dlog_weights, FP32,
                                     get_element_count(routing.permuted_indices), 1));
    REQUIRE(is_contiguous_with_shape(balance.losses, FP32, routing.sequence_indices.rows, 1));
    REQUIRE(is_contiguous_with_shape(balance.counts, FP32, balance.counts.rows, expert_count));
    if (is_nonempty(routing.sequence_indices))
        device->kernels->routing_backward(device, routing, dlog_weights, balance);
}

static void grouped_gemm(Device *device, Gemm gemm, Tensor offsets) {
    int64_t group_count = offsets.rows - 1, rows = gemm.a.rows;
    Tensor weight = gemm.transpose_a ? gemm.c : gemm.b;
    REQUIRE(group_count > 0 && is_contiguous_with_shape(offsets, INT32, group_count + 1, 1));
    REQUIRE(is_nonempty(weight) && weight.rows % group_count == 0);
    REQUIRE((gemm.transpose_a ? gemm.b : gemm.c).rows == rows);
    if (check_gemm(get_group_gemm(gemm, group_count, 0, (Range){0, rows})) > 0 && rows > 0)
        device->kernels->grouped_gemm(device, gemm, offsets);
}

void grouped_gemm_forward(Device *device, Tensor y, Tensor x, Tensor weight, Tensor offsets) {
    grouped_gemm(device, (Gemm){.c = y, .a = x, .b = weight, .transpose_b = true}, offsets);
}

void grouped_gemm_backward_input(Device *device, Tensor dx, Tensor dy, Tensor weight,
                                 Tensor offsets) {
    grouped_gemm(device, (Gemm){.c = dx, .a = dy, .b = weight}, offsets);
}

void grouped_gemm_backward_weight(Device *device, Tensor dweight, Tensor dy, Tensor x,
                                  Tensor offsets) {
    Gemm gemm = {.c = dweight, .a = dy, .b = x, .transpose_a = true, .accumulate = true};
    grouped_gemm(device, gemm, offsets);
}
