/* RMSNorm of each head. A group of LANES_PER_HEAD threads makes two passes over a head, and a
 * thread has the same columns in both passes. */
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/vectorized.cuh"

namespace {

constexpr int GROUPS_PER_BLOCK = THREADS / LANES_PER_HEAD; /* in a block */

/* A head, counted through all the rows. One past the end is empty, because its threads must still
 * take part in the shuffles. */
struct Head {
    int64_t row, first_col, dim;

    __device__ Head(RmsNormParams norm, int64_t index) {
        int64_t heads = norm.x.cols / norm.weight.cols;
        row = index / heads;
        first_col = index % heads * norm.weight.cols;
        dim = row < norm.x.rows ? norm.weight.cols : 0;
    }

    /* Calls function(format, column in the row, column in the head) on this thread's vectors. */
    template <class F, class Function> __device__ void for_each_vector(Function function) const {
        for_each_strided<F>(dim, threadIdx.x % LANES_PER_HEAD, LANES_PER_HEAD,
                            [&](auto format, int64_t i) { function(format, first_col + i, i); });
    }
};

/* From each thread's part of a sum over the head. */
__device__ float reduce_mean(float partial, RmsNormParams norm) {
    return reduce_across_lanes<LANES_PER_HEAD>(partial, SumOp()) /
           static_cast<float>(norm.weight.cols);
}

template <class F> __global__ void head_norm_forward_kernel(Tensor normed, RmsNormParams norm) {
    Head head(norm, get_global_thread_index() / LANES_PER_HEAD);
    float square_sum = 0;
    head.for_each_vector<F>([&](auto format, int64_t col, int64_t) {
        auto x = format.load(norm.x, head.row, col);
        square_sum += (x * x).sum();
    });
    float scale = 1 / sqrtf(reduce_mean(square_sum, norm) + norm.epsilon);
    head.for_each_vector<F>([&](auto format, int64_t col, int64_t i) {
        auto weight = format.fp32().load(norm.weight, 0, i);
        format.store(normed, head.row, col, format.load(norm.x, head.row, col) * scale * weight);
    });
}

/* dweight is one row, and private to this thread group. */
template <class F>
__device__ void head_backward(Tensor dx, Tensor dweight, RmsNormParams norm, Head head) {
    float square_sum = 0, dot = 0;
    head.for_each_vector<F>([&](auto format, int64_t col, int64_t i) {
        auto x = format.load_any(norm.x, head.row, col);
        square_sum += (x * x).sum();
        dot += (format.load(dx, head.row, col) * format.load(norm.weight, 0, i) * x).sum();
    });
    float scale = 1 / sqrtf(reduce_mean(square_sum, norm) + norm.epsilon);
    float projection = reduce_mean(dot, norm) * scale;
    head.for_each_vector<F>([&](auto format, int64_t col, int64_t i) {
        auto gradient = format.load(dx, head.row, col), weight = format.load(norm.weight, 0, i);
        auto normalized = format.load_any(norm.x, head.row, col) * scale;
        format.store(dx, head.row, col, (gradient * weight - normalized * projection) * scale);
        format.add_to(dweight, 0, i, gradient * normalized);
    });
}

/* Each thread group sums its heads' weight gradients in shared memory, and the block adds those up
 * in its row of `partials`. */
template <class F>
__global__ void head_norm_backward_kernel(Tensor dx, Tensor partials, RmsNormParams norm,
                                          int64_t heads) {
    Tensor group_partials = {get_shared_memory(), FP32, GROUPS_PER_BLOCK, partials.cols,
                             partials.stride};
    for (int64_t i = threadIdx.x; i < GROUPS_PER_BLOCK * group_partials.stride; i += THREADS)
        get_element<float>(group_partials, 0, i) = 0;
    __syncthreads();
    int64_t group = threadIdx.x / LANES_PER_HEAD;
    Tensor group_partial = {&get_element<float>(group_partials, group), FP32, 1,
                            group_partials.cols, group_partials.stride};
    for (int64_t first = int64_t{blockIdx.x} * GROUPS_PER_BLOCK; first < heads;
         first += gridDim.x * GROUPS_PER_BLOCK)
        head_backward<F>(dx, group_partial, norm, Head(norm, first + group));
    __syncthreads();
    for (int64_t col = threadIdx.x; col < partials.cols; col += THREADS) {
        float sum = 0;
        for (int other = 0; other < GROUPS_PER_BLOCK; other++)
            sum += get_element<float>(group_partials, other, col);
        get_element<float>(partials, blockIdx.x, col) = sum;
    }
}

int64_t count_heads(RmsNormParams norm) { return get_element_count(norm.x) / norm.weight.cols; }

} // namespace

void cuda_head_norm_forward(Device *device, Tensor normed, RmsNormParams norm) {
    norm.weight = flatten_to_row(norm.weight);
    visit_format({norm.x, slice_from_column(norm.x, norm.weight.cols), norm.weight, normed},
                 [&](auto format) {
                     launch_per_item<LANES_PER_HEAD>(device,
                                                     head_norm_forward_kernel<decltype(format)>,
                                                     count_heads(norm), normed, norm);
                 });
}

void cuda_head_norm_backward(Device *device, Tensor dx, Tensor dweight, RmsNormParams norm) {
    norm.weight = flatten_to_row(norm.weight);
    int64_t heads = count_heads(norm), dim = norm.weight.cols;
    Tensor partials = get_partial_sum_buffer(device, ceil_div(heads, GROUPS_PER_BLOCK), dim);
    dispatch_format_as<float>(
        {dx, slice_from_column(dx, dim), norm.x, norm.weight}, [&](auto format) {
            launch(device, head_norm_backward_kernel<decltype(format)>, cast_to_int(partials.rows),
                   THREADS, GROUPS_PER_BLOCK * partials.stride * sizeof(float), dx, partials, norm,
                   heads);
        });
    add_partial_sums(device, dweight, partials);
}
