/* Vectorized accesses, launch helpers and reductions for the memory-bound kernels. A vector is N
 * consecutive elements of a row, which a thread moves with one access and holds as floats. A kernel
 * is a template over its VectorFormat, and `visit_format` selects the widest that its tensors'
 * alignment allows. */
#pragma once

#include "kernels/cuda/launch.cuh"

#include <initializer_list>

constexpr int ACCESS_BYTES = 16; /* the widest that a thread can make */
constexpr int THREADS = 256;     /* in a block, at most */

template <int N> struct FloatVector {
    float elements[N];

    __device__ float &operator[](int i) { return elements[i]; }

    /* `function` of each element. */
    template <class Function> __device__ FloatVector map(Function function) const {
        FloatVector result;
        for (int i = 0; i < N; i++)
            result[i] = function(elements[i]);
        return result;
    }

    /* `function` of each element and the corresponding one in `other`. */
    template <class Function>
    __device__ FloatVector zip(FloatVector other, Function function) const {
        FloatVector result;
        for (int i = 0; i < N; i++)
            result[i] = function(elements[i], other[i]);
        return result;
    }

    __device__ FloatVector operator+(FloatVector other) const {
        return zip(other, [](float a, float b) { return a + b; });
    }
    __device__ FloatVector operator-(FloatVector other) const {
        return zip(other, [](float a, float b) { return a - b; });
    }
    __device__ FloatVector operator*(FloatVector other) const {
        return zip(other, [](float a, float b) { return a * b; });
    }
    __device__ FloatVector operator*(float factor) const {
        return map([=](float a) { return a * factor; });
    }

    __device__ float sum() const {
        float result = elements[0];
        for (int i = 1; i < N; i++)
            result += elements[i];
        return result;
    }
};

template <class T> __device__ T &get_element(Tensor tensor, int64_t row, int64_t col = 0) {
    return static_cast<T *>(tensor.data)[row * tensor.stride + col];
}

/* Vectors of N elements that are stored as T. */
template <class T, int N> struct VectorFormat {
    static constexpr int WIDTH = N;
    using Scalar = VectorFormat<T, 1>;

    struct alignas(N * sizeof(T) < ACCESS_BYTES ? N * sizeof(T) : ACCESS_BYTES) Storage {
        T elements[N];
    };

    /* Counted in bytes: from a T's address, nvcc loses the alignment and splits the stores. */
    __device__ static Storage &get_storage(Tensor tensor, int64_t row, int64_t col) {
        char *bytes = static_cast<char *>(tensor.data) + (row * tensor.stride + col) * sizeof(T);
        return *reinterpret_cast<Storage *>(bytes);
    }

    /* For the same columns of a tensor that is fp32, whatever T is. */
    __device__ static VectorFormat<float, N> fp32() { return {}; }

    __device__ static FloatVector<N> zeros() { return {}; }

    __device__ static FloatVector<N> load(Tensor tensor, int64_t row, int64_t col) {
        Storage stored = get_storage(tensor, row, col);
        FloatVector<N> vector;
        for (int i = 0; i < N; i++)
            vector[i] = static_cast<float>(stored.elements[i]);
        return vector;
    }

    /* Returns the vector as it was rounded. */
    __device__ static FloatVector<N> store(Tensor tensor, int64_t row, int64_t col,
                                           FloatVector<N> vector) {
        Storage stored;
        for (int i = 0; i < N; i++) {
            stored.elements[i] = static_cast<T>(vector[i]);
            vector[i] = static_cast<float>(stored.elements[i]);
        }
        get_storage(tensor, row, col) = stored;
        return vector;
    }

    __device__ static void add_to(Tensor tensor, int64_t row, int64_t col, FloatVector<N> vector) {
        store(tensor, row, col, load(tensor, row, col) + vector);
    }

    /* For a tensor that may be fp32 or bf16, whatever T is. */
    __device__ static FloatVector<N> load_any(Tensor tensor, int64_t row, int64_t col) {
        return tensor.type == BF16 ? VectorFormat<bf16, N>::load(tensor, row, col)
                                   : VectorFormat<float, N>::load(tensor, row, col);
    }
    __device__ static FloatVector<N> store_any(Tensor tensor, int64_t row, int64_t col,
                                               FloatVector<N> vector) {
        return tensor.type == BF16 ? VectorFormat<bf16, N>::store(tensor, row, col, vector)
                                   : VectorFormat<float, N>::store(tensor, row, col, vector);
    }
};

using Tensors = std::initializer_list<Tensor>;

/* Whether every row is aligned for vectors of `width` elements. True for an absent tensor. */
inline bool is_vector_aligned(Tensor tensor, int width) {
    int64_t bytes = get_dtype_bytes(tensor.type), alignment = min64(width * bytes, ACCESS_BYTES);
    return reinterpret_cast<intptr_t>(tensor.data) % alignment == 0 &&
           (tensor.rows <= 1 || tensor.stride * bytes % alignment == 0);
}

/* Calls function(format), with a VectorFormat of T in which all `tensors` can be accessed. */
template <class T, class Function> void dispatch_format_as(Tensors tensors, Function function) {
    constexpr int MAX_WIDTH = ACCESS_BYTES / sizeof(T);
    for (Tensor tensor : tensors)
        if (!is_vector_aligned(tensor, MAX_WIDTH))
            return function(VectorFormat<T, 1>());
    function(VectorFormat<T, MAX_WIDTH>());
}

/* The same, in the type of the first tensor: fp32 or bf16. */
template <class Function> void visit_format(Tensors tensors, Function function) {
    if (tensors.begin()->type == BF16)
        dispatch_format_as<bf16>(tensors, function);
    else
        dispatch_format_as<float>(tensors, function);
}

