/* The instructions of sm90/ptx.cuh that keep no state: counters, fences and shared accesses. */
#include "tests/emulator/include/kernels/cuda/sm90/ptx.cuh"

#include "tests/emulator/operands.h"
#include "tests/emulator/sm90/race_detector.h"

using namespace emulator;

namespace {

struct Stmatrix {
    const uint32_t *pairs;
    char *row;
};

template <bool TRANSPOSE> void run_stmatrix(void *const *operands) {
    require_hopper();
    uint16_t matrices[4][8][8];
    for (int lane = 0; lane < LANE_COUNT; lane++)
        for (int i = 0; i < 8; i++) {
            int group = lane / 4, along = lane % 4 * 2 + i % 2;
            (TRANSPOSE ? matrices[i / 2][along][group] : matrices[i / 2][group][along]) =
                static_cast<uint16_t>(get_lane_operands<Stmatrix>(operands, lane).pairs[i / 2] >>
                                      i % 2 * 16);
        }
    for (int lane = 0; lane < LANE_COUNT; lane++)
        memcpy(get_lane_operands<Stmatrix>(operands, lane).row, matrices[lane / 8][lane % 8], 16);
}

void store_matrices(WarpInstruction instruction, uint32_t address, const uint32_t *pairs,
                    SourceLocation location) {
    Stmatrix operands = {pairs, access_shared(Access::WRITE, "stmatrix", location, address, 16)};
    execute_warp_instruction(FULL_WARP_MASK, instruction, &operands, location);
}

Readiness poll_counter(const void *counter, int64_t expected) {
    return *static_cast<const int *>(counter) >= expected ? Readiness::READY : Readiness::BLOCKED;
}

} // namespace

void wait_for_counter(const int *counter, int expected, const WaitTimeout &timeout,
                      SourceLocation location) {
    require_hopper();
    check_global(counter, sizeof *counter, "the counter of wait_for_counter");
    wait_until({poll_counter, counter, expected}, {"wait_for_counter", location}, &timeout);
}

void increment_counter(int *counter) {
    check_global(counter, sizeof *counter, "the counter of increment_counter");
    ++*counter;
}

void fence_async_shared() { get_race_detector().record_proxy_fence(); }
void fence_async_global() { require_hopper(); }

void stmatrix_x4(uint32_t address, const uint32_t (&pairs)[4], SourceLocation location) {
    store_matrices(run_stmatrix<false>, address, pairs, location);
}

void stmatrix_x4_trans(uint32_t address, const uint32_t (&pairs)[4], SourceLocation location) {
    store_matrices(run_stmatrix<true>, address, pairs, location);
}

int load_shared_int(uint32_t address, SourceLocation location) {
    return read_shared<int>(address, location);
}
int4 load_shared_int4(uint32_t address, SourceLocation location) {
    return read_shared<int4>(address, location);
}

void store_shared_float2(uint32_t address, float2 value, SourceLocation location) {
    write_shared(address, value, location);
}

void store_shared_int4(uint32_t address, int4 value, SourceLocation location) {
    write_shared(address, value, location);
}
