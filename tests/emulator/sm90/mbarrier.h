/* The part of the mbarrier model that TMA loads use. */
#pragma once

#include "tests/emulator/sm90/race_detector.h"

namespace emulator {

/* Adds a transaction of byte_count bytes to the current phase of the mbarrier at `address`.
 * `complete` runs when a thread waits for that phase and nothing else is outstanding. Returns the
 * end of the phase. */
Event add_transaction(uint32_t address, int byte_count, std::function<void()> complete,
                      Origin origin);

} // namespace emulator
