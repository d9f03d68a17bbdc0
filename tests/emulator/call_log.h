/* The log of launches and host waits, and a simulated clock that advances by FLOP instead of wall
 * time. Callers hold the runtime's lock. */
#pragma once

#include <string>

namespace emulator {

/* A line in EMULATOR_CALL_LOG, for a launch or a library's call, or for a wait by the host. */
void log_launch(const void *kernel);
void log_call(const char *kind, const std::string &description);

/* Only `mma`, wgmma, cuDNN's GEMMs and NCCL's messages take time. */
void advance_simulated_clock(double flop);
double get_simulated_milliseconds();

} // namespace emulator
