/* What nvcc adds to C++, for a host compiler. It is included ahead of every .cu file. Types, bf16
 * and the libraries' declarations come from the toolkit's own headers. */
#pragma once

#include "tests/emulator/grid.h"
#include "tests/emulator/operands.h"
#include "tests/emulator/report.h"
#include "tests/emulator/runtime.h"
#include "tests/emulator/shared_memory.h"
#include "tests/emulator/wait.h"

#include <bit>
#include <cuda_bf16.h>
#include <math.h>
#include <string.h>
#include <type_traits>
#include <utility>

#undef __forceinline__
#define __forceinline__ inline
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__
#undef __shared__
#define __shared__ kernels_may_only_use_dynamic_shared_memory

namespace emulator {

/* Pointers may lie anywhere in a parameter. Without GCC, stale padding could be misread as one. */
template <class P>
void check_pointers([[maybe_unused]] const void *kernel, [[maybe_unused]] P value) {
#if __has_builtin(__builtin_clear_padding)
    if constexpr (alignof(P) >= alignof(void *)) {
        __builtin_clear_padding(&value);
        void *words[sizeof(P) / sizeof(void *)];
        memcpy(words, &value, sizeof words);
        for (void *word : words)
            reject_host_pointer(kernel, word);
    }
#endif
}

/* kernel<<<grid, block, shared_bytes, stream>>>(arguments) becomes configure(...)(arguments). */
template <class... P>
auto configure(void (*kernel)(P...), dim3 grid, dim3 block, size_t shared_bytes,
               cudaStream_t stream) {
    static_assert((sizeof(P) + ... + 0) <= 4096, "a kernel's parameters are limited to 4 KiB");
    static_assert((!std::is_reference_v<P> && ...), "a kernel takes its parameters by value");
    return [=](P... arguments) {
        auto *address = reinterpret_cast<const void *>(kernel);
        (check_pointers(address, arguments), ...);
        queue_launch({address, grid, block, shared_bytes, [=] { kernel(arguments...); }}, stream);
    };
}

template <class T> T shuffle(unsigned mask, T value, int source, SourceLocation location) {
    struct Operands {
        T value, result;
        int source;
    } lane_operands = {value, value, source};
    auto instruction = [](void *const *operands) {
        for (int lane = 0; lane < LANE_COUNT; lane++) {
            auto *receiver = static_cast<Operands *>(operands[lane]);
            if (receiver && !operands[receiver->source])
                report_fatal_error("lane %d shuffles from lane %d, which is not in the mask", lane,
                                   receiver->source);
            if (receiver)
                receiver->result = static_cast<Operands *>(operands[receiver->source])->value;
        }
    };
    execute_warp_instruction(mask, instruction, &lane_operands, location);
    return lane_operands.result;
}

inline int get_lane_index() { return thread_in_block % LANE_COUNT; }

} // namespace emulator

/* The toolkit declares this overload only for nvcc. */
template <class... P>
cudaError_t cudaFuncSetAttribute(void (*kernel)(P...), cudaFuncAttribute attribute, int value) {
    return cudaFuncSetAttribute(reinterpret_cast<const void *>(kernel), attribute, value);
}

inline void __syncthreads(emulator::SourceLocation location = {}) {
    emulator::synchronize_block(location);
}

inline void __syncwarp(unsigned mask = ~0U, emulator::SourceLocation location = {}) {
    emulator::execute_warp_instruction(mask, [](void *const *) {}, nullptr, location);
}

/* A shuffle operates within segments of `width` lanes. */
template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32,
              emulator::SourceLocation location = {}) {
    int first = emulator::get_lane_index() / width * width;
    return emulator::shuffle(mask, value, first + (source & (width - 1)), location);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = 32,
                  emulator::SourceLocation location = {}) {
    int lane = emulator::get_lane_index(), source = lane ^ lane_mask;
    return emulator::shuffle(mask, value, source / width > lane / width ? lane : source, location);
}

/* The lanes of `mask` that hold the same value as this one. */
inline unsigned __match_any_sync(unsigned mask, int value, emulator::SourceLocation location = {}) {
    struct Operands {
        int value;
        unsigned match_mask;
    } lane_operands = {value, 0};
    auto instruction = [](void *const *operands) {
        auto get_operands = [&](int lane) { return static_cast<Operands *>(operands[lane]); };
        for (int lane = 0; lane < emulator::LANE_COUNT; lane++)
            for (int other = 0; get_operands(lane) && other < emulator::LANE_COUNT; other++)
                if (get_operands(other) && get_operands(other)->value == get_operands(lane)->value)
                    get_operands(lane)->match_mask |= 1U << other;
    };
    emulator::execute_warp_instruction(mask, instruction, &lane_operands, location);
    return lane_operands.match_mask;
}

/* A bit for each lane of `mask` whose predicate is not 0. */
inline unsigned __ballot_sync(unsigned mask, int predicate,
                              emulator::SourceLocation location = {}) {
    auto instruction = [](void *const *operands) {
        unsigned ballot = 0;
        for (int lane = 0; lane < emulator::LANE_COUNT; lane++)
            if (operands[lane] && *static_cast<unsigned *>(operands[lane]))
                ballot |= 1U << lane;
        for (int lane = 0; lane < emulator::LANE_COUNT; lane++)
            if (operands[lane])
                *static_cast<unsigned *>(operands[lane]) = ballot;
    };
    unsigned operand = predicate != 0;
    emulator::execute_warp_instruction(mask, instruction, &operand, location);
    return operand;
}

inline int __any_sync(unsigned mask, int predicate, emulator::SourceLocation location = {}) {
    return __ballot_sync(mask, predicate, location) != 0;
}

/* Persistent blocks claim work with it, so other blocks run next and claim theirs. */
inline int atomicAdd(int *counter, int value, emulator::SourceLocation location = {}) {
    emulator::check_global(counter, sizeof *counter, "the target of atomicAdd");
    int previous = std::exchange(*counter, *counter + value);
    emulator::yield_to_other_blocks(location);
    return previous;
}

/* Global memory is sequentially consistent here. */
inline void __threadfence() {}
template <class T> T __ldg(const T *pointer) { return *pointer; }

/* glibc declares these names, and does not export them. */
#define __expf(x) expf(x)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)

inline float __frcp_rn(float x) { return 1 / x; }
inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126F ? x * (0 / y) : x / y; }

template <class A, class B> std::common_type_t<A, B> min(A a, B b) { return b < a ? b : a; }
template <class A, class B> std::common_type_t<A, B> max(A a, B b) { return a < b ? b : a; }

inline int __popc(unsigned bits) { return std::popcount(bits); }
