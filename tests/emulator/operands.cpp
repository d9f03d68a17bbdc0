#include "tests/emulator/operands.h"

#include "tests/emulator/banks.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/shared_memory.h"
#include "tests/emulator/sm90/race_detector.h"

namespace emulator {

void check_global(const void *memory, uint32_t bytes, const char *description) {
    if (reinterpret_cast<uintptr_t>(memory) & (bytes - 1))
        report_fatal_error("a misaligned access of %u bytes, to %s", bytes, description);
    require_device_memory(memory, bytes, description);
}

char *access_shared(Access access, const char *instruction, SourceLocation location,
                    uint32_t address, uint32_t bytes) {
    if (is_bank_counting_enabled)
        banks_record(instruction, location, address, bytes);
    char *memory = get_shared_pointer(address, bytes);
    if (RaceDetector *detector = find_block_state<RaceDetector>()) {
        if (access == Access::READ)
            detector->record_generic_read(address, {instruction, location});
        else
            detector->record_generic_write(address, {instruction, location});
    }
    return memory;
}

} // namespace emulator
