/* Faults with mbarriers, counters, timeouts and setmaxnreg. */
#include "tests/emulator/faults/hopper.cuh"

namespace {

constexpr uint32_t BARRIER = 128;

template <void (*KERNEL)(bool)> bool run_block(Device *device, bool inject_fault) {
    launch(device, KERNEL, 1, 3 * WARPGROUP, 256, inject_fault);
    stream_synchronize(device, device->compute);
    return true;
}

__device__ void initialize_barrier(int arrival_count) {
    if (threadIdx.x == 0)
        mbarrier_init(BARRIER, arrival_count);
    __syncthreads();
}

__global__ void missing_arrival(bool inject_fault) {
    initialize_barrier(2);
    if (threadIdx.x == 0 || (threadIdx.x == WARPGROUP && !inject_fault))
        mbarrier_arrive(BARRIER);
    mbarrier_wait(BARRIER, 0, TRAP_ON_TIMEOUT);
}

__global__ void unobserved_phase(bool inject_fault) {
    initialize_barrier(1);
    for (uint32_t phase = 0; threadIdx.x == 0 && phase < 2; phase++) {
        mbarrier_arrive(BARRIER);
        if (!inject_fault)
            mbarrier_wait(BARRIER, phase, TRAP_ON_TIMEOUT);
    }
}

__global__ void unpublished_mbarrier(bool inject_fault) {
    if (threadIdx.x == 0)
        mbarrier_init(BARRIER, 1);
    if (!inject_fault)
        __syncthreads();
    mbarrier_wait(BARRIER, 1, TRAP_ON_TIMEOUT);
}

__global__ void overwritten_mbarrier(bool inject_fault) {
    initialize_barrier(1);
    store_shared(inject_fault ? BARRIER + 4 : BARRIER + 8, 0);
    mbarrier_wait(BARRIER, 1, TRAP_ON_TIMEOUT);
}

/* A block of three warpgroups starts with 168 registers a thread: 504 in all. */
template <int PRODUCER, int CONSUMER> __device__ void split_registers() {
    threadIdx.x < WARPGROUP ? decrease_registers<PRODUCER>() : increase_registers<CONSUMER>();
}

template <int PRODUCER, int CONSUMER> __global__ void wrong_register_split(bool inject_fault) {
    inject_fault ? split_registers<PRODUCER, CONSUMER>() : split_registers<24, 240>();
}

__global__ void warp_skips_setmaxnreg(bool inject_fault) {
    if (!inject_fault || get_warp_index() != 6)
        split_registers<40, 232>();
}

__global__ void unsynchronized_setmaxnreg(bool inject_fault) {
    decrease_registers<40>();
    if (!inject_fault)
        __syncthreads();
    increase_registers<168>();
}

/* Lane 0 waits while the others are at __syncwarp. The faulty counter never gets there. */
__global__ void timeout_kernel(float *reached, int *counter, WaitTimeout timeout,
                               bool inject_fault) {
    if (threadIdx.x == WARP && !inject_fault)
        increment_counter(counter);
    if (threadIdx.x == 0)
        wait_for_counter(counter, 1, timeout);
    __syncwarp();
    if (threadIdx.x == 1)
        reached[blockIdx.x] = -1;
}

/* A timeout sets the flag and ends the threads, and the next launch is not affected. */
bool run_timeout(Device *device, bool inject_fault) {
    constexpr int BLOCK_COUNT = 5;
    bool is_right = true;
    for (bool times_out : {inject_fault, false}) {
        Buffer reached(device, BLOCK_COUNT), counter(device, 1), flag(device, 1);
        WaitTimeout timeout = {reinterpret_cast<int *>(flag.data), 1000};
        launch(device, timeout_kernel, BLOCK_COUNT, 2 * WARP, 0, reached.data,
               reinterpret_cast<int *>(counter.data), timeout, times_out);
        int flag_value;
        device_read(device, &flag_value, flag.tensor);
        if (flag_value)
            printf("flag %d\n", flag_value);
        is_right = is_right && reached.matches([&](int block) { return times_out ? block : -1; });
    }
    return is_right;
}

enum Ordering { ORDERED, MISSING_COUNTER_WAIT, EARLY_INCREMENT };

constexpr int ITEM_COUNT = 24;

/* Each item overwrites the first floats of `map` with its index, after the previous item. */
__global__ void ordered_store_kernel(const __grid_constant__ CUtensorMap map, const float *target,
                                     int *counters, float *predecessors, Ordering ordering) {
    for (int item; (item = atomicAdd(&counters[0], 1)) < ITEM_COUNT;) {
        store_shared_float2(0, {item + 1.0F, 0});
        store_shared_float2(8, {0, 0});
        fence_async_shared();
        if (ordering != MISSING_COUNTER_WAIT)
            wait_for_counter(&counters[1], item, TRAP_ON_TIMEOUT);
        predecessors[item] = *target;
        tma_store(&map, {0, 0, 0}, 0);
        tma_commit();
        tma_wait_source_read<0>();
        if (ordering == EARLY_INCREMENT)
            increment_counter(&counters[1]);
        tma_wait_complete<0>();
        if (ordering != EARLY_INCREMENT)
            increment_counter(&counters[1]);
    }
}

template <Ordering ORDERING> bool run_ordered_stores(Device *device, bool inject_fault) {
    Buffer target(device, 4), counters(device, 2), predecessors(device, ITEM_COUNT);
    CUDA_CHECK(cudaMemsetAsync(counters.data, 0, 8, to_cuda_stream(device->compute)));
    CUtensorMap map = encode_map({CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
                                  target.data,
                                  {4, 1, 1},
                                  {16, 16},
                                  {4, 1, 1},
                                  CU_TENSOR_MAP_SWIZZLE_NONE});
    launch(device, ordered_store_kernel, get_gpu(device)->multiprocessor_count, 1, 16, map,
           target.data, reinterpret_cast<int *>(counters.data), predecessors.data,
           inject_fault ? ORDERING : ORDERED);
    return predecessors.matches([](int item) { return item; });
}

} // namespace

Programs make_hopper_wait_programs() {
    return {
        {"missing_arrival", run_block<missing_arrival>},
        {"unobserved_phase", run_block<unobserved_phase>},
        {"unpublished_mbarrier", run_block<unpublished_mbarrier>},
        {"overwritten_mbarrier", run_block<overwritten_mbarrier>},
        {"register_pool_exhausted", run_block<wrong_register_split<32, 240>>},
        {"odd_register_count", run_block<wrong_register_split<28, 232>>},
        {"increase_to_fewer_registers", run_block<wrong_register_split<40, 160>>},
        {"warp_skips_setmaxnreg", run_block<warp_skips_setmaxnreg>},
        {"unsynchronized_setmaxnreg", run_block<unsynchronized_setmaxnreg>},
        {"timeout_with_flag", run_timeout},
        {"missing_counter_wait", run_ordered_stores<MISSING_COUNTER_WAIT>},
        {"early_counter_increment", run_ordered_stores<EARLY_INCREMENT>},
    };
}
