#include "tests/emulator/sm90/race_detector.h"

#include "tests/emulator/report.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/shared_memory.h"

#include <algorithm>
#include <bit>
#include <format>

namespace emulator {
namespace {

[[noreturn]] void fail_race(Origin origin, uint32_t line, const std::string &other_access) {
    report_fatal_error("%s at %s:%d races with %s, at byte %u of shared memory", origin.instruction,
                       origin.location.file, origin.location.line, other_access.c_str(),
                       line * LINE_BYTES);
}

} // namespace

LineRange make_line_range(uint32_t address, uint32_t byte_count, Origin origin) {
    if (size_t{address} + byte_count > shared_byte_count)
        report_fatal_error(
            "%s at %s:%d is out of bounds, at bytes %u to %zu of %zu bytes of shared memory",
            origin.instruction, origin.location.file, origin.location.line, address,
            size_t{address} + byte_count, shared_byte_count);
    return {address / LINE_BYTES, (address + byte_count + LINE_BYTES - 1) / LINE_BYTES};
}

void require_hopper() {
    const GpuModel &gpu_model = get_settings().gpu_model;
    if (gpu_model.major != 9)
        report_fatal_error("an sm_90a instruction on compute capability %d.%d", gpu_model.major,
                           gpu_model.minor);
}

RaceDetector::RaceDetector()
    : warp_count((get_thread_count() + LANE_COUNT - 1) / LANE_COUNT), component_count(warp_count),
      clocks(warp_count), unfenced_lines(get_thread_count()) {
    require_hopper();
    size_t line_count = (shared_byte_count + LINE_BYTES - 1) / LINE_BYTES;
    last_load.resize(line_count);
    active_read_count.resize(line_count);
    has_generic_write.resize(line_count);
    std::vector<int> zeros(line_count);
    for (int warp = 0; warp < warp_count; warp++) {
        clocks[warp][warp] = 1;
        histories.push_back({zeros, zeros, zeros, std::vector<unsigned>(line_count)});
    }
}

Event RaceDetector::get_current_event() const {
    int warp = get_warp_index();
    return {warp, clocks[warp][warp]};
}

int RaceDetector::add_component() {
    if (component_count == warp_count + MAX_MBARRIERS)
        report_fatal_error("more than %d mbarriers in a block are not modelled", MAX_MBARRIERS);
    return component_count++;
}

void RaceDetector::merge_clock(VectorClock &target, const VectorClock &source) const {
    for (int i = 0, count = component_count; i < count; i++)
        target[i] = std::max(target[i], source[i]);
}

void RaceDetector::release_to(VectorClock &clock) {
    int warp = get_warp_index();
    merge_clock(clock, clocks[warp]);
    clocks[warp][warp]++;
}

void RaceDetector::acquire_from(const VectorClock &clock) {
    merge_clock(clocks[get_warp_index()], clock);
}

void RaceDetector::on_barrier() {
    VectorClock merged = {};
    for (const VectorClock &clock : clocks)
        merge_clock(merged, clock);
    for (int warp = 0; warp < warp_count; warp++) {
        clocks[warp] = merged;
        clocks[warp][warp]++;
    }
}

void RaceDetector::check_load_observed(uint32_t line, Origin origin) const {
    if (!has_observed(last_load[line])) [[unlikely]]
        fail_race(origin, line, "a TMA load whose mbarrier phase it has not waited for");
}

void RaceDetector::check_async_reads_observed(uint32_t line, Origin origin) const {
    if (active_read_count[line])
        fail_race(origin, line, "a read by a wgmma or TMA store that is in flight");
    for (int warp = 0; warp < warp_count; warp++)
        if (!has_observed({warp, histories[warp].async_read[line]}))
            fail_race(origin, line, std::format("a read by a wgmma or TMA store of warp {}", warp));
}

void RaceDetector::check_generic_writes_fenced(uint32_t line, Origin origin) const {
    for (int warp = 0; warp < warp_count; warp++) {
        if (unsigned lanes = histories[warp].unfenced_lanes[line])
            fail_race(origin, line,
                      std::format("a write by thread {} that no fence_async_shared has followed",
                                  warp * LANE_COUNT + std::countr_zero(lanes)));
        if (!has_observed({warp, histories[warp].fenced_write[line]}))
            fail_race(origin, line, std::format("a write and its proxy fence by warp {}", warp));
    }
}

void RaceDetector::record_generic_read(uint32_t address, Origin origin) {
    auto [warp, time] = get_current_event();
    check_load_observed(address / LINE_BYTES, origin);
    histories[warp].generic_access[address / LINE_BYTES] = time;
}

void RaceDetector::record_generic_write(uint32_t address, Origin origin) {
    uint32_t line = address / LINE_BYTES;
    record_generic_read(address, origin);
    unsigned &lanes = histories[get_warp_index()].unfenced_lanes[line];
    /* An async read after an unfenced write has been reported, so one check is enough. */
    if (!lanes)
        check_async_reads_observed(line, origin);
    unsigned lane = 1U << thread_in_block % LANE_COUNT;
    if (!(lanes & lane))
        unfenced_lines[thread_in_block].push_back(line);
    lanes |= lane;
    has_generic_write[line] = true;
}

void RaceDetector::record_proxy_fence() {
    auto [warp, time] = get_current_event();
    for (uint32_t line : unfenced_lines[thread_in_block]) {
        histories[warp].unfenced_lanes[line] &= ~(1U << thread_in_block % LANE_COUNT);
        histories[warp].fenced_write[line] = time;
    }
    unfenced_lines[thread_in_block].clear();
}

void RaceDetector::begin_async_read(LineRange range, Origin origin) {
    for (uint32_t line = range.first; line < range.end; line++) {
        check_load_observed(line, origin);
        if (has_generic_write[line])
            check_generic_writes_fenced(line, origin);
        active_read_count[line]++;
    }
}

void RaceDetector::end_async_read(LineRange range) {
    auto [warp, time] = get_current_event();
    for (uint32_t line = range.first; line < range.end; line++) {
        active_read_count[line]--;
        histories[warp].async_read[line] = time;
    }
}

void RaceDetector::record_tma_load(LineRange range, Event completion, Origin origin) {
    for (uint32_t line = range.first; line < range.end; line++) {
        check_load_observed(line, origin);
        check_async_reads_observed(line, origin);
        if (has_generic_write[line])
            check_generic_writes_fenced(line, origin);
        for (int warp = 0; warp < warp_count; warp++)
            if (!has_observed({warp, histories[warp].generic_access[line]}))
                fail_race(origin, line, std::format("a load or store by warp {}", warp));
        last_load[line] = completion;
        has_generic_write[line] = false;
    }
}

} // namespace emulator
