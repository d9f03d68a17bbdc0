/* The router's scores and top-k selection, and the gradient of its logits. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/scalar_math.h"

#include <math.h>
#include <string.h>

INLINE float sum_values(const float *values, int64_t count) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; i++)
        total += values[i];
    return total;
}

INLINE void apply_sigmoid(float *scores, int64_t expert_count) {
#pragma omp simd
    for (int64_t i = 0; i < expert_count; i++)
        scores[i] = compute_sigmoid(scores[i]);
}

INLINE void apply_softmax(float *scores, int64_t expert_count) {
    float max_value = -INFINITY;
#pragma omp simd reduction(max : max_value)
    for (int64_t i = 0; i < expert_count; i++)
        max_value = scores[i] > max_value ? scores[i] : max_value;
#pragma omp simd
    for (int64_t i = 0; i < expert_count; i++)
        scores[i] = compute_exp(scores[i] - max_value);
    float total = sum_values(scores, expert_count);
#pragma omp simd
    for (int64_t i = 0; i < expert_count; i++)
        scores[i] /= total;
}

/* An insertion sort that keeps only the top k. NaN ranks lowest. */
INLINE void select_top_k(int32_t *expert_indices, int64_t k, const float *scores, const float *bias,
                         int64_t expert_count) {
    float top_scores[MAX_TOP_K];
    for (int32_t expert = 0; expert < expert_count; expert++) {
        float biased_score = scores[expert] + (bias ? bias[expert] : 0);
        biased_score = isnan(biased_score) ? -INFINITY : biased_score;
        int64_t index = expert < k ? expert : k;
        for (; index > 0 && biased_score > top_scores[index - 1]; index--)
            if (index < k) {
                top_scores[index] = top_scores[index - 1];
                expert_indices[index] = expert_indices[index - 1];
            }
        if (index < k) {
            top_scores[index] = biased_score;
            expert_indices[index] = expert;
        }
    }
}

typedef struct {
    Routing routing;
    const float *bias;
} TopKArgs;

INLINE void top_k_range(const TopKArgs *args, ThreadRange range) {
    const Routing *routing = &args->routing;
    const int32_t *sequence_indices = routing->sequence_indices.data;
    int64_t expert_count = routing->scores.cols, k = routing->expert_indices.cols;
    for (int64_t token = range.first; token < range.end; token++) {
        float *scores = get_row_address(routing->scores, token);
        int32_t *expert_indices = get_row_address(routing->expert_indices, token);
        if (routing->sigmoid)
            apply_sigmoid(scores, expert_count);
        else
            apply_softmax(scores, expert_count);
        if (sequence_indices[token] >= 0)
            select_top_k(expert_indices, k, scores, args->bias, expert_count);
        else
            for (int64_t assignment = 0; assignment < k; assignment++)
                expert_indices[assignment] = -1;
    }
}
DEFINE_LOOP(top_k_loop, top_k_range);

void cpu_select_top_k_experts(Device *device, Routing routing, Tensor bias) {
    run_parallel_for(device, top_k_loop, &(TopKArgs){routing, bias.data},
                     get_row_loop_cost(routing.scores));
}

typedef struct {
    Routing routing;
    const float *dlog_weights;
    BalanceLossParams balance;
} RoutingBackwardArgs;

/* dlog_scores = the balancing loss's gradient, whose elements sum to zero. Returns the loss. */
INLINE float balance_backward(float *dlog_scores, const float *scores, const float *counts,
                              const RoutingBackwardArgs *args) {
    int64_t expert_count = args->routing.scores.cols;
    float probability_scale =
        args->routing.sigmoid ? 1 / (sum_values(scores, expert_count) + SCORE_EPSILON) : 1;
    float load_scale = (float)expert_count / sum_values(counts, expert_count);
    float scale = args->balance.scale;
    float loss = compute_dot(counts, scores, FP32, expert_count) * load_scale * probability_scale;
#pragma omp simd
    for (int64_t i = 0; i < expert_count; i++)
        dlog_scores[i] = scale * scores[i] * probability_scale * (counts[i] * load_scale - loss);
    return loss;
}

/* dlog_scores += the gradient through the token's weights. Returns the sum of what it adds. */
INLINE float weights_backward(float *dlog_scores, int64_t token, const RoutingBackwardArgs *args) {
    const Routing *routing = &args->routing;
    const int32_t *expert_indices = get_row_address(routing->expert_indices, token);
    const int32_t *permuted_indices = get_row_address(routing->permuted_indices, token);
    const float *weights = get_row_address(routing->weights, token);
    float denominator_gradient = 0, total = 0;
    for (int64_t assignment = 0; routing->renormalize && assignment < routing->expert_indices.cols;
         assignment++)
        denominator_gradient += args->dlog_weights[permuted_indices[assignment]];
    for (int64_t assignment = 0; assignment < routing->expert_indices.cols; assignment++) {
        float gradient = args->dlog_weights[permuted_indices[assignment]] -
                         weights[assignment] * denominator_gradient;
        dlog_scores[expert_indices[assignment]] += gradient;
        total += gradient;
    }
    return total;
}

/* Works with the gradient of the scores' logarithms, so that it never divides by a score. */
INLINE void routing_backward_range(const RoutingBackwardArgs *args, ThreadRange range) {
    const int32_t *sequence_indices = args->routing.sequence_indices.data;
    int64_t expert_count = args->routing.scores.cols;
    float *losses = args->balance.losses.data, *dlog_scores = range.scratch;
    bool uses_sigmoid = args->routing.sigmoid;
    for (int64_t token = range.first; token < range.end; token++) {
        float *scores = get_row_address(args->routing.scores, token);
        if (sequence_indices[token] < 0) {
            losses[token] = 0;
            memset(scores, 0, (size_t)expert_count * sizeof(float));
            continue;
        }
        const float *counts = get_row_address(args->balance.counts, sequence_indices[token]);
        losses[token] = balance_backward(dlog_scores, scores, counts, args);
        float total = weights_backward(dlog_scores, token, args);
#pragma omp simd
        for (int64_t i = 0; i < expert_count; i++)
            scores[i] = dlog_scores[i] - scores[i] * (uses_sigmoid ? dlog_scores[i] : total);
    }
}
DEFINE_LOOP(routing_backward_loop, routing_backward_range);

void cpu_routing_backward(Device *device, Routing routing, Tensor dlog_weights,
                          BalanceLossParams balance) {
    RoutingBackwardArgs args = {routing, dlog_weights.data, balance};
    run_parallel_for(device, routing_backward_loop, &args, get_row_loop_cost(routing.scores));
}
