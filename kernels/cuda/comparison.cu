#include "kernels/cuda/comparison.cuh"

#include "kernels/cuda/vectorized.cuh"

namespace {

/* By a multiplicative hash. */
__global__ void fill_random_kernel(Tensor row, uint64_t seed, float stddev) {
    if (get_global_thread_index() >= row.cols)
        return;
    uint64_t bits = (seed << 48) + get_global_thread_index();
    for (int round = 0; round < 3; round++)
        bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15U;
    float uniform = static_cast<float>(bits >> 40) / (1 << 24) - 0.5F;
    get_element<bf16>(row, 0, get_global_thread_index()) =
        static_cast<bf16>(uniform * sqrtf(12) * stddev);
}

/* scratch[0] holds the sum of the squares of `expected`, so that a row of almost zeros is compared
 * at the scale of the others. scratch[1] becomes 1 if any row is wrong, or NaN. */
__global__ void compare_rows_kernel(Tensor scratch, Tensor actual, Tensor expected,
                                    float tolerance) {
    int64_t row = get_global_thread_index() / LANES_PER_HEAD;
    float error = 0, squared_norm = 0;
    for (int64_t col = threadIdx.x % LANES_PER_HEAD; row < expected.rows && col < expected.cols;
         col += LANES_PER_HEAD) {
        float value = get_element<float>(expected, row, col);
        float difference = get_element<float>(actual, row, col) - value;
        error += difference * difference;
        squared_norm += value * value;
    }
    error = reduce_across_lanes<LANES_PER_HEAD>(error, SumOp());
    squared_norm = reduce_across_lanes<LANES_PER_HEAD>(squared_norm, SumOp());
    if (!(error <=
          tolerance * tolerance * (squared_norm + get_element<double>(scratch, 0) / expected.rows)))
        get_element<double>(scratch, 1) = 1;
}

} // namespace

int64_t run_with_temporary_memory(Device *device,
                                  const std::function<void(Arena *)> &allocate_buffers,
                                  const std::function<void()> &body) {
    void *const workspace = device->workspace;
    auto allocate_all = [&](Arena arena) {
        int64_t count = ceil_div(device->workspace_bytes, 2);
        device->workspace = arena_allocate_tensor(&arena, MEMORY_WORKSPACE, BF16, count, 1).data;
        allocate_buffers(&arena);
        return arena.used_bytes;
    };
    const int64_t byte_count = allocate_all({});
    char *block = static_cast<char *>(device_allocate(device, byte_count));
    if (block) {
        allocate_all({block, byte_count, 0, {}});
        body();
        stream_synchronize(device, device->compute);
        device_release(device, block);
    }
    device->workspace = workspace;
    return block ? 0 : byte_count;
}

void fill_random(Device *device, Tensor tensor, uint64_t seed, float stddev) {
    launch_per_item<1>(device, fill_random_kernel, get_element_count(tensor),
                       flatten_to_row(tensor), seed, stddev);
}

bool are_rows_close(Device *device, Tensor actual, Tensor expected, float tolerance,
                    Tensor scratch) {
    fill_tensor(device, scratch, 0);
    sum_squares(device, slice_rows(scratch, 0, 1), expected);
    launch_per_item<LANES_PER_HEAD>(device, compare_rows_kernel, expected.rows, scratch, actual,
                                    expected, tolerance);
    double values[2];
    device_read(device, values, scratch);
    return values[1] == 0;
}
