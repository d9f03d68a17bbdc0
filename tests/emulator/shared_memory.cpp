#include "tests/emulator/shared_memory.h"

#include "tests/emulator/grid.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/report.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

namespace emulator {

char *shared_base;
size_t shared_byte_count;

namespace {

struct Copy {
    char *destination;
    const void *source;
    uint32_t bytes;
    int64_t group;
};

struct Copies {
    std::vector<Copy> pending;
    int64_t open_group;
};

char *memory_by_slot[MAX_RESIDENT_BLOCKS];
Copies *const copies_by_thread = new Copies[MAX_RESIDENT_BLOCKS * MAX_THREADS]();

Copies &get_copies() { return copies_by_thread[block_slot * MAX_THREADS + thread_in_block]; }

} // namespace

void shared_memory_open(size_t bytes) {
    shared_byte_count = bytes;
    std::ranges::fill(memory_by_slot, nullptr);
}

/* One allocation for each size and slot, so that each block's memory ends at a guard page. */
void select_shared_memory() {
    static auto &allocations = *new std::map<std::pair<size_t, int>, char *>;
    if (!memory_by_slot[block_slot]) {
        char *&memory = allocations[{shared_byte_count, block_slot}];
        if (!memory)
            memory = allocate(Space::SHARED, shared_byte_count);
        memory_by_slot[block_slot] = memory;
    }
    shared_base = memory_by_slot[block_slot];
}

void shared_memory_poison() { memset(shared_base, POISON, shared_byte_count); }

char *get_shared_pointer(uint32_t address, uint32_t bytes) {
    if (size_t{address} + bytes > shared_byte_count)
        report_fatal_error("an access out of bounds, at byte %u of %zu bytes of shared memory",
                           address, shared_byte_count);
    if (address & (bytes - 1))
        report_fatal_error("a misaligned access of %u bytes, at byte %u of shared memory", bytes,
                           address);
    return shared_base + address;
}

void async_copy_start(char *destination, const void *source, uint32_t bytes) {
    Copies &copies = get_copies();
    memset(destination, POISON, bytes);
    copies.pending.push_back({destination, source, bytes, copies.open_group});
}

void async_copies_commit() { get_copies().open_group++; }

void async_copies_wait(int max_pending_groups) {
    auto &[pending, open_group] = get_copies();
    auto copy = pending.begin();
    for (; copy != pending.end() && copy->group < open_group - max_pending_groups; ++copy) {
        if (copy->source)
            memcpy(copy->destination, copy->source, copy->bytes);
        else
            memset(copy->destination, 0, copy->bytes);
    }
    pending.erase(pending.begin(), copy);
}

void async_copies_discard() { get_copies().pending.clear(); }

} // namespace emulator
