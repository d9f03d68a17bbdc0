/* mbarriers. A phase completes when its pending arrivals and its transaction bytes are both 0. */
#include "tests/emulator/sm90/mbarrier.h"

#include "tests/emulator/include/kernels/cuda/sm90/ptx.cuh"
#include "tests/emulator/report.h"
#include "tests/emulator/settings.h"

#include <cstring>
#include <deque>

using namespace emulator;

namespace {

constexpr int MAX_COUNT = (1 << 20) - 1; /* of arrivals, and of transaction bytes */

/* An mbarrier's bytes in shared memory hold its index in Mbarriers::all, XORed with this. */
constexpr uint64_t SIGNATURE = 0x7fc1'7fc2'7fc3'7f00;

struct Mbarrier {
    uint32_t address;
    int component; /* of the vector clocks; its time is the number of completed phases */
    Event initialization;
    int arrival_count, pending_count = arrival_count;
    int phase = 0;
    bool is_previous_phase_observed = true;
    int expected_bytes = 0, issued_bytes = 0;
    std::vector<std::function<void()>> transactions = {};
    VectorClock arrivals = {}, completion = {};
};

struct Mbarriers : BlockState {
    std::deque<Mbarrier> all;
    bool has_lost_load = false;

    void on_block_finished() override {
        for (const Mbarrier &barrier : all)
            if (barrier.issued_bytes)
                report_fatal_error(
                    "the block ends with TMA loads in flight, on the mbarrier at byte %u",
                    barrier.address);
    }
};

[[noreturn]] void fail_misuse(Origin origin, uint32_t address, const char *problem) {
    report_fatal_error("%s at %s:%d: the mbarrier at byte %u %s", origin.instruction,
                       origin.location.file, origin.location.line, address, problem);
}

Mbarrier &get_mbarrier(uint32_t address, Origin origin) {
    const RaceDetector &detector = get_race_detector();
    std::deque<Mbarrier> &all = get_block_state<Mbarriers>().all;
    uint64_t index;
    memcpy(&index, get_shared_pointer(address, sizeof index), sizeof index);
    index ^= SIGNATURE;
    if (index >= all.size() || all[index].address != address)
        fail_misuse(origin, address, "is not initialised, or has been overwritten");
    if (!detector.has_observed(all[index].initialization))
        fail_misuse(origin, address, "was initialised by another warp, with no barrier since");
    return all[index];
}

void complete_phase(Mbarrier &barrier) {
    for (const auto &complete : barrier.transactions)
        complete();
    barrier.transactions.clear();
    barrier.expected_bytes = barrier.issued_bytes = 0;
    barrier.pending_count = barrier.arrival_count;
    barrier.is_previous_phase_observed = false;
    barrier.completion = barrier.arrivals;
    barrier.completion[barrier.component] = ++barrier.phase;
}

void check_byte_counts(const Mbarrier &barrier, Origin origin) {
    if (barrier.pending_count == 0 && barrier.issued_bytes > barrier.expected_bytes)
        report_fatal_error(
            "%s at %s:%d: the mbarrier at byte %u expects %d bytes, and TMA loads deliver %d",
            origin.instruction, origin.location.file, origin.location.line, barrier.address,
            barrier.expected_bytes, barrier.issued_bytes);
}

void arrive_and_expect(uint32_t address, int byte_count, Origin origin) {
    Mbarrier &barrier = get_mbarrier(address, origin);
    if (byte_count < 0 || byte_count > MAX_COUNT - barrier.expected_bytes)
        fail_misuse(origin, address, "expects a byte count outside 0 to 2^20 - 1");
    if (barrier.pending_count == 0)
        fail_misuse(origin, address, "gets an arrival while its phase waits only for TMA loads");
    if (!barrier.is_previous_phase_observed)
        fail_misuse(origin, address, "gets an arrival before any wait for its previous phase");
    get_race_detector().release_to(barrier.arrivals);
    barrier.expected_bytes += byte_count;
    barrier.pending_count--;
    check_byte_counts(barrier, origin);
    if (barrier.pending_count == 0 && barrier.expected_bytes == 0)
        complete_phase(barrier);
}

Readiness poll_phase(const void *object, int64_t parity) {
    const Mbarrier &barrier = *static_cast<const Mbarrier *>(object);
    if (barrier.phase % 2 != parity)
        return Readiness::READY;
    return barrier.pending_count == 0 && barrier.issued_bytes == barrier.expected_bytes
               ? Readiness::DEFERRED
               : Readiness::BLOCKED;
}

} // namespace

Event emulator::add_transaction(uint32_t address, int byte_count, std::function<void()> complete,
                                Origin origin) {
    Mbarrier &barrier = get_mbarrier(address, origin);
    bool &has_lost_load = get_block_state<Mbarriers>().has_lost_load;
    if (has_injected_fault(HopperFault::LOST_LOAD) && !has_lost_load) {
        has_lost_load = true;
    } else {
        barrier.issued_bytes += byte_count;
        barrier.transactions.push_back(std::move(complete));
        check_byte_counts(barrier, origin);
    }
    return {barrier.component, barrier.phase + 1};
}

void mbarrier_init(uint32_t barrier, int arrival_count, SourceLocation location) {
    RaceDetector &detector = get_race_detector();
    std::deque<Mbarrier> &all = get_block_state<Mbarriers>().all;
    if (arrival_count < 1 || arrival_count > MAX_COUNT)
        fail_misuse({"mbarrier_init", location}, barrier,
                    "has an arrival_count outside 1 to 2^20 - 1");
    for (const Mbarrier &other : all)
        if (other.address == barrier)
            fail_misuse({"mbarrier_init", location}, barrier, "is already initialised");
    uint64_t contents = all.size() ^ SIGNATURE;
    memcpy(get_shared_pointer(barrier, sizeof contents), &contents, sizeof contents);
    all.push_back({barrier, detector.add_component(), detector.get_current_event(), arrival_count});
}

void mbarrier_arrive(uint32_t barrier, SourceLocation location) {
    arrive_and_expect(barrier, 0, {"mbarrier_arrive", location});
}

void mbarrier_arrive_expect(uint32_t barrier, int byte_count, SourceLocation location) {
    arrive_and_expect(barrier, byte_count, {"mbarrier_arrive_expect", location});
}

void mbarrier_wait(uint32_t barrier, uint32_t parity, const WaitTimeout &timeout,
                   SourceLocation location) {
    Origin origin = {"mbarrier_wait", location};
    Mbarrier &awaited = get_mbarrier(barrier, origin);
    if (parity > 1)
        fail_misuse(origin, barrier, "is waited for with a parity other than 0 or 1");
    wait_until({poll_phase, &awaited, parity}, origin, &timeout);
    if (poll_phase(&awaited, parity) == Readiness::DEFERRED)
        complete_phase(awaited);
    awaited.is_previous_phase_observed = true;
    RaceDetector &detector = get_race_detector();
    if (!detector.has_observed({awaited.component, awaited.phase}))
        detector.acquire_from(awaited.completion);
}
