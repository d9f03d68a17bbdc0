/* Cross-entropy. A block takes a token, and each kernel reads its logits once. */
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/vectorized.cuh"

#include <float.h>

namespace {

/* expf takes about twice the instructions, and at two bytes a logit the kernel would be
 * compute-bound. */
__device__ float fast_exp(float x) { return exp2f(x * static_cast<float>(M_LOG2E)); }

/* The online softmax of a row: the sum of exponentials is row_sum * exp(row_max). row_max is
 * initially finite, so that infinity is never subtracted from infinity. */
struct OnlineSoftmax {
    float row_max = -FLT_MAX, row_sum = 0;

    __device__ void update_row_max(float value) {
        row_sum *= fast_exp(row_max - value);
        row_max = value;
    }

    template <int N> __device__ void accumulate(FloatVector<N> exponents) {
        float new_max = row_max;
        for (float exponent : exponents.elements)
            new_max = fmaxf(new_max, exponent);
        update_row_max(new_max);
        row_sum += exponents.map([&](float x) { return fast_exp(x - row_max); }).sum();
    }

    __device__ float get_lse() const { return row_max + logf(row_sum); }
};

template <class F>
__global__ void logit_statistics_kernel(Tensor statistics, CrossEntropyParams in) {
    int64_t row = blockIdx.x;
    OnlineSoftmax softmax;
    for_each_strided<F>(in.logits.cols, [&](auto format, int64_t col) {
        softmax.accumulate(format.load(in.logits, row, col));
    });
    softmax.update_row_max(block_reduce(softmax.row_max, MaxOp()));
    softmax.row_sum = block_reduce(softmax.row_sum, SumOp());
    if (threadIdx.x > 0)
        return;
    int64_t target = get_element<int32_t>(in.targets, row) - in.first_id;
    bool is_local = target >= 0 && target < in.logits.cols;
    get_element<float>(statistics, row, 0) = softmax.get_lse();
    get_element<float>(statistics, row, 1) =
        is_local ? F::Scalar::load(in.logits, row, target)[0] : 0;
}

template <class F>
__global__ void cross_entropy_kernel(Tensor losses, CrossEntropyParams in, Tensor statistics,
                                     float scale) {
    int64_t row = blockIdx.x, id = get_element<int32_t>(in.targets, row);
    OnlineSoftmax softmax;
    float target_logit = 0;
    for (int64_t shard_row = row; shard_row < statistics.rows; shard_row += losses.rows) {
        softmax.accumulate(VectorFormat<float, 1>::load(statistics, shard_row, 0));
        target_logit += get_element<float>(statistics, shard_row, 1);
    }
    float lse = softmax.get_lse();
    if (threadIdx.x == 0)
        get_element<float>(losses, row) = id < 0 ? 0 : lse - target_logit;
    if (scale == 0)
        return;

    int64_t target = id - in.first_id;
    for_each_strided<F>(in.logits.cols, [&](auto format, int64_t col) {
        auto gradient = format.zeros();
        if (id >= 0)
            gradient = format.load(in.logits, row, col).map([&](float logit) {
                return fast_exp(logit - lse);
            });
        /* Indexing by target - col would move the vector from registers to memory. */
        if (target >= col && target < col + format.WIDTH)
            for (int i = 0; i < format.WIDTH; i++)
                gradient[i] -= col + i == target ? 1.0F : 0.0F;
        format.store(in.logits, row, col, gradient * scale);
    });
}

} // namespace

void cuda_compute_logit_statistics(Device *device, Tensor statistics, CrossEntropyParams logits) {
    visit_format({logits.logits}, [&](auto format) {
        using F = decltype(format);
        launch_per_row<F>(device, logit_statistics_kernel<F>, statistics.rows, logits.logits.cols,
                          statistics, logits);
    });
}

void cuda_compute_cross_entropy(Device *device, Tensor losses, CrossEntropyParams logits,
                                Tensor statistics, float scale) {
    visit_format({logits.logits}, [&](auto format) {
        using F = decltype(format);
        launch_per_row<F>(device, cross_entropy_kernel<F>, losses.rows, logits.logits.cols, losses,
                          logits, statistics, scale);
    });
}
