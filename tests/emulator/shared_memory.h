/* The running block's shared memory, and the cp.async copies in flight to it. */
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

extern char *shared_base;
extern size_t shared_byte_count;

void shared_memory_open(size_t bytes); /* for a kernel */
void select_shared_memory();           /* after block_slot has changed */
void shared_memory_poison();           /* for a block */

/* Checks that the bytes are in bounds, and aligned to their count. */
char *get_shared_pointer(uint32_t address, uint32_t bytes);

/* The running thread's copies. A destination is NaN from the start of its copy until the wait that
 * covers it. A null source writes zeros. */
void async_copy_start(char *destination, const void *source, uint32_t bytes);
void async_copies_commit();
void async_copies_wait(int max_pending_groups);
void async_copies_discard();

} // namespace emulator
