/* Attention's kernels (isa_kernels.h) for AVX-512, multiplying in fp32. */
#include "kernels/cpu/attention/isa_kernels.h"

#ifdef __x86_64__
#define TARGET COMPILED_FOR("avx512f,avx512dq")
#define PER_WORD 1
#include "kernels/cpu/attention/avx512_vectors.h"

#include "kernels/cpu/attention/backward_template.h"
#include "kernels/cpu/attention/forward_template.h"

const AttentionIsaKernels attention_avx512 = {run_forward_task, run_backward_task};
#endif
