/* RMSNorm. A block makes two passes over a row, and finds it in the cache the second time. A thread
 * has the same columns in both passes, so it reads back only what it wrote itself. */
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/vectorized.cuh"

namespace {

/* From each thread's part of the row's sum of squares. */
__device__ float compute_inverse_rms(float square_sum, RmsNormParams norm) {
    return 1 / sqrtf(block_reduce(square_sum, SumOp()) / static_cast<float>(norm.x.cols) +
                     norm.epsilon);
}

template <class F>
__global__ void rmsnorm_forward_kernel(Tensor normed, RmsNormParams norm, Tensor residual,
                                       Tensor delta) {
    int64_t row = blockIdx.x;
    float square_sum = 0;
    for_each_strided<F>(norm.x.cols, [&](auto format, int64_t col) {
        auto x = delta.data ? format.fp32().load(delta, row, col) : format.load(norm.x, row, col);
        if (residual.data)
            x = x + format.load(residual, row, col);
        if (delta.data)
            x = format.store(norm.x, row, col, x);
        square_sum += (x * x).sum();
    });
    float scale = compute_inverse_rms(square_sum, norm);
    for_each_strided<F>(norm.x.cols, [&](auto format, int64_t col) {
        auto weight = format.fp32().load(norm.weight, 0, col);
        format.store(normed, row, col, format.load(norm.x, row, col) * scale * weight);
    });
}

/* A block takes every gridDim.x-th row, and sums their dweight in its row of `partials`. */
template <class F>
__global__ void rmsnorm_backward_kernel(Tensor dx, Tensor partials, Tensor dnormed,
                                        RmsNormParams norm) {
    for (int64_t row = blockIdx.x; row < dx.rows; row += gridDim.x) {
        float square_sum = 0, dot = 0;
        for_each_strided<F>(dx.cols, [&](auto format, int64_t col) {
            auto dnormalized = format.load(dnormed, row, col) * format.load(norm.weight, 0, col);
            auto x = format.load_any(norm.x, row, col);
            square_sum += (x * x).sum();
            dot += (dnormalized * x).sum();
        });
        float scale = compute_inverse_rms(square_sum, norm);
        float projection = block_reduce(dot, SumOp()) * scale / static_cast<float>(dx.cols);
        for_each_strided<F>(dx.cols, [&](auto format, int64_t col) {
            auto partial =
                row == blockIdx.x ? format.zeros() : format.load(partials, blockIdx.x, col);
            auto gradient = format.load(dnormed, row, col);
            auto dnormalized = gradient * format.load(norm.weight, 0, col);
            auto normalized = format.load_any(norm.x, row, col) * scale;
            auto sum = format.load(dx, row, col) + (dnormalized - normalized * projection) * scale;
            format.store(dx, row, col, sum);
            if (norm.rounded_dx.data)
                format.store_any(norm.rounded_dx, row, col, sum);
            format.store(partials, blockIdx.x, col, partial + gradient * normalized);
        });
    }
}

} // namespace

void cuda_rmsnorm_forward(Device *device, Tensor normed, RmsNormParams norm, Tensor residual,
                          Tensor delta) {
    norm.weight = flatten_to_row(norm.weight);
    visit_format({norm.x, norm.weight, normed, residual, delta}, [&](auto format) {
        using F = decltype(format);
        launch_per_row<F>(device, rmsnorm_forward_kernel<F>, normed.rows, normed.cols, normed, norm,
                          residual, delta);
    });
}

void cuda_rmsnorm_backward(Device *device, Tensor dx, Tensor dweight, Tensor dnormed,
                           RmsNormParams norm) {
    Tensor partials = get_partial_sum_buffer(device, dx.rows, dx.cols);
    norm.weight = flatten_to_row(norm.weight);
    dispatch_format_as<float>(
        {dx, dnormed, norm.x, norm.weight, norm.rounded_dx}, [&](auto format) {
            using F = decltype(format);
            launch_per_row<F>(device, rmsnorm_backward_kernel<F>, partials.rows, dx.cols, dx,
                              partials, dnormed, norm);
        });
    add_partial_sums(device, dweight, partials);
}
