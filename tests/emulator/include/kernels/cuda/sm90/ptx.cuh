/* Replaces kernels/cuda/sm90/ptx.cuh: the same functions, as host models of the PTX ISA. */
#pragma once

#include "kernels/cuda/sm90/ptx_types.cuh"
#include "tests/emulator/include/kernels/cuda/ptx.cuh"

namespace emulator {
void wait_for_tma_source_read(int pending_count, SourceLocation location);
void wait_for_tma_completion(int pending_count, SourceLocation location);
void set_max_registers(int count, bool is_increase, SourceLocation location);
} // namespace emulator

void mbarrier_wait(uint32_t barrier, uint32_t parity, const WaitTimeout &timeout,
                   emulator::SourceLocation location = {});
void wait_for_counter(const int *counter, int expected, const WaitTimeout &timeout,
                      emulator::SourceLocation location = {});
void increment_counter(int *counter);

void mbarrier_init(uint32_t barrier, int arrival_count, emulator::SourceLocation location = {});
void mbarrier_arrive(uint32_t barrier, emulator::SourceLocation location = {});
void mbarrier_arrive_expect(uint32_t barrier, int byte_count,
                            emulator::SourceLocation location = {});

void tma_load(uint32_t address, const CUtensorMap *map, int3 start, uint32_t barrier,
              emulator::SourceLocation location = {});
void tma_store(const CUtensorMap *map, int3 start, uint32_t address,
               emulator::SourceLocation location = {});
void tma_reduce_add(const CUtensorMap *map, int3 start, uint32_t address,
                    emulator::SourceLocation location = {});
void tma_commit();

template <int PENDING> void tma_wait_source_read(emulator::SourceLocation location = {}) {
    emulator::wait_for_tma_source_read(PENDING, location);
}

template <int PENDING> void tma_wait_complete(emulator::SourceLocation location = {}) {
    emulator::wait_for_tma_completion(PENDING, location);
}

void fence_async_shared();
void fence_async_global();

template <int COUNT> void increase_registers(emulator::SourceLocation location = {}) {
    emulator::set_max_registers(COUNT, true, location);
}

template <int COUNT> void decrease_registers(emulator::SourceLocation location = {}) {
    emulator::set_max_registers(COUNT, false, location);
}

void stmatrix_x4(uint32_t address, const uint32_t (&pairs)[4],
                 emulator::SourceLocation location = {});
void stmatrix_x4_trans(uint32_t address, const uint32_t (&pairs)[4],
                       emulator::SourceLocation location = {});

int load_shared_int(uint32_t address, emulator::SourceLocation location = {});
int4 load_shared_int4(uint32_t address, emulator::SourceLocation location = {});
void store_shared_float2(uint32_t address, float2 value, emulator::SourceLocation location = {});
void store_shared_int4(uint32_t address, int4 value, emulator::SourceLocation location = {});

inline int read_lane_index() { return emulator::thread_in_block % emulator::LANE_COUNT; }
