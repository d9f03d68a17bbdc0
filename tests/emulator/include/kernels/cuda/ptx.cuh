/* Replaces kernels/cuda/ptx.cuh: the same functions, as host models of the PTX ISA. */
#pragma once

#include "tests/emulator/grid.h"
#include "tests/emulator/shared_memory.h"

uint32_t to_shared_address(const void *pointer);

void mma_16x8x16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                 emulator::SourceLocation location = {});

void ldmatrix_x4(uint32_t (&pairs)[4], uint32_t address, emulator::SourceLocation location = {});
void ldmatrix_x4_trans(uint32_t (&pairs)[4], uint32_t address,
                       emulator::SourceLocation location = {});

void store_shared(uint32_t address, uint32_t value, emulator::SourceLocation location = {});
float2 load_shared_float2(uint32_t address, emulator::SourceLocation location = {});

void cp_async_16(uint32_t address, const void *source, bool is_valid,
                 emulator::SourceLocation location = {});
void cp_async_4(uint32_t address, const void *source, bool is_valid,
                emulator::SourceLocation location = {});
inline void cp_async_commit() { emulator::async_copies_commit(); }
template <int PENDING> void cp_async_wait() { emulator::async_copies_wait(PENDING); }

float exp2_approx(float x);
uint32_t pack_bf16x2(float first, float second);
void red_add_float2(float *destination, float first, float second);