/* The columns from `col` on. A kernel that also starts vectors at `col` and its multiples, as at
 * each head, lists this among its tensors, so that `visit_format` checks that alignment too. */
inline Tensor slice_from_column(Tensor tensor, int64_t col) {
    return slice_columns(tensor, col, tensor.cols - col);
}

/* A contiguous tensor as one row, which vectorizes even if the tensor's row length is odd. */
inline Tensor flatten_to_row(Tensor tensor) {
    return tensor.data ? make_tensor_view(tensor.data, tensor.type, 1, get_element_count(tensor))
                       : tensor;
}

/* Rows of `cols` floats in the workspace: as many as fit, up to `max_count`. */
inline Tensor get_workspace_rows(const Device *device, int64_t max_count, int64_t cols) {
    int64_t stride = round_up(cols, ACCESS_BYTES / sizeof(float));
    int64_t rows = min64(max_count, device->workspace_bytes / (stride * get_dtype_bytes(FP32)));
    REQUIRE(rows > 0);
    return slice_columns(make_tensor_view(device->workspace, FP32, rows, stride), 0, cols);
}

/* A row of partial sums for each block of a kernel that reduces over rows. The blocks are few
 * enough to be resident all at once, and for their rows to stay in the cache. */
inline Tensor get_partial_sum_buffer(const Device *device, int64_t max_count, int64_t cols) {
    constexpr int64_t BLOCKS_PER_MULTIPROCESSOR = 4;
    int64_t blocks =
        min64(max_count, BLOCKS_PER_MULTIPROCESSOR * get_gpu(device)->multiprocessor_count);
    return get_workspace_rows(device, blocks, cols);
}

__device__ inline int64_t get_global_thread_index() {
    return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

/* A thread for each vector. Grids use only x, the one dimension that is not limited to 65,535. */

template <class F, class Kernel, class... A>
void launch_per_vector(Device *device, Kernel kernel, int64_t rows, int64_t cols, A... arguments) {
    int64_t vector_count = rows * ceil_div(cols, F::WIDTH);
    launch(device, kernel, cast_to_int(ceil_div(vector_count, THREADS)), THREADS, 0, arguments...);
}

/* Calls function(format, row, col) on this thread's vector, or on each scalar of a row's tail. */
template <class F, class Function>
__device__ void for_thread_vector(int64_t rows, int64_t cols, Function function) {
    int64_t vector_count = (cols + F::WIDTH - 1) / F::WIDTH;
    int64_t row = get_global_thread_index() / vector_count,
            col = (get_global_thread_index() - row * vector_count) * F::WIDTH;
    if (row >= rows)
        return;
    if (col + F::WIDTH <= cols)
        return function(F(), row, col);
#pragma unroll 1
    for (; col < cols; col++)
        function(typename F::Scalar(), row, col);
}

/* A group of LANES threads for each item. Threads past the last item are launched too. */

template <int LANES, class Kernel, class... A>
void launch_per_item(Device *device, Kernel kernel, int64_t item_count, A... arguments) {
    launch(device, kernel, cast_to_int(ceil_div(item_count * LANES, THREADS)), THREADS, 0,
           arguments...);
}

/* Enough to read a cache line at a time, and few enough for a small head to keep them all busy. */
constexpr int LANES_PER_HEAD = 8;

/* A block for each row, of whole warps, with the shared memory that `block_reduce` needs. */

template <class F, class Kernel, class... A>
void launch_per_row(Device *device, Kernel kernel, int64_t rows, int64_t cols, A... arguments) {
    int64_t thread_count = min64(round_up(ceil_div(cols, F::WIDTH), WARP), THREADS);
    launch(device, kernel, cast_to_int(rows), cast_to_int(thread_count),
           THREADS / WARP * sizeof(double), arguments...);
}

/* Calls function(format, col) on the vectors of a row that are assigned to `thread` of
 * `thread_count`. */
template <class F, class Function>
__device__ void for_each_strided(int64_t cols, int64_t thread, int64_t thread_count,
                                 Function function) {
    int64_t tail_start = cols - cols % F::WIDTH;
    for (int64_t col = thread * F::WIDTH; col < tail_start; col += thread_count * F::WIDTH)
        function(F(), col);
    if (tail_start + thread < cols)
        function(typename F::Scalar(), tail_start + thread);
}

template <class F, class Function>
__device__ void for_each_strided(int64_t cols, Function function) {
    for_each_strided<F>(cols, threadIdx.x, blockDim.x, function);
}

/* Combines `value` over each group of LANES threads, in a fixed order. Each gets the result. */
template <int LANES, class T, class Combine>
__device__ T reduce_across_lanes(T value, Combine combine) {
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

/* The same over the block. */
template <class T, class Combine> __device__ T block_reduce(T value, Combine combine) {
    T *warp_results = reinterpret_cast<T *>(get_shared_memory());
    value = reduce_across_lanes<WARP>(value, combine);
    if (threadIdx.x % WARP == 0)
        warp_results[threadIdx.x / WARP] = value;
    __syncthreads();
    value = warp_results[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP; warp++)
        value = combine(value, warp_results[warp]);
    __syncthreads(); /* the next reduction writes to the same addresses */
    return value;
}

struct SumOp {
    template <class T> __device__ T operator()(T a, T b) const { return a + b; }
};

struct MaxOp {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/* The first index below `count` from which on `predicate` is true, or `count`. */
template <class Predicate> __device__ int64_t find_lower_bound(int64_t count, Predicate predicate) {
    int64_t low = 0;
    while (low < count) {
        int64_t middle = (low + count) / 2;
        if (predicate(middle))
            count = middle;
        else
            low = middle + 1;
    }
    return low;
}
