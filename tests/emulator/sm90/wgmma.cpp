/* wgmma. A thread records an instruction without leaving its fiber, and the record is compared with
 * the rest of its warpgroup's. A warp computes its 16 rows at the wait that covers it. */
#include "tests/emulator/call_log.h"
#include "tests/emulator/include/kernels/cuda/sm90/ptx_wgmma.cuh"
#include "tests/emulator/operands.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/shared_memory.h"
#include "tests/emulator/sm90/race_detector.h"
#include "tests/emulator/sm90/wgmma_math.h"

#include <algorithm>
#include <utility>

using namespace emulator;

namespace {

constexpr int WARPGROUP_WARPS = WARPGROUP_THREADS / LANE_COUNT;
constexpr float WRONG_WGMMA_FACTOR = 1.125F;

/* A signalling NaN, so that arithmetic on it changes its bits. */
constexpr uint32_t IN_FLIGHT_BITS = 0x7fa5a5a5;

using LineRanges = std::vector<LineRange>;

/* A warp's accumulators, while instructions on them are in flight. */
struct Accumulator {
    float *registers[LANE_COUNT];
    int column_count, instruction_count;
    alignas(64) float values[WARP_ROWS * MAX_WGMMA_N];
};

/* What an instruction has for each warp. */
struct WarpOperands {
    Accumulator *accumulator; /* null until the warp's first lane issues it */
    bool is_first_on_accumulator;
    LineRanges a_lines;
    const uint32_t *a_registers[LANE_COUNT];
    uint32_t a_values[LANE_COUNT][4];
};

struct Instruction {
    WgmmaOperands operands;
    SourceLocation location;
    int64_t group;
    int issued_thread_count, retired_warp_count;
    LineRanges b_lines;
    WarpOperands warps[WARPGROUP_WARPS];
    alignas(64) float b_values[WGMMA_K * MAX_WGMMA_N]; /* unpacked by the first warp to retire it */
};

/* Recycles objects that are too large to allocate and initialise for each instruction. */
template <class T> struct Recycler {
    static inline auto &unused = *new std::vector<T *>;

    void operator()(T *object) const { unused.push_back(object); }

    static std::unique_ptr<T, Recycler> acquire_object() {
        if (unused.empty())
            unused.push_back(new T);
        std::unique_ptr<T, Recycler> object(unused.back());
        unused.pop_back();
        return object;
    }
};

template <class T> using Recycled = std::unique_ptr<T, Recycler<T>>;

struct ThreadState {
    int64_t issued_count, open_group;
};

struct WarpState {
    int64_t retired_count = 0;
    bool is_fenced = false; /* since a wait last returned registers to it */
    std::vector<Recycled<Accumulator>> accumulators;
};

struct Warpgroup {
    std::vector<Recycled<Instruction>> in_flight;
    int64_t retired_count = 0; /* by all warps */
    WarpState warps[WARPGROUP_WARPS];
    ThreadState threads[WARPGROUP_THREADS] = {};

    int64_t get_issued_count() const { return retired_count + std::ssize(in_flight); }
    Instruction &get_instruction(int64_t index) const { return *in_flight[index - retired_count]; }
};

struct Warpgroups : BlockState {
    std::vector<Warpgroup> all;

    Warpgroups() : all(get_thread_count() / WARPGROUP_THREADS) { require_hopper(); }

