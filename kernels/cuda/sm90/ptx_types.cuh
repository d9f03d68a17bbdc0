/* The operand types that ptx.cuh and ptx_wgmma.cuh share with their host models. */
#pragma once

#include <cuda.h>
#include <stdint.h>

/* A thread that has waited for about `milliseconds` sets *flag to 1 and exits. If `flag` is null it
 * traps, which ends the CUDA context. */
struct WaitTimeout {
    int *flag; /* in device memory */
    uint32_t milliseconds;
};

/* The two halves of a wgmma matrix descriptor. */
struct MatrixDescriptor {
    uint32_t low, high;
};

/* The dimension of a wgmma operand that is contiguous in shared memory. */
enum Major { K_MAJOR = 0, MN_MAJOR = 1 };
