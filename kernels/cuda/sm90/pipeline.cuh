/* The roles of a block's warps, and the mbarriers between them. Named barriers are not used, as a
 * wait on one cannot have a timeout. */
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/sm90/ptx.cuh"

/* One producer warpgroup moves data, and then two consumer warpgroups compute. */
constexpr int WARPGROUP_WARPS = 4, CONSUMER_WARP_COUNT = 2 * WARPGROUP_WARPS;
constexpr int SM90_THREAD_COUNT = (WARPGROUP_WARPS + CONSUMER_WARP_COUNT) * WARP;

/* Tells the compiler that `value` is warp-uniform, so that it can use a uniform register. */
__device__ __forceinline__ int make_uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

/* The body of every kernel: one thread calls init_barriers(), and then each warp calls produce or
 * consume with its index among the producers or the consumers. */
template <int REGISTER_COUNT, class Init, class Produce, class Consume>
__device__ __forceinline__ void specialize_warps(Init init_barriers, Produce produce,
                                                 Consume consume) {
    constexpr int LAUNCH_REGISTERS = 65536 / SM90_THREAD_COUNT / 8 * 8;
    const int warp = make_uniform(get_warp_index());
    if (threadIdx.x == 0) {
        init_barriers();
        fence_async_shared();
    }
    __syncthreads();
    if (warp < WARPGROUP_WARPS) {
        decrease_registers<3 * LAUNCH_REGISTERS - 2 * REGISTER_COUNT>();
        produce(warp);
    } else {
        increase_registers<REGISTER_COUNT>();
        consume(warp - WARPGROUP_WARPS);
    }
}

/* Called by a whole warp. The accesses of all its lanes precede the arrival. */
__device__ __forceinline__ void arrive_as_warp(uint32_t barrier) {
    __syncwarp();
    if (get_lane_index() == 0)
        mbarrier_arrive(barrier);
}

/* The full and empty barriers of a ring of DEPTH buffers. `use` counts from 0 over the kernel. */
template <int DEPTH> struct Pipeline {
    static constexpr int BYTES = 16 * DEPTH;
    uint32_t address;
    const WaitTimeout &timeout;

    __device__ __forceinline__ void init(int full_arrivals, int empty_arrivals) const {
        for (int use = 0; use < DEPTH; use++) {
            mbarrier_init(get_full(use), full_arrivals);
            mbarrier_init(get_empty(use), empty_arrivals);
        }
    }

    __device__ __forceinline__ uint32_t get_full(uint32_t use) const {
        return address + use % DEPTH * 16;
    }

    __device__ __forceinline__ uint32_t get_empty(uint32_t use) const { return get_full(use) + 8; }

    __device__ __forceinline__ void wait_full(uint32_t use) const {
        mbarrier_wait(get_full(use), use / DEPTH & 1, timeout);
    }

    __device__ __forceinline__ void wait_empty(uint32_t use) const {
        mbarrier_wait(get_empty(use), ~(use / DEPTH) & 1, timeout);
    }

    /* For the one thread that loads. Returns the barrier that loads of byte_count must signal. */
    __device__ __forceinline__ uint32_t begin_loads(uint32_t use, int byte_count) const {
        wait_empty(use);
        mbarrier_arrive_expect(get_full(use), byte_count);
        return get_full(use);
    }

    /* These two are called by whole warps. */
    __device__ __forceinline__ void publish(uint32_t use) const { arrive_as_warp(get_full(use)); }
    __device__ __forceinline__ void release(uint32_t use) const { arrive_as_warp(get_empty(use)); }
};

/* Gives the two consumer warpgroups the tensor cores in alternation, warpgroup 0 first, so that
 * each does its other work behind the other's GEMMs. `turn` counts a warpgroup's turns from 0. */
struct PingPong {
    static constexpr int BYTES = 16;
    uint32_t address;
    const WaitTimeout &timeout;

    __device__ __forceinline__ void init() const {
        mbarrier_init(address, WARPGROUP_WARPS);
        mbarrier_init(address + 8, WARPGROUP_WARPS);
    }

    __device__ __forceinline__ void begin_turn(int warpgroup, uint32_t turn) const {
        mbarrier_wait(address + 8 * warpgroup, (turn ^ warpgroup ^ 1) & 1, timeout);
    }

    __device__ __forceinline__ void end_turn(int warpgroup) const {
        arrive_as_warp(address + 8 - 8 * warpgroup);
    }
};

/* Passes 32-byte work items from the thread that claims them to the block's other warps. */
template <class Item> struct WorkQueue {
    static_assert(sizeof(Item) == 32);
    static constexpr int BYTES = Pipeline<2>::BYTES + 2 * sizeof(Item);
    union Words {
        Item item;
        int4 halves[2];
        int words[8];
    };
    Pipeline<2> pipeline;

    __device__ __forceinline__ uint32_t get_slot(uint32_t use) const {
        return pipeline.address + Pipeline<2>::BYTES + use % 2 * sizeof(Item);
    }

    /* Called by one thread. */
    __device__ __forceinline__ void send(uint32_t use, Item item) const {
        const Words words = {item};
        pipeline.wait_empty(use);
        store_shared_int4(get_slot(use), words.halves[0]);
        store_shared_int4(get_slot(use) + 16, words.halves[1]);
        mbarrier_arrive(pipeline.get_full(use));
    }

    /* Called by whole warps. */
    __device__ __forceinline__ Item receive(uint32_t use) const {
        Words words;
        pipeline.wait_full(use);
        int word = load_shared_int(get_slot(use) + get_lane_index() % 8 * 4);
#pragma unroll
        for (int i = 0; i < 8; i++)
            words.words[i] = __shfl_sync(ALL_LANES, word, i);
        pipeline.release(use);
        return words.item;
    }
};
