/* The online softmax across key blocks: merges one block's result into the running output. */
#pragma once

#include "kernels/cuda/cuda.cuh"

/* output = old_weight * (the output over earlier key blocks) + new_weight * (this block's
 * unnormalized output). `lse` is the log-sum-exp over both. */
struct SoftmaxMerge {
    float old_weight, new_weight, lse;
};

/* The block's probabilities are exp(score - row_max), and add up to row_sum, which is 0 if every
 * key is masked. old_weight is exactly 0 if old_lse is -infinity, and the old output must then not
 * be read. The Hopper kernels round differently: they use OnlineSoftmax::merge, in base 2. */
__device__ inline SoftmaxMerge compute_softmax_merge(float old_lse, float row_max, float row_sum) {
    bool has_old_keys = old_lse != -INFINITY;
    if (row_sum == 0)
        return {has_old_keys ? 1.0F : 0.0F, 0, old_lse};
    float merged_max = fmaxf(old_lse, row_max);
    float old_sum = expf(old_lse - merged_max), new_scale = expf(row_max - merged_max);
    float merged_sum = old_sum + new_scale * row_sum;
    return {has_old_keys ? old_sum / merged_sum : 0, new_scale / merged_sum,
            merged_max + logf(merged_sum)};
}
