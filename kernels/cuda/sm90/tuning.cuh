/* The choices that change only the Hopper kernels' speed. No GPU has ranked them. To do so,
 * change one, rebuild, and run `scripts/gpu-check --parts kernels,speed`. */
#pragma once

/* Heads run together while what they stream fits in this much of the L2 cache: half an H100's. */
constexpr int L2_BUDGET_BYTES = 24 << 20;

/* Q is loaded into registers once. Otherwise each GEMM reads it from shared memory. */
constexpr bool FORWARD_KEEPS_Q_IN_REGISTERS = true;

/* The consumer warpgroups wait for their turn on the tensor cores. */
constexpr bool FORWARD_USES_PING_PONG = true;

/* A false dependency stops ptxas from hoisting a wgmma wait above the exponentials. */
constexpr bool FORWARD_DELAYS_WGMMA_WAIT = true;

/* dV's GEMM starts before dS is computed, and not after. */
constexpr bool BACKWARD_STARTS_DV_EARLY = true;

/* Each consumer warpgroup takes 128 x 192 tiles of its own, and stores one while the other
 * multiplies. Otherwise they share 128 x 256 tiles, which load less for each FLOP. */
constexpr bool GEMM_USES_PING_PONG = true;

/* fp32 results leave through shared memory and TMA, and not straight from registers. */
constexpr bool GEMM_STORES_FP32_BY_TMA = false;
