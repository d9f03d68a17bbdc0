/* A resident block, for the grid's scheduler, and the state that models attach to one. Each
 * function applies to the block in `block_slot`. */
#pragma once

#include "tests/emulator/grid.h"

#include <memory>

namespace emulator {

enum class Progress {
    STALLED, /* no thread could run */
    ADVANCED,
    YIELDED, /* a thread has called yield_to_other_blocks */
    FINISHED
};

uint3 compute_coordinates(uint64_t index, dim3 size);

/* Before a kernel's first block. */
void prepare_blocks(const Launch &launch);

void start_block();

/* Resumes at most one DEFERRED wait, and runs warps until all have finished or are waiting. */
Progress advance_block();

/* Stops the run with a report of the stalled block's waits, unless their timeouts have flags. */
void check_deadlock();

/* Sets those flags, and makes all of the block's threads exit. */
void time_out_block();

/* It is destroyed when its block ends. */
struct BlockState {
    virtual ~BlockState() = default;
    virtual void on_barrier() {}        /* all threads have arrived at __syncthreads */
    virtual void on_block_finished() {} /* not called after a timeout */
};

void attach_block_state(std::unique_ptr<BlockState> state, BlockState **reference);

template <class State> inline BlockState *states_by_slot[MAX_RESIDENT_BLOCKS];

/* Null until get_block_state has been called in this block. */
template <class State> State *find_block_state() {
    return static_cast<State *>(states_by_slot<State>[block_slot]);
}

template <class State> State &get_block_state() {
    if (!find_block_state<State>()) [[unlikely]]
        attach_block_state(std::make_unique<State>(), &states_by_slot<State>[block_slot]);
    return *find_block_state<State>();
}

} // namespace emulator
