/* Attention on a GPU, by the contract of kernels/kernels.h. The arguments are checked and not
 * empty, and the work is queued on the compute stream. */
#pragma once

#include "kernels/cuda/operations.cuh"

/* Waits for the compute stream, and releases what gpu_choose_attention allocated. */
void cuda_attention_close(Device *device);
