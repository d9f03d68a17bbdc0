/* The PTX instructions, from the ISA's fragment tables. In a warp, a lane's group is lane / 4 and
 * its index in the group is lane % 4. */
#include "tests/emulator/include/kernels/cuda/ptx.cuh"

#include "tests/emulator/call_log.h"
#include "tests/emulator/operands.h"

#include <cmath>
#include <cstring>
#include <cuda_bf16.h>

using namespace emulator;

namespace {

using Float4 [[gnu::vector_size(16)]] = float;

struct Mma {
    float *c;
    const uint32_t *a;
    uint32_t b[2];
};

struct Ldmatrix {
    uint32_t *pairs;
    const char *row;
};

void run_mma(void *const *operands) {
    advance_simulated_clock(2 * 16 * 8 * 16);
    float a[16][16];
    Float4 b[16][2];
    for (int lane = 0; lane < LANE_COUNT; lane++) {
        const Mma &mma = get_lane_operands<Mma>(operands, lane);
        int group = lane / 4, k = lane % 4 * 2;
        for (int i = 0; i < 4; i++) {
            a[group + i % 2 * 8][k + i / 2 * 8] = unpack_low_bf16(mma.a[i]);
            a[group + i % 2 * 8][k + i / 2 * 8 + 1] = unpack_high_bf16(mma.a[i]);
        }
        for (int i = 0; i < 2; i++) {
            b[k + i * 8][group / 4][group % 4] = unpack_low_bf16(mma.b[i]);
            b[k + i * 8 + 1][group / 4][group % 4] = unpack_high_bf16(mma.b[i]);
        }
    }
    for (int group = 0; group < 8; group++) {
        Float4 accumulators[2][2] = {}; /* the rows `group` and `group` + 8 */
        for (int k = 0; k < 16; k++)
            for (int i = 0; i < 4; i++)
                accumulators[i / 2][i % 2] += a[group + i / 2 * 8][k] * b[k][i % 2];
        for (int lane_in_group = 0; lane_in_group < 4; lane_in_group++)
            for (int i = 0; i < 4; i++) {
                int column = lane_in_group * 2 + i % 2;
                get_lane_operands<Mma>(operands, group * 4 + lane_in_group).c[i] +=
                    accumulators[i / 2][column / 4][column % 4];
            }
    }
}

template <bool TRANSPOSE> void run_ldmatrix(void *const *operands) {
    uint16_t matrices[4][8][8];
    for (int lane = 0; lane < LANE_COUNT; lane++)
        memcpy(matrices[lane / 8][lane % 8], get_lane_operands<Ldmatrix>(operands, lane).row, 16);
    for (int lane = 0; lane < LANE_COUNT; lane++)
        for (int i = 0; i < 4; i++) {
            auto get_element = [&](int index) -> uint32_t {
                return TRANSPOSE ? matrices[i][index][lane / 4] : matrices[i][lane / 4][index];
            };
            get_lane_operands<Ldmatrix>(operands, lane).pairs[i] =
                get_element(lane % 4 * 2) | get_element(lane % 4 * 2 + 1) << 16;
        }
}

void cp_async(uint32_t address, const void *source, bool is_valid, uint32_t bytes,
              SourceLocation location) {
    if (is_valid)
        check_global(source, bytes, "the source of a cp.async");
    async_copy_start(access_shared(Access::WRITE, "cp.async", location, address, bytes),
                     is_valid ? source : nullptr, bytes);
}

} // namespace

uint32_t to_shared_address(const void *pointer) {
    return static_cast<uint32_t>(static_cast<const char *>(pointer) - shared_base);
}

void mma_16x8x16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                 SourceLocation location) {
    Mma operands = {c, a, {b0, b1}};
    execute_warp_instruction(FULL_WARP_MASK, run_mma, &operands, location);
}

void ldmatrix_x4(uint32_t (&pairs)[4], uint32_t address, SourceLocation location) {
    Ldmatrix operands = {pairs, access_shared(Access::READ, "ldmatrix", location, address, 16)};
    execute_warp_instruction(FULL_WARP_MASK, run_ldmatrix<false>, &operands, location);
}

void ldmatrix_x4_trans(uint32_t (&pairs)[4], uint32_t address, SourceLocation location) {
    Ldmatrix operands = {pairs, access_shared(Access::READ, "ldmatrix", location, address, 16)};
    execute_warp_instruction(FULL_WARP_MASK, run_ldmatrix<true>, &operands, location);
}

void store_shared(uint32_t address, uint32_t value, SourceLocation location) {
    write_shared(address, value, location);
}

float2 load_shared_float2(uint32_t address, SourceLocation location) {
    return read_shared<float2>(address, location);
}

void cp_async_16(uint32_t address, const void *source, bool is_valid, SourceLocation location) {
    cp_async(address, source, is_valid, 16, location);
}

void cp_async_4(uint32_t address, const void *source, bool is_valid, SourceLocation location) {
    cp_async(address, source, is_valid, 4, location);
}

float exp2_approx(float x) { return flush_to_zero(std::exp2(x)); }

uint32_t pack_bf16x2(float first, float second) {
    auto bits = [](float x) -> uint32_t { return __nv_bfloat16_raw(__float2bfloat16_rn(x)).x; };
    return bits(first) | bits(second) << 16;
}

void red_add_float2(float *destination, float first, float second) {
    check_global(destination, sizeof(float2), "the target of a red.global");
    destination[0] = add_flushing_to_zero(destination[0], first);
    destination[1] = add_flushing_to_zero(destination[1], second);
}
