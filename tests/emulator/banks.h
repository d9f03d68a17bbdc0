/* Counts shared-memory bank conflicts by kernel and source line, and writes them out at exit. */
#pragma once

#include "tests/emulator/grid.h"

namespace emulator {

extern const bool is_bank_counting_enabled;

/* Records the running thread's address in a warp-wide access. */
void banks_record(const char *instruction, SourceLocation location, uint32_t address,
                  uint32_t bytes);

/* Counts what the running warp has recorded. Each lane's nth access from a site is taken to be one
 * instruction with the other lanes' nth. */
void banks_count_warp(const void *kernel);

} // namespace emulator
