/* Where TMA and wgmma keep a matrix element, in shared memory and in registers, from the PTX ISA's
 * tables. tests/emulator/cute/ compares these functions with CuTe's layouts. */
#pragma once

#include "kernels/cuda/sm90/ptx_types.cuh"

namespace emulator {

constexpr int WARPGROUP_THREADS = 128;
constexpr int WGMMA_K = 16;

/* XORs the index of a 16-byte chunk within swizzle_bytes with address bits 7 and up. With
 * swizzle_bytes of 16 it changes nothing. */
constexpr uint32_t swizzle_address(uint32_t address, uint32_t swizzle_bytes) {
    return address ^ (address >> 3 & (swizzle_bytes - 16));
}

/* The fields of a matrix descriptor, in bytes. */
struct OperandLayout {
    uint32_t start, leading_offset, stride_offset, base_offset;
    uint32_t swizzle_bytes; /* 16 for none */
};

constexpr OperandLayout decode_descriptor(MatrixDescriptor descriptor) {
    uint32_t mode = descriptor.high >> 30;
    return {.start = (descriptor.low & 0x3fff) << 4,
            .leading_offset = (descriptor.low >> 16 & 0x3fff) << 4,
            .stride_offset = (descriptor.high & 0x3fff) << 4,
            .base_offset = descriptor.high >> 17 & 7,
            .swizzle_bytes = mode == 0 ? 16 : 256U >> mode};
}

/* Of the bf16 element at `k`, and at `mn` along A's rows or B's columns, before the swizzle. */
constexpr uint32_t compute_linear_address(const OperandLayout &layout, Major major, uint32_t mn,
                                          uint32_t k) {
    auto [start, leading, stride, base_offset, span] = layout;
    if (major == K_MAJOR)
        return start + mn / 8 * stride + mn % 8 * span + k / 8 * (span == 16 ? leading : 16) +
               k % 8 * 2;
    if (span == 16)
        return start + mn / 8 * stride + mn % 8 * 2 + k / 8 * leading + k % 8 * 16;
    return start + 2 * mn / span * leading + 2 * mn % span + k / 8 * stride + k % 8 * span;
}

constexpr uint32_t compute_operand_address(const OperandLayout &layout, Major major, uint32_t mn,
                                           uint32_t k) {
    return swizzle_address(compute_linear_address(layout, major, mn, k), layout.swizzle_bytes);
}

struct MatrixIndex {
    int row, column;
};

/* Of a thread's accumulator d[value], and of the bf16 in half `value % 2` of its a[value / 2].
 * `thread` counts within the warpgroup. */
constexpr MatrixIndex get_fragment_index(int thread, int value) {
    return {thread / 32 * 16 + value / 2 % 2 * 8 + thread % 32 / 4,
            value / 4 * 8 + thread % 4 * 2 + value % 2};
}

} // namespace emulator
