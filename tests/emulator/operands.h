/* Operand access and checks that the models of PTX instructions share. */
#pragma once

#include "tests/emulator/grid.h"
#include "tests/emulator/report.h"

#include <bit>
#include <cstring>

namespace emulator {

constexpr unsigned FULL_WARP_MASK = ~0U;

inline float unpack_low_bf16(uint32_t pair) { return std::bit_cast<float>(pair << 16); }
inline float unpack_high_bf16(uint32_t pair) { return std::bit_cast<float>(pair & 0xffff0000U); }

inline float flush_to_zero(float x) {
    uint32_t bits = std::bit_cast<uint32_t>(x);
    return std::bit_cast<float>(bits & 0x7f800000U ? bits : bits & 0x80000000U);
}

/* The addition of a reduction in global memory. */
inline float add_flushing_to_zero(float a, float b) {
    return flush_to_zero(flush_to_zero(a) + flush_to_zero(b));
}

template <class Operands> Operands &get_lane_operands(void *const *operands, int lane) {
    if (!operands[lane])
        report_fatal_error("an .aligned instruction in a warp that has no lane %d", lane);
    return *static_cast<Operands *>(operands[lane]);
}

/* Checks that the bytes are in device memory, and aligned to their count. */
void check_global(const void *memory, uint32_t bytes, const char *description);

enum class Access { READ, WRITE };

/* A generic-proxy access: checks its bounds, its alignment and its order with wgmma and TMA, and
 * counts its bank conflicts. */
char *access_shared(Access access, const char *instruction, SourceLocation location,
                    uint32_t address, uint32_t bytes);

template <class T> T read_shared(uint32_t address, SourceLocation location) {
    T value;
    memcpy(&value, access_shared(Access::READ, "ld.shared", location, address, sizeof value),
           sizeof value);
    return value;
}

template <class T> void write_shared(uint32_t address, T value, SourceLocation location) {
    memcpy(access_shared(Access::WRITE, "st.shared", location, address, sizeof value), &value,
           sizeof value);
}

} // namespace emulator
