/* The bf16 GEMM for AVX-512 (gemm_template.h). */
#include "kernels/cpu/matmul/matmul.h"

#ifdef __x86_64__
#define TARGET COMPILED_FOR("avx512f,avx512bw,avx512vl,avx512bf16")
#define PER_WORD 2
#include "kernels/cpu/matmul/gemm_template.h"

const GemmIsaKernel gemm_avx512_bf16 = {multiply_parts, TILE_ROWS, PANEL};
#endif
