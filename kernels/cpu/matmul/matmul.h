/* What the GEMM implementations share. Each element of a result is accumulated on one thread. */
#pragma once

#include "kernels/cpu/parallel_for.h"

/* The reduction length. */
static inline int64_t get_gemm_k(Gemm gemm) { return gemm.transpose_a ? gemm.a.rows : gemm.a.cols; }

/* The GEMM that computes `rows` and `cols` of c from `k_range` of the reduction. */
Gemm slice_gemm(Gemm gemm, Range rows, Range cols, Range k_range);

/* A GEMM's result as a grid_rows x grid_cols grid of parts, split at multiples of the units. */
typedef struct {
    Gemm gemm;
    int64_t grid_rows, grid_cols;
    int64_t row_unit, col_unit;
} Partition;

/* Part `index`, over all of k. It may be empty. */
Gemm get_partition_part(const Partition *partition, int64_t index);

/* The cost of a loop over the parts. */
LoopCost get_partition_loop_cost(const Partition *partition);

/* A built-in GEMM kernel. `multiply` takes a Partition, and a range of its parts. */
typedef struct {
    LoopFunction *multiply;
    int64_t tile_rows, tile_cols;
} GemmIsaKernel;
extern const GemmIsaKernel gemm_avx512, gemm_avx512_bf16;

/* Any GEMM on any CPU. `partition` has one part for each thread that the loop uses. */
void run_onednn_gemm(Device *device, Partition partition);