    void on_block_finished() override {
        for (const Warpgroup &warpgroup : all)
            for (const auto &instruction : warpgroup.in_flight)
                report_fatal_error("the block ends with the wgmma at %s:%d in flight",
                                   instruction->location.file, instruction->location.line);
    }
};

Warpgroup &get_warpgroup() {
    std::vector<Warpgroup> &all = get_block_state<Warpgroups>().all;
    size_t index = static_cast<size_t>(thread_in_block) / WARPGROUP_THREADS;
    if (index >= all.size())
        report_fatal_error("a wgmma instruction in a warpgroup of fewer than %d threads",
                           WARPGROUP_THREADS);
    return all[index];
}

int get_warp_in_warpgroup() { return get_warp_index() % WARPGROUP_WARPS; }

[[noreturn]] void fail_wgmma(SourceLocation location, const char *problem) {
    report_fatal_error("wgmma at %s:%d: %s", location.file, location.line, problem);
}

/* lines = those that hold `count` rows of A or columns of B, from `first`. */
void find_operand_lines(LineRanges &lines, MatrixDescriptor descriptor, Major major, int first,
                        int count, SourceLocation location) {
    OperandLayout layout = decode_descriptor(descriptor);
    uint32_t span = layout.swizzle_bytes;
    if (descriptor.low & 0xc000c000 || descriptor.high & 0x3ff1c000)
        fail_wgmma(location, "a descriptor has reserved bits set");
    if (layout.base_offset)
        fail_wgmma(location, "a descriptor with a base offset is not modelled");
    if (span > 16 && layout.start % (8 * span) >= LINE_BYTES)
        fail_wgmma(location, "a descriptor's start address is not aligned to its swizzle pattern");
    lines.clear();
    for (int k = 0; k < WGMMA_K; k += 8)
        for (int mn = first; mn < first + count; mn += 8) {
            uint32_t address = compute_linear_address(layout, major, mn, k) & ~(span - 1);
            LineRange range = make_line_range(address, 8 * span, {"wgmma", location});
            auto adjacent = std::ranges::find_if(lines, [&](LineRange other) {
                return other.first <= range.first && range.first <= other.end;
            });
            if (adjacent == lines.end())
                lines.push_back(range);
            else
                adjacent->end = std::max(adjacent->end, range.end);
        }
}

/* By the warpgroup's first thread to reach the instruction. */
void append_instruction(Warpgroup &warpgroup, const WgmmaOperands &operands, int64_t group,
                        SourceLocation location) {
    Instruction &instruction =
        *warpgroup.in_flight.emplace_back(Recycler<Instruction>::acquire_object());
    instruction.operands = operands;
    instruction.location = location;
    instruction.group = group;
    instruction.issued_thread_count = instruction.retired_warp_count = 0;
    for (WarpOperands &warp : instruction.warps)
        warp.accumulator = nullptr;
    find_operand_lines(instruction.b_lines, operands.b, operands.b_major, 0, operands.column_count,
                       location);
}

/* By a warp's first lane to reach the instruction. */
void start_in_warp(Instruction &instruction, WarpState &warp, float *d, bool is_a_shared) {
    const WgmmaOperands &operands = instruction.operands;
    WarpOperands &warp_state = instruction.warps[get_warp_in_warpgroup()];
    auto found = std::ranges::find(warp.accumulators, d, [](const auto &accumulator) {
        return accumulator->registers[thread_in_block % LANE_COUNT];
    });
    warp_state.is_first_on_accumulator = found == warp.accumulators.end();
    if (!warp.is_fenced && (warp_state.is_first_on_accumulator || !is_a_shared))
        fail_wgmma(instruction.location, "no wgmma_fence follows the last access to its registers");
    if (warp_state.is_first_on_accumulator) {
        found = warp.accumulators.insert(found, Recycler<Accumulator>::acquire_object());
        (*found)->column_count = operands.column_count;
        (*found)->instruction_count = 0;
    }
    warp_state.accumulator = found->get();
    warp_state.accumulator->instruction_count++;
    if (warp_state.accumulator->column_count != operands.column_count)
        fail_wgmma(instruction.location, "its accumulators are in flight with another shape");
    warp_state.a_lines.clear();
    if (is_a_shared)
        find_operand_lines(warp_state.a_lines, operands.a, operands.a_major,
                           get_warp_in_warpgroup() * WARP_ROWS, WARP_ROWS, instruction.location);
    for (const LineRanges *lines : {&warp_state.a_lines, &instruction.b_lines})
        for (LineRange range : *lines)
            get_race_detector().begin_async_read(range, {"wgmma", instruction.location});
}

/* Calls visit(two registers, their two values) for all of a lane's accumulators. */
template <class Visit> void for_each_pair(Accumulator &accumulator, int lane, Visit visit) {
    float *registers = accumulator.registers[lane];
    for (int i = 0, count = accumulator.column_count; i < count / 2; i += 2) {
        auto [row, column] = get_fragment_index(lane, i);
        visit(registers + i, accumulator.values + row * count + column);
    }
}

constexpr uint64_t IN_FLIGHT_PAIR = uint64_t{IN_FLIGHT_BITS} << 32 | IN_FLIGHT_BITS;

void capture_accumulators(Accumulator &accumulator, int lane, float *d) {
    accumulator.registers[lane] = d;
    for_each_pair(accumulator, lane, [](float *registers, float *values) {
        memcpy(values, registers, sizeof IN_FLIGHT_PAIR);
        memcpy(registers, &IN_FLIGHT_PAIR, sizeof IN_FLIGHT_PAIR);
    });
}

void return_accumulators(Accumulator &accumulator, SourceLocation location) {
    bool is_modified = false;
    for (int lane = 0; lane < LANE_COUNT; lane++)
        for_each_pair(accumulator, lane, [&](float *registers, const float *values) {
            is_modified |= memcmp(registers, &IN_FLIGHT_PAIR, sizeof IN_FLIGHT_PAIR) != 0;
            memcpy(registers, values, sizeof IN_FLIGHT_PAIR);
        });
    if (is_modified)
        fail_wgmma(location, "its accumulators were written while it was in flight");
}

/* a (WGMMA_K, WARP_ROWS) = the warp's fragments. */
void unpack_a_registers(float *a, const WarpOperands &warp_state, SourceLocation location) {
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        if (memcmp(warp_state.a_registers[lane], warp_state.a_values[lane],
                   sizeof warp_state.a_values[lane]) != 0)
            fail_wgmma(location, "the registers of `a` were written while it was in flight");
        for (int i = 0; i < 4; i++) {
            auto [row, k] = get_fragment_index(lane, 2 * i);
            a[k * WARP_ROWS + row] = unpack_low_bf16(warp_state.a_values[lane][i]);
            a[(k + 1) * WARP_ROWS + row] = unpack_high_bf16(warp_state.a_values[lane][i]);
        }
    }
}

