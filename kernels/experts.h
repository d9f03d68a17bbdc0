/* The kernels of a mixture-of-experts layer. The conventions of kernels.h apply.
 *
 * Each of n tokens is assigned to k of E experts. The n k assignments become rows that are sorted
 * by expert, so that each expert multiplies one contiguous row range. A forward pass calls
 * select_top_k_experts, sort_assignments, permute_tokens, grouped_gemm_forward and
 * unpermute_tokens. */
#pragma once

#include "kernels/device.h"

constexpr int MAX_EXPERTS = 1024;
constexpr int MAX_TOP_K = 32;

/* All contiguous. For a padding token, expert_indices and permuted_indices are -1, and weights
 * 0. */
typedef struct {
    Tensor sequence_indices; /* (n, 1) int32: ascending; -1 for padding, which comes last */
    Tensor scores;           /* (n, E) fp32 */
    Tensor expert_indices;   /* (n, k) int32 */
    Tensor weights;          /* (n, k) fp32 */
    Tensor permuted_indices; /* (n, k) int32: each assignment's row in the sorted tensor */
    bool sigmoid;            /* else softmax */
    bool renormalize;
} Routing;

/* scores: the router's logits on entry, their softmax or sigmoid on return. expert_indices = the k
 * experts with the highest score plus the optional bias (E, 1) fp32, in descending order. Ties go
 * to the lower index. A token gets k distinct experts even if its scores are NaN. */
void select_top_k_experts(Device *device, Routing routing, Tensor bias);

/* From scores and expert_indices:
 *   weights = the selected scores; with `renormalize`, divided by their sum (plus 1e-20)
 *   permuted_indices = the stable sort of the assignments by expert
 *   offsets (E + 1, 1) int32 = each expert's first sorted row, then the last expert's end
 *   counts (sequence_count, E) contiguous fp32 = each sequence's assignments to each expert */
void sort_assignments(Device *device, Routing routing, Tensor offsets, Tensor counts);

/* sorted[permuted_indices[i, j]] = weights[i, j] x[i], for sorted (n k, width) A and x (n, width)
 * A. Unassigned rows are not written. `weights` is optional, and defaults to 1. */
void permute_tokens(Device *device, Tensor sorted, Tensor x, Tensor permuted_indices,
                    Tensor weights);

/* out[i] += the sum over j of weights[i, j] sorted[permuted_indices[i, j]], for out (n, width) fp32
 * and sorted (n k, width) A. `weights` is optional, and defaults to 1. */
void unpermute_tokens(Device *device, Tensor out, Tensor sorted, Tensor permuted_indices,
                      Tensor weights);

/* A token's load-balancing loss is E sum(fraction * p), over the experts. `fraction` is its
 * sequence's row of `counts`, divided by that row's sum. p is its scores; sigmoids are first
 * divided by their sum (plus 1e-20). */
typedef struct {
    Tensor losses; /* (n, 1) fp32 =; 0 for padding */
    Tensor counts; /* (sequence_count, E) contiguous fp32 */
    float scale;   /* the weight of each of `losses` in the training loss */
} BalanceLossParams;

/* routing.scores = the gradient of the logits, from the weights and the balancing loss; zero for
 * padding. dlog_weights (n k, 1) fp32 is the gradient of the weights' logarithms, in sorted order:
 * at each permuted index, the assignment's weight times that weight's gradient. */
void routing_backward(Device *device, Routing routing, Tensor dlog_weights,
                      BalanceLossParams balance);

/* The three GEMMs of kernels.h's linear layer, for G groups in one call. weight (G out, in)
 * concatenates the groups' weights, and must not be empty. Group g has the rows [offsets[g],
 * offsets[g + 1]), possibly none. offsets (G + 1, 1) int32 starts at 0 and is on the device. Rows
 * after the last group are neither read nor written. */
void grouped_gemm_forward(Device *device, Tensor y, Tensor x, Tensor weight, Tensor offsets);
void grouped_gemm_backward_input(Device *device, Tensor dx, Tensor dy, Tensor weight,
                                 Tensor offsets);
void grouped_gemm_backward_weight(Device *device, Tensor dweight, Tensor dy, Tensor x,
                                  Tensor offsets);
