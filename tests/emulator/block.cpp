#include "tests/emulator/block.h"

#include "tests/emulator/banks.h"
#include "tests/emulator/fiber.h"
#include "tests/emulator/operands.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/shared_memory.h"
#include "tests/emulator/wait.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

namespace emulator {

int thread_in_block;

namespace {

struct Thread {
    Fiber fiber;
    SourceLocation location{"", 0}; /* of its barrier or warp instruction */
    unsigned mask;
    WarpInstruction instruction;
    void *operands;
};

/* The lanes of a warp that wait for one condition. */
struct Wait {
    unsigned lanes;
    Condition condition;
    Origin origin;
    const WaitTimeout *timeout;
};

/* `lanes`, `ready` and `at_instruction` are bit masks of lanes. */
struct Warp {
    int first_thread;
    unsigned lanes, ready, at_instruction;
    std::vector<Wait> waits;
};

struct Block {
    Thread threads[MAX_THREADS];
    Warp warps[MAX_WARPS]; /* in order of priority */
    int barrier_count, finished_count;
    bool has_yielded;
    std::vector<std::pair<std::unique_ptr<BlockState>, BlockState **>> states;
};

Block *const blocks = new Block[MAX_RESIDENT_BLOCKS]();
Block *block;
Warp *warp;
uint3 thread_coordinates[MAX_THREADS];
int thread_count, warp_count;
Fiber scheduler;
bool reverse;
const Launch *current_launch;

std::span<Warp> get_warps() { return {block->warps, static_cast<size_t>(warp_count)}; }

void select_thread(int thread) {
    thread_in_block = thread;
    threadIdx = thread_coordinates[thread];
}

/* Each lane switches directly to the next ready lane, and the last one to the scheduler. */
void run_next_lane(Fiber &from) {
    if (!warp->ready)
        return fiber_switch(from, scheduler);
    int lane =
        reverse ? LANE_COUNT - 1 - std::countl_zero(warp->ready) : std::countr_zero(warp->ready);
    warp->ready &= ~(1U << lane);
    select_thread(warp->first_thread + lane);
    fiber_switch(from, block->threads[thread_in_block].fiber);
}

/* Call it in tail position: after a stack switch, the CPU mispredicts every remaining return. */
void suspend_thread() { run_next_lane(block->threads[thread_in_block].fiber); }

/* A fiber runs the same thread index in every block of its slot, in every kernel. */
void run_thread_loop() {
    for (;;) {
        current_launch->thread();
        async_copies_discard();
        block->finished_count++;
        block->threads[thread_in_block].location = {"the kernel's end", 0};
        run_next_lane(block->threads[thread_in_block].fiber);
    }
}

[[noreturn]] void fail_divergent(const char *description, int thread, int other) {
    select_thread(thread);
    SourceLocation location = block->threads[thread].location,
                   other_location = block->threads[other].location;
    report_fatal_error("divergent %s at %s:%d: thread %d is at %s:%d", description, location.file,
                       location.line, other, other_location.file, other_location.line);
}

/* Runs the instruction at which `leader` waits. Returns a lane that is missing from it, or -1. */
int try_instruction(int leader) {
    const Thread *lane = &block->threads[warp->first_thread];
    unsigned mask = lane[leader].mask & warp->lanes;
    void *operands[LANE_COUNT] = {};
    for (unsigned remaining_lanes = mask; remaining_lanes; remaining_lanes &= remaining_lanes - 1) {
        int i = std::countr_zero(remaining_lanes);
        if (!(warp->at_instruction >> i & 1) || lane[i].mask != lane[leader].mask ||
            lane[i].instruction != lane[leader].instruction ||
            !is_same_location(lane[i].location, lane[leader].location))
            return i;
        operands[i] = lane[i].operands;
    }
    lane[leader].instruction(operands);
    warp->at_instruction &= ~mask;
    warp->ready |= mask;
    return -1;
}

/* Until every lane has finished, has reached a barrier or is waiting. */
void run_warp(Warp &next) {
    for (warp = &next; warp->ready;) {
        run_next_lane(scheduler);
        int leader = -1, missing = -1;
        for (unsigned remaining_lanes = warp->at_instruction; remaining_lanes;
             remaining_lanes &= (remaining_lanes - 1) & warp->at_instruction) {
            leader = std::countr_zero(remaining_lanes);
            missing = try_instruction(leader);
        }
        if (!warp->ready && missing >= 0 && warp->waits.empty())
            fail_divergent("warp instruction", warp->first_thread + leader,
                           warp->first_thread + missing);
        if (is_bank_counting_enabled)
            banks_count_warp(current_launch->kernel);
    }
}

/* Runs the first warp that has lanes to run, or a wait with this `readiness`. */
bool run_first_warp(Readiness readiness) {
    for (Warp &candidate : get_warps()) {
        auto wait = std::ranges::find(candidate.waits, readiness, [](const Wait &entry) {
            return entry.condition.poll(entry.condition.object, entry.condition.value);
        });
        if (wait != candidate.waits.end()) {
            candidate.ready |= wait->lanes;
            candidate.waits.erase(wait);
        }
        if (candidate.ready) {
            run_warp(candidate);
            return true;
        }
    }
    return false;
}

/* Returns false unless every thread that has not finished is at __syncthreads. */
bool release_barrier() {
    if (!block->barrier_count || block->barrier_count + block->finished_count < thread_count)
        return false;
    int first = 0;
    while (!block->threads[first].location.line)
        first++;
    for (int thread = 0; thread < thread_count; thread++)
        if (!is_same_location(block->threads[thread].location, block->threads[first].location))
            fail_divergent("__syncthreads", first, thread);
    block->barrier_count = 0;
    for (Warp &released : get_warps())
        released.ready = released.lanes;
    for (auto &[state, reference] : block->states)
        state->on_barrier();
    return true;
}

bool run_ready_warps() {
    bool has_run = false;
    while (run_first_warp(Readiness::READY) || release_barrier())
        has_run = true;
    return has_run;
}

void destroy_states() {
    for (auto &[state, reference] : block->states)
        *reference = nullptr;
    block->states.clear();
}

[[noreturn]] void fail_deadlock(const Warp &stalled, const Wait &reported) {
    for (const Warp &other : get_warps())
        for (const Wait &wait : other.waits)
            print_diagnostic("lanes %08x of warp %d wait in %s at %s:%d", wait.lanes,
                             other.first_thread / LANE_COUNT, wait.origin.instruction,
                             wait.origin.location.file, wait.origin.location.line);
    select_thread(stalled.first_thread + std::countr_zero(reported.lanes));
    report_fatal_error("deadlock: %s at %s:%d never returns", reported.origin.instruction,
                       reported.origin.location.file, reported.origin.location.line);
}

} // namespace

bool is_same_location(SourceLocation a, SourceLocation b) {
    return a.line == b.line && (a.file == b.file || !strcmp(a.file, b.file));
}

uint3 compute_coordinates(uint64_t index, dim3 size) {
    return {static_cast<unsigned>(index % size.x), static_cast<unsigned>(index / size.x % size.y),
            static_cast<unsigned>(index / size.x / size.y)};
}

void prepare_blocks(const Launch &launch) {
    current_launch = &launch;
    reverse = get_settings().reverse;
    thread_count = get_thread_count();
    warp_count = (thread_count + LANE_COUNT - 1) / LANE_COUNT;
    for (int thread = 0; thread < thread_count; thread++)
        thread_coordinates[thread] = compute_coordinates(thread, launch.block);
}

void start_block() {
    block = &blocks[block_slot];
    for (int thread = thread_count - 1; thread >= 0 && !block->threads[thread].fiber.entry;
         thread--)
        fiber_create(block->threads[thread].fiber, run_thread_loop);
    for (int i = 0; i < warp_count; i++) {
        Warp &started = block->warps[i];
        started.first_thread = (reverse ? warp_count - 1 - i : i) * LANE_COUNT;
        started.lanes =
            ~0U >> (LANE_COUNT - std::min(LANE_COUNT, thread_count - started.first_thread));
        started.ready = started.lanes;
    }
    block->barrier_count = block->finished_count = 0;
    block->has_yielded = false;
    shared_memory_poison();
}

Progress advance_block() {
    block = &blocks[block_slot];
    if (!run_ready_warps()) {
        if (!run_first_warp(Readiness::DEFERRED))
            return Progress::STALLED;
        run_ready_warps();
    }
    if (block->finished_count < thread_count)
        return std::exchange(block->has_yielded, false) ? Progress::YIELDED : Progress::ADVANCED;
    for (auto &[state, reference] : block->states)
        state->on_block_finished();
    destroy_states();
    return Progress::FINISHED;
}

void check_deadlock() {
    block = &blocks[block_slot];
    bool has_flag = false;
    for (const Warp &stalled : get_warps())
        for (const Wait &wait : stalled.waits) {
            if (wait.timeout && !wait.timeout->flag)
                fail_deadlock(stalled, wait);
            has_flag |= wait.timeout != nullptr;
        }
    if (has_flag)
        return;
    for (const Warp &stalled : get_warps())
        if (!stalled.waits.empty())
            fail_deadlock(stalled, stalled.waits[0]);
    report_fatal_error(
        "deadlock: some threads are at __syncthreads, and the others at a warp instruction");
}

void time_out_block() {
    block = &blocks[block_slot];
    for (Warp &stalled : get_warps()) {
        for (const Wait &wait : std::exchange(stalled.waits, {}))
            if (wait.timeout) {
                check_global(wait.timeout->flag, sizeof(int), "a timeout's flag");
                *wait.timeout->flag = 1;
            }
        stalled.at_instruction = 0;
    }
    for (int thread = 0; thread < thread_count; thread++) {
        select_thread(thread);
        async_copies_discard();
        fiber_restart(block->threads[thread].fiber);
    }
    destroy_states();
}

void attach_block_state(std::unique_ptr<BlockState> state, BlockState **reference) {
    *reference = state.get();
    block->states.emplace_back(std::move(state), reference);
}

void synchronize_block(SourceLocation location) {
    block->threads[thread_in_block].location = location;
    block->barrier_count++;
    suspend_thread();
}

void execute_warp_instruction(unsigned mask, WarpInstruction instruction, void *operands,
                              SourceLocation location) {
    Thread &thread = block->threads[thread_in_block];
    unsigned lane = 1U << thread_in_block % LANE_COUNT;
    if (!(mask & lane))
        report_fatal_error("the mask at %s:%d excludes the calling lane", location.file,
                           location.line);
    thread.location = location;
    thread.mask = mask;
    thread.instruction = instruction;
    thread.operands = operands;
    warp->at_instruction |= lane;
    suspend_thread();
}

void wait_until(Condition condition, Origin origin, const WaitTimeout *timeout) {
    auto wait = std::ranges::find(warp->waits, condition, &Wait::condition);
    if (wait == warp->waits.end()) {
        if (condition.poll(condition.object, condition.value) == Readiness::READY)
            return;
        wait = warp->waits.insert(wait, {0, condition, origin, timeout});
    }
    wait->lanes |= 1U << thread_in_block % LANE_COUNT;
    block->threads[thread_in_block].location = origin.location;
    suspend_thread();
}

void yield_to_other_warps(Origin origin) {
    wait_until({[](const void *, int64_t) { return Readiness::DEFERRED; }, nullptr, 0}, origin);
}

void yield_to_other_blocks(SourceLocation location) {
    block->has_yielded = true;
    yield_to_other_warps({"a yield", location});
}

} // namespace emulator
