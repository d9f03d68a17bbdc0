/* setmaxnreg. A block starts with as many registers as __launch_bounds__(threads, 1) allows, and
 * with an empty pool. Counts are per thread, so the pool's unit is one register for each lane. */
#include "tests/emulator/include/kernels/cuda/sm90/ptx.cuh"
#include "tests/emulator/operands.h"
#include "tests/emulator/sm90/layouts.h"
#include "tests/emulator/sm90/race_detector.h"

#include <algorithm>

using namespace emulator;

namespace {

constexpr int REGISTER_FILE_SIZE = 65536;
constexpr int MIN_REGISTERS = 24, MAX_REGISTERS = 256;
constexpr int WARPGROUP_WARPS = WARPGROUP_THREADS / LANE_COUNT;

struct Request {
    int count;
    bool is_increase;
    SourceLocation location;
    Event event;
};

struct WarpRegisters {
    int count;
    std::vector<Request> requests;
};

struct RegisterPool : BlockState {
    int free_count = 0;
    std::vector<WarpRegisters> warps;

    RegisterPool() {
        int count = std::min(MAX_REGISTERS, REGISTER_FILE_SIZE / get_thread_count() / 8 * 8);
        warps.resize(get_thread_count() / WARPGROUP_THREADS * WARPGROUP_WARPS, {count, {}});
    }

    void on_block_finished() override {
        for (size_t warp = 0; warp < warps.size(); warp++)
            if (size_t first = warp - warp % WARPGROUP_WARPS;
                warps[warp].requests.size() != warps[first].requests.size())
                report_fatal_error(
                    "divergent setmaxnreg: warp %zu executed %zu, and warp %zu executed %zu", first,
                    warps[first].requests.size(), warp, warps[warp].requests.size());
    }
};

[[noreturn]] void fail_request(const Request &request, const char *problem) {
    report_fatal_error("setmaxnreg to %d at %s:%d: %s", request.count, request.location.file,
                       request.location.line, problem);
}

void record_request(void *const *operands) {
    RaceDetector &detector = get_race_detector();
    std::vector<WarpRegisters> &warps = get_block_state<RegisterPool>().warps;
    Request request = get_lane_operands<Request>(operands, 0);
    int warp = get_warp_index(), first = warp - warp % WARPGROUP_WARPS;
    if (warp >= std::ssize(warps))
        fail_request(request, "the warpgroup has fewer than 128 threads");
    if (request.count < MIN_REGISTERS || request.count > MAX_REGISTERS || request.count % 8)
        fail_request(request, "the count is not a multiple of 8 from 24 to 256");
    if (request.is_increase ? request.count < warps[warp].count : request.count > warps[warp].count)
        fail_request(request, request.is_increase ? "an increase to fewer registers"
                                                  : "a decrease to more registers");
    size_t index = warps[warp].requests.size();
    for (int other = first; other < first + WARPGROUP_WARPS; other++) {
        const std::vector<Request> &requests = warps[other].requests;
        if (index < requests.size() && requests[index].count != request.count)
            fail_request(request, "another warp of the warpgroup sets a different count");
        if (index > 0 &&
            (index > requests.size() || !detector.has_observed(requests[index - 1].event)))
            fail_request(request, "the warpgroup has not synchronised since its previous one");
    }
    VectorClock unused = {};
    detector.release_to(unused); /* so that earlier arrivals do not cover this event */
    request.event = detector.get_current_event();
    warps[warp].requests.push_back(request);
}

Readiness poll_pool(const void *object, int64_t warp) {
    const RegisterPool &pool = *static_cast<const RegisterPool *>(object);
    const WarpRegisters &warp_state = pool.warps[warp];
    return warp_state.requests.back().count <= warp_state.count + pool.free_count
               ? Readiness::READY
               : Readiness::BLOCKED;
}

} // namespace

void emulator::set_max_registers(int count, bool is_increase, SourceLocation location) {
    Request request = {count, is_increase, location, {}};
    execute_warp_instruction(FULL_WARP_MASK, record_request, &request, location);
    RegisterPool &pool = get_block_state<RegisterPool>();
    wait_until({poll_pool, &pool, get_warp_index()}, {"increase_registers", location});
    int &own_count = pool.warps[get_warp_index()].count;
    pool.free_count += own_count - count;
    own_count = count;
}
