/* Faults inside kernels. */
#include "kernels/cuda/ptx.cuh"
#include "tests/emulator/faults/faults.cuh"

namespace {

constexpr int THREAD_COUNT = 64;

__device__ float *get_shared_floats() { return reinterpret_cast<float *>(get_shared_memory()); }

/* Runs one block, with a float of shared memory for each thread, on the floats 0 to COUNT - 1. */
template <void (*KERNEL)(float *, bool), int (*EXPECTED)(int), int COUNT = THREAD_COUNT>
bool run_single_block(Device *device, bool inject_fault) {
    Buffer x(device, COUNT);
    launch(device, KERNEL, 1, THREAD_COUNT, THREAD_COUNT * sizeof(float), x.data, inject_fault);
    return x.matches(EXPECTED);
}

int get_same_index(int i) { return i; }
int get_reversed_index(int i) { return THREAD_COUNT - 1 - i; }
int get_swapped_index(int i) { return i ^ 1; }
int get_first_index(int) { return 0; }

__global__ void missing_barrier(float *x, bool inject_fault) {
    get_shared_floats()[threadIdx.x] = x[threadIdx.x];
    if (!inject_fault)
        __syncthreads();
    x[threadIdx.x] = get_shared_floats()[THREAD_COUNT - 1 - threadIdx.x];
}

/* Only an order in which the last thread runs first shows this one. */
__global__ void missing_barrier_before_reuse(float *x, bool inject_fault) {
    get_shared_floats()[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = get_shared_floats()[0];
    if (!inject_fault)
        __syncthreads();
    if (threadIdx.x == THREAD_COUNT - 1)
        get_shared_floats()[0] = -1;
}

__global__ void missing_warp_barrier(float *x, bool inject_fault) {
    get_shared_floats()[threadIdx.x] = x[threadIdx.x];
    if (!inject_fault)
        __syncwarp();
    x[threadIdx.x] = get_shared_floats()[threadIdx.x ^ 1];
}

__global__ void divergent_barrier(float *, bool inject_fault) {
    if (inject_fault && threadIdx.x >= WARP)
        return;
    __syncthreads();
}

__global__ void divergent_shuffle(float *x, bool inject_fault) {
    if (!inject_fault || threadIdx.x != 5)
        x[threadIdx.x] = __shfl_xor_sync(ALL_LANES, x[threadIdx.x], 1);
}

/* The faulty wait leaves the latest group in flight. */
__global__ void missing_copy_wait(float *x, bool inject_fault) {
    cp_async_4(to_shared_address(&get_shared_floats()[threadIdx.x]), &x[threadIdx.x], true);
    cp_async_commit();
    inject_fault ? cp_async_wait<1>() : cp_async_wait<0>();
    __syncthreads();
    x[threadIdx.x] = get_shared_floats()[THREAD_COUNT - 1 - threadIdx.x];
}

template <int COUNT> __global__ void write_past_the_end(float *x, bool inject_fault) {
    if (threadIdx.x < COUNT)
        x[threadIdx.x + inject_fault] = static_cast<float>(threadIdx.x + inject_fault);
}

__global__ void write_past_shared_memory(float *, bool inject_fault) {
    get_shared_floats()[threadIdx.x + inject_fault] = 0;
}

__global__ void uninitialised_shared_memory(float *x, bool inject_fault) {
    if (!inject_fault)
        get_shared_floats()[threadIdx.x] = 0;
    x[threadIdx.x] += get_shared_floats()[threadIdx.x];
}

__global__ void misaligned_vector(float *x, bool inject_fault) {
    if (threadIdx.x == 0)
        *reinterpret_cast<float4 *>(x + (inject_fault ? 2 : 4)) = make_float4(4, 5, 6, 7);
}

__global__ void misaligned_copy(float *x, bool inject_fault) {
    if (threadIdx.x == 0)
        cp_async_16(to_shared_address(get_shared_memory()), x + (inject_fault ? 2 : 4), true);
}

/* Rows 128 bytes apart share their banks, unless each is offset by its row index. */
__global__ void bank_conflict_kernel(bool inject_fault) {
    uint32_t row = threadIdx.x, pairs[4];
    uint32_t address =
        to_shared_address(get_shared_memory()) + row * 128 + (inject_fault ? 0 : row % 8 * 16);
    cp_async_16(address, nullptr, false);
    cp_async_commit();
    cp_async_wait<0>();
    __syncwarp();
    ldmatrix_x4(pairs, address);
    store_shared(address + row / 8 * 4, pairs[0]);
}

bool bank_conflict(Device *device, bool inject_fault) {
    launch(device, bank_conflict_kernel, 1, WARP, WARP * 128, inject_fault);
    return true;
}

} // namespace

Programs make_kernel_programs() {
    return {
        {"missing_barrier", run_single_block<missing_barrier, get_reversed_index>},
        {"missing_barrier_before_reuse",
         run_single_block<missing_barrier_before_reuse, get_first_index>},
        {"missing_warp_barrier", run_single_block<missing_warp_barrier, get_swapped_index>},
        {"divergent_barrier", run_single_block<divergent_barrier, get_same_index>},
        {"divergent_shuffle", run_single_block<divergent_shuffle, get_swapped_index>},
        {"missing_copy_wait", run_single_block<missing_copy_wait, get_reversed_index>},
        {"write_past_the_end", run_single_block<write_past_the_end<THREAD_COUNT>, get_same_index>},
        {"write_past_an_odd_end", run_single_block<write_past_the_end<7>, get_same_index, 7>},
        {"write_past_shared_memory", run_single_block<write_past_shared_memory, get_same_index>},
        {"uninitialised_shared_memory",
         run_single_block<uninitialised_shared_memory, get_same_index>},
        {"misaligned_vector", run_single_block<misaligned_vector, get_same_index>},
        {"misaligned_copy", run_single_block<misaligned_copy, get_same_index>},
        {"bank_conflict", bank_conflict},
    };
}