void retire_in_warp(Instruction &instruction, WarpState &warp) {
    const WgmmaOperands &operands = instruction.operands;
    const WarpOperands &warp_state = instruction.warps[get_warp_in_warpgroup()];
    if (instruction.retired_warp_count++ == 0)
        unpack_operand(instruction.b_values, shared_base, decode_descriptor(operands.b),
                       operands.b_major, 0, operands.column_count);
    float a[WGMMA_K * WARP_ROWS];
    if (warp_state.a_lines.empty())
        unpack_a_registers(a, warp_state, instruction.location);
    else
        unpack_operand(a, shared_base, decode_descriptor(operands.a), operands.a_major,
                       get_warp_in_warpgroup() * WARP_ROWS, WARP_ROWS);
    if (has_injected_fault(HopperFault::WRONG_WGMMA))
        for (float &value : a)
            value *= WRONG_WGMMA_FACTOR;

    Accumulator &accumulator = *warp_state.accumulator;
    if (!operands.accumulate)
        std::fill_n(accumulator.values, WARP_ROWS * operands.column_count, 0.0F);
    multiply_accumulate(accumulator.values, a, instruction.b_values, operands.column_count);
    advance_simulated_clock(2 * WARP_ROWS * WGMMA_K * operands.column_count);
    for (const LineRanges *lines : {&warp_state.a_lines, &std::as_const(instruction).b_lines})
        for (LineRange range : *lines)
            get_race_detector().end_async_read(range);
    if (--accumulator.instruction_count == 0) {
        return_accumulators(accumulator, instruction.location);
        std::erase_if(warp.accumulators, [&](auto &entry) { return entry.get() == &accumulator; });
        warp.is_fenced = false;
    }
}

/* An instruction can complete only when the whole warpgroup has issued it. */
Readiness poll_issued(const void *instruction, int64_t) {
    return static_cast<const Instruction *>(instruction)->issued_thread_count == WARPGROUP_THREADS
               ? Readiness::DEFERRED
               : Readiness::BLOCKED;
}

