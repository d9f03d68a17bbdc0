/* Reductions in a fixed order: of a whole tensor, over rows, and over each attention
 * head. */
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/vectorized.cuh"

namespace {

template <class F>
__global__ void compute_partial_sums_kernel(double *partials, Tensor x, bool squares) {
    double partial = 0;
    int64_t threads = int64_t{gridDim.x} * blockDim.x;
    for_each_strided<F>(x.cols, get_global_thread_index(), threads, [&](auto format, int64_t col) {
        for (double value : format.load(x, 0, col).elements)
            partial += squares ? value * value : value;
    });
    partial = block_reduce(partial, SumOp());
    if (threadIdx.x == 0)
        partials[blockIdx.x] = partial;
}

__global__ void add_partial_sums_kernel(Tensor total, const double *partials, int64_t count) {
    double partial = 0;
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x)
        partial += partials[i];
    partial = block_reduce(partial, SumOp());
    if (threadIdx.x == 0)
        get_element<double>(total, 0) += partial;
}

/* Partial sum p is the sum of every parts.rows-th row from p on. */
template <class F> __global__ void sum_rows_kernel(Tensor partials, Tensor x) {
    for_thread_vector<F>(partials.rows, partials.cols,
                         [&](auto format, int64_t partial, int64_t col) {
                             auto total = format.zeros();
                             for (int64_t row = partial; row < x.rows; row += partials.rows)
                                 total = total + format.load(x, row, col);
                             format.fp32().store(partials, partial, col, total);
                         });
}

/* A block takes a column for each lane, and its warps partition the rows. */
__global__ void add_columns_kernel(Tensor sums, Tensor partials) {
    auto *thread_sums = reinterpret_cast<float *>(get_shared_memory());
    int64_t col = int64_t{blockIdx.x} * WARP + threadIdx.x % WARP;
    float total = 0;
    if (col < partials.cols)
        for (int64_t row = threadIdx.x / WARP; row < partials.rows; row += THREADS / WARP)
            total += get_element<float>(partials, row, col);
    thread_sums[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= WARP || col >= partials.cols)
        return;
    for (int warp = 1; warp < THREADS / WARP; warp++)
        total += thread_sums[warp * WARP + threadIdx.x];
    get_element<float>(sums, col) += total;
}

template <class F, int LANES>
__global__ void rowwise_dot_kernel(Tensor result, Tensor dout, Tensor out) {
    int64_t index = get_global_thread_index() / LANES, lane = threadIdx.x % LANES;
    int64_t row = index / result.cols, head = index % result.cols,
            head_dim = out.cols / result.cols;
    bool is_in_bounds =
        row < result.rows; /* threads past the end still take part in the shuffles */
    float dot = 0;
    for_each_strided<F>(is_in_bounds ? head_dim : 0, lane, LANES, [&](auto format, int64_t offset) {
        int64_t col = head * head_dim + offset;
        dot += (format.load(dout, row, col) * format.load(out, row, col)).sum();
    });
    dot = reduce_across_lanes<LANES>(dot, SumOp());
    if (is_in_bounds && lane == 0)
        get_element<float>(result, row, head) = dot;
}

} // namespace

void cuda_reduce_sum(Device *device, Tensor total, Tensor x, bool squares) {
    constexpr int64_t MIN_ELEMENTS_PER_BLOCK = 8192, BLOCKS_PER_MULTIPROCESSOR = 8;
    x = flatten_to_row(x);
    int64_t count = min64(ceil_div(x.cols, MIN_ELEMENTS_PER_BLOCK),
                          BLOCKS_PER_MULTIPROCESSOR * get_gpu(device)->multiprocessor_count);
    auto *partials = static_cast<double *>(device->workspace);
    dispatch_format_as<float>({x}, [&](auto format) {
        using F = decltype(format);
        launch_per_row<F>(device, compute_partial_sums_kernel<F>, count, x.cols, partials, x,
                          squares);
    });
    launch_per_row<VectorFormat<double, 1>>(device, add_partial_sums_kernel, 1, count, total,
                                            partials, count);
}

void add_partial_sums(Device *device, Tensor total, Tensor partials) {
    launch(device, add_columns_kernel, cast_to_int(ceil_div(partials.cols, WARP)), THREADS,
           THREADS * sizeof(float), total, partials);
}

void cuda_sum_rows(Device *device, Tensor total, Tensor x) {
    Tensor partials = get_partial_sum_buffer(device, x.rows, x.cols);
    visit_format({x}, [&](auto format) {
        using F = decltype(format);
        launch_per_vector<F>(device, sum_rows_kernel<F>, partials.rows, partials.cols, partials, x);
    });
    add_partial_sums(device, total, partials);
}

/* A "head" may also be a whole row of an expert's FFN, which is worth a warp. */
void cuda_compute_rowwise_dot(Device *device, Tensor result, Tensor dout, Tensor out) {
    int64_t head_dim = out.cols / result.cols, heads = get_element_count(result);
    visit_format(
        {out, result.cols > 1 ? slice_from_column(out, head_dim) : out, dout}, [&](auto format) {
            using F = decltype(format);
            if (head_dim > MAX_HEAD_DIM)
                launch_per_item<WARP>(device, rowwise_dot_kernel<F, WARP>, heads, result, dout,
                                      out);
            else
                launch_per_item<LANES_PER_HEAD>(device, rowwise_dot_kernel<F, LANES_PER_HEAD>,
                                                heads, result, dout, out);
        });
}
