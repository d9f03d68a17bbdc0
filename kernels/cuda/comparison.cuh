/* What the start-up checks share: temporary device memory, random inputs, and the comparison of a
 * candidate kernel's results with the portable kernel's. */
#pragma once

#include "kernels/cuda/cuda.cuh"

extern "C" {
#include "base/arena.h"
}

#include <functional>

/* The run's memory is not allocated yet, so a check allocates temporary buffers and a workspace.
 * Calls allocate_buffers once to size the arena and once to assign addresses, and then `body`.
 * Returns 0, or the byte count that could not be allocated. */
int64_t run_with_temporary_memory(Device *device,
                                  const std::function<void(Arena *)> &allocate_buffers,
                                  const std::function<void()> &body);

/* tensor (dense bf16) = uniform values with mean 0 and standard deviation `stddev`. */
void fill_random(Device *device, Tensor tensor, uint64_t seed, float stddev);

/* Whether each row of `actual` is within the relative error `tolerance` of its row of `expected`.
 * Both are dense fp32, and NaN fails. An error over all rows would hide a mask that is off by one.
 * `scratch` (2, 1) fp64 is scratch. */
bool are_rows_close(Device *device, Tensor actual, Tensor expected, float tolerance,
                    Tensor scratch);
