/* A kernel's threads. A block's warps run one after another, each as far as its next barrier or
 * wait; a warp's lanes each run as far as their next warp-wide instruction. That is the widest skew
 * that the hardware may show. Blocks run one after another unless they wait (wait.h): then up to
 * MAX_RESIDENT_BLOCKS are interleaved. One kernel runs at a time. */
#pragma once

#include <cstdint>
#include <cuda_runtime.h>
#include <functional>
#include <string>

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

constexpr int LANE_COUNT = 32;
constexpr int MAX_THREADS = 1024;
constexpr int MAX_WARPS = MAX_THREADS / LANE_COUNT;
constexpr int MAX_RESIDENT_BLOCKS = 3;

/* As a default argument, the call site. */
struct SourceLocation {
    const char *file;
    int line;
    SourceLocation(const char *in = __builtin_FILE(), int at = __builtin_LINE())
        : file(in), line(at) {}
};

bool is_same_location(SourceLocation a, SourceLocation b);

struct Launch {
    const void *kernel;
    dim3 grid, block;
    size_t shared_bytes;
    std::function<void()> thread; /* calls the kernel with its arguments */
};

void run_grid(const Launch &launch);

/* ", in KERNEL, block (...), thread (...)", or an empty string on the host. */
std::string format_grid_position();

/* The rest is for the thread that is running. */

extern int thread_in_block;
extern int block_slot; /* the block's index among the resident ones */

inline int get_warp_index() { return thread_in_block / LANE_COUNT; }
inline int get_thread_count() { return static_cast<int>(blockDim.x * blockDim.y * blockDim.z); }

void synchronize_block(SourceLocation location);

/* operands[lane] is null for a lane that does not participate. */
using WarpInstruction = void (*)(void *const *operands);

/* Waits for the lanes of `mask`, then runs `instruction` once for all of them. */
void execute_warp_instruction(unsigned mask, WarpInstruction instruction, void *operands,
                              SourceLocation location);

} // namespace emulator
