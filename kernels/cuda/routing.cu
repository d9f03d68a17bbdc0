/* A router's scores and top-k selection, and the gradient of its logits. A warp takes a token, and
 * a lane reads and writes the scores of only every WARP-th expert. */
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/vectorized.cuh"

namespace {

static_assert(MAX_TOP_K <= WARP, "a lane takes at most one assignment");
static_assert(MAX_EXPERTS <= 32 * WARP, "a lane's experts are the bits of a word");

template <class Function>
__device__ void for_each_lane_expert(const Routing &routing, Function function) {
    for (int expert = get_lane_index(); expert < routing.scores.cols; expert += WARP)
        function(expert);
}

template <class Term> __device__ float sum_over_experts(const Routing &routing, Term term) {
    float total = 0;
    for_each_lane_expert(routing, [&](int expert) { total += term(expert); });
    return reduce_across_lanes<WARP>(total, SumOp());
}

__device__ void compute_scores(float *scores, const Routing &routing) {
    if (routing.sigmoid)
        return for_each_lane_expert(routing,
                                    [&](int i) { scores[i] = 1 / (1 + expf(-scores[i])); });
    float max_logit = -INFINITY;
    for_each_lane_expert(routing, [&](int i) { max_logit = fmaxf(max_logit, scores[i]); });
    max_logit = reduce_across_lanes<WARP>(max_logit, MaxOp());
    float total = sum_over_experts(routing, [&](int i) { return expf(scores[i] - max_logit); });
    for_each_lane_expert(routing, [&](int i) { scores[i] = expf(scores[i] - max_logit) / total; });
}

/* Returns the best expert that is not yet selected, and sets its bit in its lane's `selected_mask`.
 * NaN counts as the lowest score, and the lowest index wins a tie. */
__device__ int select_next_expert(uint32_t &selected_mask, const float *scores, Tensor bias,
                                  const Routing &routing) {
    constexpr int NONE = MAX_EXPERTS;
    float best_score = -INFINITY;
    int best = NONE;
    for_each_lane_expert(routing, [&](int i) {
        float biased_score =
            fmaxf(scores[i] + (bias.data ? get_element<float>(bias, 0, i) : 0), -INFINITY);
        if (!(selected_mask >> (i / WARP) & 1) && (best == NONE || biased_score > best_score)) {
            best_score = biased_score;
            best = i;
        }
    });
    bool has_best_score = reduce_across_lanes<WARP>(best_score, MaxOp()) == best_score;
    best = reduce_across_lanes<WARP>(has_best_score ? best : NONE,
                                     [](int a, int b) { return min(a, b); });
    if (best % WARP == get_lane_index())
        selected_mask |= 1U << (best / WARP);
    return best;
}

__global__ void select_top_k_kernel(Routing routing, Tensor bias) {
    int64_t token = get_global_thread_index() / WARP;
    if (token >= routing.sequence_indices.rows)
        return;
    float *scores = &get_element<float>(routing.scores, token);
    compute_scores(scores, routing);
    bool is_valid = get_element<int32_t>(routing.sequence_indices, token) >= 0;
    uint32_t selected_mask = 0;
    for (int assignment = 0; assignment < routing.expert_indices.cols; assignment++) {
        int expert = is_valid ? select_next_expert(selected_mask, scores, bias, routing) : -1;
        if (get_lane_index() == 0)
            get_element<int32_t>(routing.expert_indices, token, assignment) = expert;
    }
}

/* The gradient of the log-score of this lane's assignment, through its routing weight. 0 for a lane
 * without an assignment. */
__device__ float weight_backward(const Routing &routing, Tensor dlog_weights, int64_t token) {
    int assignment = get_lane_index();
    float gradient = 0, weight = 0;
    if (assignment < routing.expert_indices.cols) {
        gradient = get_element<float>(
            dlog_weights, get_element<int32_t>(routing.permuted_indices, token, assignment));
        weight = get_element<float>(routing.weights, token, assignment);
    }
    return routing.renormalize ? gradient - weight * reduce_across_lanes<WARP>(gradient, SumOp())
                               : gradient;
}

/* Differentiates through the log-scores, so that it never divides by a score. The balancing loss's
 * part of their gradient adds up to zero. */
__global__ void routing_backward_kernel(Routing routing, Tensor dlog_weights,
                                        BalanceLossParams balance) {
    int64_t token = get_global_thread_index() / WARP;
    if (token >= routing.sequence_indices.rows)
        return;
    float *scores = &get_element<float>(routing.scores, token), loss = 0;
    int row = get_element<int32_t>(routing.sequence_indices, token);
    if (row < 0) {
        for_each_lane_expert(routing, [&](int i) { scores[i] = 0; });
    } else {
        const float *counts = &get_element<float>(balance.counts, row);
        float total_score = sum_over_experts(routing, [&](int i) { return scores[i]; });
        float probability_scale = routing.sigmoid ? 1 / (total_score + SCORE_EPSILON) : 1;
        float load_scale = static_cast<float>(routing.scores.cols) /
                           sum_over_experts(routing, [&](int i) { return counts[i]; });
        loss = sum_over_experts(routing, [&](int i) { return counts[i] * scores[i]; }) *
               load_scale * probability_scale;

        float assignment_gradient = weight_backward(routing, dlog_weights, token);
        float total = reduce_across_lanes<WARP>(assignment_gradient, SumOp());
        for (int first = 0; first < routing.scores.cols; first += WARP) {
            int i = first + get_lane_index();
            float dlog_score = 0;
            for (int assignment = 0; assignment < routing.expert_indices.cols; assignment++) {
                float gradient = __shfl_sync(ALL_LANES, assignment_gradient, assignment);
                dlog_score += get_element<int32_t>(routing.expert_indices, token, assignment) == i
                                  ? gradient
                                  : 0;
            }
            if (i < routing.scores.cols) {
                dlog_score +=
                    balance.scale * scores[i] * probability_scale * (counts[i] * load_scale - loss);
                scores[i] = dlog_score - scores[i] * (routing.sigmoid ? dlog_score : total);
            }
        }
    }
    if (get_lane_index() == 0)
        get_element<float>(balance.losses, token) = loss;
}

} // namespace

void cuda_select_top_k_experts(Device *device, Routing routing, Tensor bias) {
    launch_per_item<WARP>(device, select_top_k_kernel, routing.sequence_indices.rows, routing,
                          bias);
}

void cuda_routing_backward(Device *device, Routing routing, Tensor dlog_weights,
                           BalanceLossParams balance) {
    launch_per_item<WARP>(device, routing_backward_kernel, routing.sequence_indices.rows, routing,
                          dlog_weights, balance);
}
