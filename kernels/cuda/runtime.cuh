/* The device interface's memory, streams and events, on the CUDA runtime. Each of them leaves the
 * device's GPU current on the calling thread. */
#pragma once

#include "kernels/cuda/cuda.cuh"

extern const Runtime CUDA_RUNTIME;

/* Of the lowest priority. The Runtime's streams carry transfers, and have the highest. */
Stream create_compute_stream();