struct WaitOperands {
    int64_t end_group, issued_count;
    SourceLocation location;
};

void check_wait_converged(void *const *operands) {
    const WaitOperands &first = get_lane_operands<WaitOperands>(operands, 0);
    for (int lane = 1; lane < LANE_COUNT; lane++) {
        const WaitOperands &other = get_lane_operands<WaitOperands>(operands, lane);
        if (other.end_group != first.end_group || other.issued_count != first.issued_count)
            report_fatal_error(
                "divergent wgmma or wgmma_commit before the wgmma_wait at %s:%d: lanes 0 and %d "
                "differ",
                first.location.file, first.location.line, lane);
    }
}

} // namespace

void emulator::issue_wgmma(float *d, const uint32_t *a_registers, const WgmmaOperands &operands,
                           SourceLocation location) {
    Warpgroup &warpgroup = get_warpgroup();
    ThreadState &thread = warpgroup.threads[thread_in_block % WARPGROUP_THREADS];
    if (thread.issued_count == warpgroup.get_issued_count())
        append_instruction(warpgroup, operands, thread.open_group, location);
    Instruction &instruction = warpgroup.get_instruction(thread.issued_count++);
    if ((location.file != instruction.location.file ||
         location.line != instruction.location.line) &&
        !is_same_location(location, instruction.location))
        report_fatal_error("divergent wgmma at %s:%d: another thread of the warpgroup is at %s:%d",
                           location.file, location.line, instruction.location.file,
                           instruction.location.line);
    if (memcmp(&operands, &instruction.operands, sizeof operands) != 0 ||
        thread.open_group != instruction.group)
        fail_wgmma(location, "its operands or its group differ between threads of the warpgroup");
    instruction.issued_thread_count++;

    int lane = thread_in_block % LANE_COUNT;
    WarpOperands &warp_state = instruction.warps[get_warp_in_warpgroup()];
    if (!warp_state.accumulator)
        start_in_warp(instruction, warpgroup.warps[get_warp_in_warpgroup()], d, !a_registers);
    if (warp_state.is_first_on_accumulator)
        capture_accumulators(*warp_state.accumulator, lane, d);
    if (warp_state.accumulator->registers[lane] != d)
        fail_wgmma(location, "its accumulators differ between lanes");
    if (a_registers) {
        warp_state.a_registers[lane] = a_registers;
        memcpy(warp_state.a_values[lane], a_registers, sizeof warp_state.a_values[lane]);
    }
}

void wgmma_fence(SourceLocation location) {
    execute_warp_instruction(
        FULL_WARP_MASK,
        [](void *const *) { get_warpgroup().warps[get_warp_in_warpgroup()].is_fenced = true; },
        nullptr, location);
}

void wgmma_commit() { get_warpgroup().threads[thread_in_block % WARPGROUP_THREADS].open_group++; }

void emulator::wait_for_wgmma(int pending_count, SourceLocation location) {
    Warpgroup &warpgroup = get_warpgroup();
    const ThreadState &thread = warpgroup.threads[thread_in_block % WARPGROUP_THREADS];
    WaitOperands operands = {thread.open_group - pending_count, thread.issued_count, location};
    execute_warp_instruction(FULL_WARP_MASK, check_wait_converged, &operands, location);

    WarpState &warp = warpgroup.warps[get_warp_in_warpgroup()];
    int64_t end = thread.issued_count;
    while (end > warp.retired_count &&
           warpgroup.get_instruction(end - 1).group >= operands.end_group)
        end--;
    if (end == warp.retired_count)
        return;
    wait_until({poll_issued, &warpgroup.get_instruction(end - 1), 0}, {"wgmma_wait", location});

    /* The first lane to resume does the warp's work. */
    for (; warp.retired_count < end; warp.retired_count++)
        retire_in_warp(warpgroup.get_instruction(warp.retired_count), warp);
    warpgroup.retired_count +=
        static_cast<int64_t>(std::erase_if(warpgroup.in_flight, [](auto &entry) {
            return entry->retired_warp_count == WARPGROUP_WARPS;
        }));
}
