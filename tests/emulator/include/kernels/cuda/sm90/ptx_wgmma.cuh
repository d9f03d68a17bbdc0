/* Replaces kernels/cuda/sm90/ptx_wgmma.cuh: the same functions, as host models of the PTX ISA. */
#pragma once

#include "kernels/cuda/sm90/ptx_types.cuh"
#include "tests/emulator/grid.h"

namespace emulator {

/* What all threads of the warpgroup must agree on. */
struct WgmmaOperands {
    MatrixDescriptor a, b; /* `a` is zero if it is in registers */
    Major a_major, b_major;
    int column_count;
    int accumulate;
};

/* a_registers is null if `a` is in shared memory. */
void issue_wgmma(float *d, const uint32_t *a_registers, const WgmmaOperands &operands,
                 SourceLocation location);
void wait_for_wgmma(int pending_count, SourceLocation location);

} // namespace emulator

void wgmma_fence(emulator::SourceLocation location = {});
void wgmma_commit();

template <int PENDING> void wgmma_wait(emulator::SourceLocation location = {}) {
    emulator::wait_for_wgmma(PENDING, location);
}

template <int COUNT> void pin_registers(float (&)[COUNT]) {}
template <int COUNT> void pin_registers(uint32_t (&)[COUNT][4]) {}

template <Major A_MAJOR, Major B_MAJOR, int COUNT>
    requires(COUNT % 32 == 0 && COUNT <= 128)
void wgmma(float (&d)[COUNT], MatrixDescriptor a, MatrixDescriptor b, bool accumulate,
           emulator::SourceLocation location = {}) {
    emulator::issue_wgmma(d, nullptr, {a, b, A_MAJOR, B_MAJOR, 2 * COUNT, accumulate}, location);
}

template <Major B_MAJOR, int COUNT>
    requires(COUNT % 32 == 0 && COUNT <= 128)
void wgmma(float (&d)[COUNT], const uint32_t (&a)[4], MatrixDescriptor b, bool accumulate,
           emulator::SourceLocation location = {}) {
    emulator::issue_wgmma(d, a, {{}, b, K_MAJOR, B_MAJOR, 2 * COUNT, accumulate}, location);
}
