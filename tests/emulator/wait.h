/* How a thread waits for another warp, another block or an asynchronous operation. */
#pragma once

#include "kernels/cuda/sm90/ptx_types.cuh"
#include "tests/emulator/grid.h"

namespace emulator {

enum class Readiness {
    BLOCKED,
    DEFERRED, /* only an asynchronous operation is outstanding: resume when no other warp can run */
    READY
};

struct Condition {
    Readiness (*poll)(const void *object, int64_t value);
    const void *object;
    int64_t value;

    bool operator==(const Condition &) const = default;
};

/* An instruction's name and call site, for messages. */
struct Origin {
    const char *instruction;
    SourceLocation location;
};

/* Suspends the running thread unless `condition` is READY. When no thread of any resident block can
 * run, `timeout` applies. A wait without one ends then only if all others have a flag to set. */
void wait_until(Condition condition, Origin origin, const WaitTimeout *timeout = nullptr);

/* Suspends the running thread until no other warp of its block can run. */
void yield_to_other_warps(Origin origin);

/* The same, and the other resident blocks run first. */
void yield_to_other_blocks(SourceLocation location);

} // namespace emulator
