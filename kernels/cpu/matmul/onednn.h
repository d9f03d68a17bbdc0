/* GEMMs by oneDNN 2 or 3, on the calling thread alone. c is always fp32. */
#pragma once

#include "kernels/cpu/matmul/matmul.h"

void onednn_multiply_fp32(Gemm gemm);

/* Returns false, with nothing done, if oneDNN has no fast code for this GEMM on this CPU. */
bool onednn_multiply_bf16(Gemm gemm);
