/* The fp32 GEMM for AVX-512 (gemm_template.h). */
#include "kernels/cpu/matmul/matmul.h"

#ifdef __x86_64__
#define TARGET COMPILED_FOR("avx512f")
#define PER_WORD 1
#include "kernels/cpu/matmul/gemm_template.h"

const GemmIsaKernel gemm_avx512 = {multiply_parts, TILE_ROWS, PANEL};
#endif
