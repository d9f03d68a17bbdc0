/* Injects a fault into the product's sm_90a kernels, without changing their source. The linker's
 * --wrap sends their instructions through these functions, which make the calls that the faulty
 * source would make. The models behind them are unchanged, and know nothing of the fault.
 *
 * PLANTED_FAULT names the fault, and PLANTED_KERNEL is a part of the kernel's name. The start-up
 * check's launches are not affected, so that it is the emulator and the kernel table that catch it.
 * With PLANTED_IN_CHECK=1 only those have the fault. */
#include "kernels/cuda/sm90/pipeline.cuh"
#include "kernels/cuda/sm90/ptx_wgmma.cuh"
#include "tests/emulator/block.h"

#include <set>
#include <string_view>

using emulator::SourceLocation;

/* Declares real_NAME, and starts the definition of its wrapper. CMake finds SYMBOL here. */
#define WRAP(NAME, SYMBOL, ...)                                                                    \
    void real_##NAME(__VA_ARGS__) asm("__real_" SYMBOL);                                           \
    void wrap_##NAME(__VA_ARGS__) asm("__wrap_" SYMBOL);                                           \
    void wrap_##NAME(__VA_ARGS__)

namespace {

std::string_view get_variable(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

const std::string_view injected_fault = get_variable("PLANTED_FAULT");
const std::string_view target_kernel = get_variable("PLANTED_KERNEL");
const bool is_injected_in_check = get_variable("PLANTED_IN_CHECK") == "1";

struct Injection : emulator::BlockState {
    bool is_target = emulator::format_grid_position().find(target_kernel) != std::string::npos;
    bool is_armed = false;                             /* by a wait in a chosen launch */
    std::set<uint32_t> tile_barriers;                  /* the full barriers that TMA loads signal */
    std::set<std::pair<int, uint32_t>> early_arrivals; /* by thread and barrier */
};

Injection &get_injection() { return emulator::get_block_state<Injection>(); }

bool is_injected(std::string_view name) {
    return injected_fault == name && get_injection().is_armed;
}

bool is_consumer() { return get_warp_index() >= WARPGROUP_WARPS; }

} // namespace

WRAP(arrive_expect, "_Z22mbarrier_arrive_expectjiN8emulator14SourceLocationE", uint32_t barrier,
     int byte_count, SourceLocation location) {
    get_injection().tile_barriers.insert(barrier);
    real_arrive_expect(barrier, byte_count, location);
}

WRAP(arrive, "_Z15mbarrier_arrivejN8emulator14SourceLocationE", uint32_t barrier,
     SourceLocation location) {
    if (!get_injection().early_arrivals.erase({emulator::thread_in_block, barrier}))
        real_arrive(barrier, location);
}

/* Only the second consumer warpgroup has these three faults, so that the first hides them if it
 * can. An early release moves a warp's arrival up to just after its wait for the tile. */
WRAP(wait, "_Z13mbarrier_waitjjRK11WaitTimeoutN8emulator14SourceLocationE", uint32_t barrier,
     uint32_t parity, const WaitTimeout &timeout, SourceLocation location) {
    Injection &injection = get_injection();
    injection.is_armed = injection.is_target && (timeout.flag != nullptr) == is_injected_in_check;
    if (get_warp_index() < 2 * WARPGROUP_WARPS || !injection.tile_barriers.contains(barrier))
        return real_wait(barrier, parity, timeout, location);
    uint32_t empty = Pipeline<1>{barrier, timeout}.get_empty(0);
    bool is_released = injection.early_arrivals.contains({get_warp_index() * WARP, empty});
    if (is_injected("missing_wait") || is_released)
        return;
    real_wait(barrier, parity ^ is_injected("wrong_phase"), timeout, location);
    if (is_injected("early_release") && get_lane_index() == 0) {
        real_arrive(empty, location);
        injection.early_arrivals.insert({emulator::thread_in_block, empty});
    }
}

/* A K-major `b` is described with the 64-byte swizzle, and TMA wrote it with the 128-byte one. */
WRAP(wgmma, "_ZN8emulator11issue_wgmmaEPfPKjRKNS_13WgmmaOperandsENS_14SourceLocationE", float *d,
     const uint32_t *a, const emulator::WgmmaOperands &operands, SourceLocation location) {
    emulator::WgmmaOperands changed = operands;
    if (is_injected("wrong_swizzle") && operands.b_major == K_MAJOR)
        changed.b.high ^= 3U << 30;
    real_wgmma(d, a, changed, location);
}

WRAP(fence, "_Z18fence_async_sharedv") {
    if (!is_injected("missing_proxy_fence"))
        real_fence();
}

/* In attention's backward pass, producers add dQ, and consumers add dK and dV. */
WRAP(counter_wait, "_Z16wait_for_counterPKiiRK11WaitTimeoutN8emulator14SourceLocationE",
     const int *counter, int expected, const WaitTimeout &timeout, SourceLocation location) {
    if (!is_injected(is_consumer() ? "unordered_dk_dv" : "unordered_dq"))
        real_counter_wait(counter, expected, timeout, location);
}
