/* The kernels for Hopper (sm_90a). Each is persistent, and is bit-reproducible for any number of
 * blocks. Call them only on compute capability 9.0. */
#pragma once

#include "kernels/cuda/cuda.cuh"

/* For bf16, a head size of 64 or 128, a tile plan, and 16-byte aligned rows in every tensor. */
void sm90_attention_forward(Device *device, AttentionOutput output, AttentionParams attention);
void sm90_attention_backward(Device *device, AttentionGradients gradients,
                             AttentionParams attention);

/* For bf16 operands whose rows are whole, aligned chunks of 16 bytes. */
void sm90_grouped_gemm(Device *device, Gemm gemm, Tensor offsets);
