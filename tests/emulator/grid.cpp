/* Chooses which of a grid's blocks runs. */
#include "tests/emulator/grid.h"

#include "tests/emulator/block.h"
#include "tests/emulator/call_log.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/report.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/shared_memory.h"

#include <algorithm>
#include <climits>
#include <cstdio>
#include <map>
#include <random>
#include <utility>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {

int block_slot;

namespace {

/* A time slice, in calls to advance_block, and a delay, in time slices, are random powers of two up
 * to 2 to this power. */
constexpr unsigned MAX_LOG_DURATION = 10;

/* They seed the schedule, so that a kernel's next launch has a different one. */
auto &launch_counts = *new std::map<const void *, unsigned>;
const void *running_kernel;
thread_local bool is_inside_grid;

/* Resident blocks run round-robin, but one slot at a time is delayed, so that the others overtake
 * it by whole work items. The first delay lasts until they have all stalled or finished. */
class GridScheduler {
  public:
    /* Consecutive seeds delay different blocks first. */
    explicit GridScheduler(unsigned seed)
        : delayed_slot(static_cast<int>(seed % std::min<uint64_t>(slot_count, block_count))),
          generator(seed * 7919 + 1) {}

    void run_blocks() {
        for (admit_blocks(); resident_count > 0; admit_blocks()) {
            int slot = choose_slot();
            if (slot < 0)
                time_out_blocks();
            else if (run_time_slice(slot))
                clear_stalls();
            else
                slots[slot].is_stalled = true;
        }
    }

  private:
    struct Slot {
        bool is_resident, is_stalled;
        uint3 block_index;
    };

    const bool reverse = get_settings().reverse;
    const int slot_count =
        std::min(MAX_RESIDENT_BLOCKS, get_settings().gpu_model.multiprocessor_count);
    const uint64_t block_count = uint64_t{gridDim.x} * gridDim.y * gridDim.z;
    uint64_t started_count = 0;
    int resident_count = 0, next_slot = 0;
    int delayed_slot, remaining_delay = INT_MAX;
    Slot slots[MAX_RESIDENT_BLOCKS] = {};
    std::minstd_rand generator;

    int draw_duration() { return 1 << generator() % (MAX_LOG_DURATION + 1); }
    bool can_run(int slot) const { return slots[slot].is_resident && !slots[slot].is_stalled; }

    void clear_stalls() {
        for (Slot &slot : slots)
            slot.is_stalled = false;
    }

    /* Returns -1 if every resident block has stalled. */
    int choose_slot() {
        bool is_delay_over = --remaining_delay < 0;
        for (int i = 0; i < slot_count && !is_delay_over; i++) {
            next_slot = (next_slot + (reverse ? slot_count - 1 : 1)) % slot_count;
            if (next_slot != delayed_slot && can_run(next_slot))
                return next_slot;
        }
        int slot = std::exchange(delayed_slot, static_cast<int>(generator() % slot_count));
        remaining_delay = draw_duration();
        for (int i = 0; i < slot_count; i++)
            if (can_run((slot + i) % slot_count))
                return (slot + i) % slot_count;
        return -1;
    }

    void select_slot(int slot) {
        block_slot = slot;
        blockIdx = slots[slot].block_index;
        select_shared_memory();
    }

    void release_slot() {
        slots[block_slot].is_resident = false;
        resident_count--;
    }

    /* A block that never waits finishes here, and the next one reuses its slot. */
    void admit_blocks() {
        for (int slot = 0; slot < slot_count; slot++)
            for (; !slots[slot].is_resident && started_count < block_count; started_count++) {
                uint64_t index = reverse ? block_count - 1 - started_count : started_count;
                slots[slot] = {true, false, compute_coordinates(index, gridDim)};
                resident_count++;
                select_slot(slot);
                start_block();
                if (advance_block() == Progress::FINISHED)
                    release_slot();
                clear_stalls();
            }
    }

    /* Returns whether any thread ran. */
    bool run_time_slice(int slot) {
        select_slot(slot);
        Progress progress = advance_block();
        if (progress == Progress::STALLED)
            return false;
        for (int steps = draw_duration(); steps > 1 && progress == Progress::ADVANCED; steps--)
            progress = advance_block();
        if (progress == Progress::FINISHED)
            release_slot();
        return true;
    }

    void time_out_blocks() {
        for (int slot = 0; slot < slot_count; slot++)
            if (slots[slot].is_resident) {
                select_slot(slot);
                check_deadlock();
                time_out_block();
                release_slot();
            }
    }
};

} // namespace

void run_grid(const Launch &launch) {
    log_launch(launch.kernel);
    running_kernel = launch.kernel;
    gridDim = launch.grid;
    blockDim = launch.block;
    prepare_blocks(launch);
    shared_memory_open(launch.shared_bytes);
    is_inside_grid = true;
    GridScheduler(launch_counts[launch.kernel]++ + get_settings().reverse).run_blocks();
    check_redzones();
    is_inside_grid = false;
}

std::string format_grid_position() {
    if (!is_inside_grid)
        return "";
    char position[96];
    snprintf(position, sizeof position, ", block (%u, %u, %u), thread (%u, %u, %u)", blockIdx.x,
             blockIdx.y, blockIdx.z, threadIdx.x, threadIdx.y, threadIdx.z);
    return get_function_name(running_kernel).insert(0, ", in ") + position;
}

} // namespace emulator
