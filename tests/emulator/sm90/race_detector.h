/* Finds races in shared memory between the async proxy (wgmma and TMA) and any other access, by
 * vector clocks, so whatever the schedule. A clock has a component for each warp and for each
 * mbarrier. Memory is tracked in lines of 128 bytes, from the block's first sm_90a instruction. */
#pragma once

#include "tests/emulator/block.h"
#include "tests/emulator/wait.h"

#include <array>
#include <vector>

namespace emulator {

constexpr uint32_t LINE_BYTES = 128;
constexpr int MAX_MBARRIERS = 96;

using VectorClock = std::array<int, MAX_WARPS + MAX_MBARRIERS>;

/* A time on one component of the clocks. Time 0 precedes everything. */
struct Event {
    int component, time;
};

struct LineRange {
    uint32_t first, end;
};

/* Stops the run unless the bytes are in the block's shared memory. */
LineRange make_line_range(uint32_t address, uint32_t byte_count, Origin origin);

/* Stops the run unless the GPU has sm_90a's instructions. */
void require_hopper();

/* Each method acts for the running thread. */
class RaceDetector : public BlockState {
  public:
    RaceDetector();

    Event get_current_event() const;
    bool has_observed(Event event) const {
        return clocks[get_warp_index()][event.component] >= event.time;
    }

    /* Returns the component of a new mbarrier. */
    int add_component();
    void release_to(VectorClock &clock);
    void acquire_from(const VectorClock &clock);
    void on_barrier() override;

    void record_generic_read(uint32_t address, Origin origin);
    void record_generic_write(uint32_t address, Origin origin);
    void record_proxy_fence();

    void begin_async_read(LineRange range, Origin origin);
    void end_async_read(LineRange range);

    /* `completion` is the end of the mbarrier phase that the load signals. */
    void record_tma_load(LineRange range, Event completion, Origin origin);

  private:
    /* A warp's latest accesses, by line. */
    struct WarpHistory {
        std::vector<int> generic_access, async_read, fenced_write; /* times */
        std::vector<unsigned> unfenced_lanes;
    };

    int warp_count, component_count;
    std::vector<VectorClock> clocks;    /* by warp */
    std::vector<WarpHistory> histories; /* by warp */
    std::vector<Event> last_load;       /* by line, like the next two */
    std::vector<int> active_read_count;
    std::vector<char> has_generic_write;               /* since the last load */
    std::vector<std::vector<uint32_t>> unfenced_lines; /* by thread */

    void merge_clock(VectorClock &target, const VectorClock &source) const;
    void check_load_observed(uint32_t line, Origin origin) const;
    void check_async_reads_observed(uint32_t line, Origin origin) const;
    void check_generic_writes_fenced(uint32_t line, Origin origin) const;
};

inline RaceDetector &get_race_detector() { return get_block_state<RaceDetector>(); }

} // namespace emulator
