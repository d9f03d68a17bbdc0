/* The online softmax of a lane's two rows of wgmma accumulators, in base 2. */
#pragma once

#include "kernels/cuda/cuda.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/softmax_merge.cuh"

/* A lane's scores against one key tile. Element i is in row i / 2 % 2. */
constexpr int SCORE_COUNT = KEY_TILE_ROWS / 2;
using Scores = float[SCORE_COUNT];

struct OnlineSoftmax {
    /* row_max moves only when a score exceeds it by more than this, so the output is seldom
     * rescaled. Probabilities are then at most 2^8, and lose no precision. */
    static constexpr float RESCALE_THRESHOLD = 8;

    float row_max[2] = {-1e30F, -1e30F}; /* finite, so that a fully masked row gives no NaN */
    float row_sum[2] = {0, 0};           /* over this lane's columns only */
    float correction[2] = {1, 1};

    static __device__ __forceinline__ float compute_row_max(const Scores &scores, int r) {
        float even = scores[2 * r], odd = scores[2 * r + 1];
#pragma unroll
        for (int j = 1; j < SCORE_COUNT / 4; j++) {
            even = fmaxf(even, scores[4 * j + 2 * r]);
            odd = fmaxf(odd, scores[4 * j + 2 * r + 1]);
        }
        float value = fmaxf(even, odd);
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
        return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
    }

    /* Replaces scores by probabilities. Returns whether the warp must call rescale. */
    __device__ __forceinline__ bool update(Scores &scores, float scale_log2) {
        bool is_any_exceeded = false;
#pragma unroll
        for (int r = 0; r < 2; r++) { /* each row decides alone, so documents stay independent */
            float tile_max = compute_row_max(scores, r) * scale_log2;
            bool is_exceeded = tile_max > row_max[r] + RESCALE_THRESHOLD;
            float new_max = is_exceeded ? tile_max : row_max[r];
            correction[r] = exp2_approx(row_max[r] - new_max);
            row_max[r] = new_max;
            row_sum[r] *= correction[r];
            is_any_exceeded |= is_exceeded;
        }
#pragma unroll
        for (int i = 0; i < SCORE_COUNT; i++) {
            scores[i] = exp2_approx(fmaf(scores[i], scale_log2, -row_max[i / 2 % 2]));
            row_sum[i / 2 % 2] += scores[i];
        }
        return __any_sync(ALL_LANES, is_any_exceeded);
    }

    template <int COUNT> __device__ __forceinline__ void rescale(float (&output)[COUNT]) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            output[i] *= correction[i / 2 % 2];
    }

    /* For row r, whose earlier key blocks have the natural log-sum-exp old_lse. A row that has seen
     * no key gets weights of 0. NaN in the scores reaches both the output and lse. */
    __device__ __forceinline__ SoftmaxMerge merge(int r, float old_lse) const {
        float sum = row_sum[r];
        sum += __shfl_xor_sync(ALL_LANES, sum, 1);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2);
        if (sum == 0)
            return {old_lse == -INFINITY ? 0.0F : 1.0F, 0, old_lse};
        float old_log2 = old_lse * float(M_LOG2E), shift = fmaxf(old_log2, row_max[r]);
        float old_sum = exp2_approx(old_log2 - shift), new_scale = exp2_approx(row_max[r] - shift);
        float merged_sum = old_sum + new_scale * sum, inverse = __fdividef(1, merged_sum);
        return {old_sum * inverse, new_scale * inverse,
                (shift + __log2f(merged_sum)) * float(M_LN2)};
    }
};
