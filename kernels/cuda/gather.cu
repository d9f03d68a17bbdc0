/* Kernels that access rows through a list of indices: gathers, scatters and the embedding. */
#include "kernels/cuda/operations.cuh"
#include "kernels/cuda/vectorized.cuh"

namespace {

/* `in` holds the indices from `first` on. Any other index yields zeros. */
template <class F>
__global__ void gather_kernel(Tensor out, Tensor in, Tensor indices, int64_t first) {
    for_thread_vector<F>(out.rows, out.cols, [&](auto format, int64_t row, int64_t col) {
        int64_t source = get_element<int32_t>(indices, row) - first;
        bool is_local = source >= 0 && source < in.rows;
        format.store(out, row, col, is_local ? format.load_any(in, source, col) : format.zeros());
    });
}

template <class F> __global__ void scatter_add_kernel(Tensor out, Tensor in, Tensor indices) {
    for_thread_vector<F>(in.rows, in.cols, [&](auto format, int64_t row, int64_t col) {
        format.add_to(out, get_element<int32_t>(indices, row), col, format.load(in, row, col));
    });
}

/* The embedding's backward pass is a segmented reduction: it needs no atomics, and does not slow
 * down when one id dominates the batch. The tokens, sorted by id, are split into equal chunks,
 * which are reduced in parallel. The chunk in which an id's segment begins adds its sum to the
 * table. A second kernel adds the segment's sums from later chunks, their carries. */
struct SortedTokens {
    Tensor ids, order;
    int64_t first_id, table_rows;
    int64_t chunk_size; /* tokens in each but the last */

    __device__ int64_t get_token(int64_t index) const { return get_element<int32_t>(order, index); }

    /* -1 for an id that the table does not hold, and for an index outside the list. */
    __device__ int64_t get_table_row(int64_t index) const {
        if (index < 0 || index >= order.rows)
            return -1;
        int64_t row = get_element<int32_t>(ids, get_token(index)) - first_id;
        return row >= 0 && row < table_rows ? row : -1;
    }

    /* The table row of the segment that continues into `chunk` from the previous one, or -1. */
    __device__ int64_t get_carry_row(int64_t chunk) const {
        int64_t row = get_table_row(chunk * chunk_size);
        return row == get_table_row(chunk * chunk_size - 1) ? row : -1;
    }
};

template <class F>
__global__ void sum_chunks_kernel(Tensor dtable, Tensor carries, Tensor dout, SortedTokens sorted) {
    for_thread_vector<F>(carries.rows, carries.cols, [&](auto format, int64_t chunk, int64_t col) {
        int64_t first = chunk * sorted.chunk_size, end = first + sorted.chunk_size;
        int64_t carry_row = sorted.get_carry_row(chunk), next_row = sorted.get_table_row(first);
        auto segment_sum = format.zeros();
        for (int64_t index = first; index < end; index++) {
            int64_t row = next_row;
            next_row = index + 1 < end ? sorted.get_table_row(index + 1) : -1;
            if (row < 0)
                continue;
            segment_sum = segment_sum + format.load(dout, sorted.get_token(index), col);
            if (next_row == row)
                continue;
            if (row == carry_row)
                format.store(carries, chunk, col, segment_sum);
            else
                format.add_to(dtable, row, col, segment_sum);
            segment_sum = format.zeros();
        }
    });
}

/* The first chunk with a carry for a row adds up all of that row's. */
template <class F>
__global__ void add_carries_kernel(Tensor dtable, Tensor carries, SortedTokens sorted) {
    for_thread_vector<F>(carries.rows, carries.cols, [&](auto format, int64_t chunk, int64_t col) {
        int64_t row = sorted.get_carry_row(chunk);
        if (row < 0 || sorted.get_carry_row(chunk - 1) == row)
            return;
        auto sum = format.zeros();
        for (; sorted.get_table_row(chunk * sorted.chunk_size) == row; chunk++)
            sum = sum + format.load(carries, chunk, col);
        format.add_to(dtable, row, col, sum);
    });
}

} // namespace

void cuda_embedding_forward(Device *device, Tensor out, Tensor table, Tensor ids,
                            int64_t first_id) {
    visit_format({out, table}, [&](auto format) {
        using F = decltype(format);
        launch_per_vector<F>(device, gather_kernel<F>, out.rows, out.cols, out, table, ids,
                             first_id);
    });
}

void cuda_gather_rows(Device *device, Tensor out, Tensor in, Tensor indices) {
    cuda_embedding_forward(device, out, in, indices, 0);
}

void cuda_scatter_add_rows(Device *device, Tensor out, Tensor in, Tensor indices) {
    dispatch_format_as<float>({out, in}, [&](auto format) {
        using F = decltype(format);
        launch_per_vector<F>(device, scatter_add_kernel<F>, in.rows, in.cols, out, in, indices);
    });
}

void cuda_embedding_backward(Device *device, Tensor dtable, Tensor dout, Tensor ids, Tensor order,
                             int64_t first_id) {
    constexpr int64_t MIN_CHUNK_SIZE = 16, MAX_CHUNK_COUNT = 512;
    int64_t chunk_count = min64(ceil_div(dout.rows, MIN_CHUNK_SIZE), MAX_CHUNK_COUNT);
    Tensor carries = get_workspace_rows(device, chunk_count, dout.cols);
    SortedTokens sorted = {ids, order, first_id, dtable.rows, ceil_div(dout.rows, carries.rows)};
    dispatch_format_as<float>({dtable, dout}, [&](auto format) {
        using F = decltype(format);
        launch_per_vector<F>(device, sum_chunks_kernel<F>, carries.rows, carries.cols, dtable,
                             carries, dout, sorted);
        launch_per_vector<F>(device, add_carries_kernel<F>, carries.rows, carries.cols, dtable,
                             carries, sorted);
    });
}
