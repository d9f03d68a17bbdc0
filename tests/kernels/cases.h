/* The kernel cases that every backend must pass. Each check creates its inputs, calls its kernels
 * and compares their results with a reference loop in fp64. */
#pragma once

#include "tests/kernels/fixture.h"

typedef enum {
    ALL_VARIANTS, /* in fp32 and bf16, in each layout */
    FP32_ONLY,
    BF16_ONLY,
    SINGLE_VARIANT, /* bf16 and contiguous, because it is costly */
    SLOW,           /* the same, and only on request: it takes seconds */
    LARGE,          /* as SLOW, and not repeated: it takes gigabytes */
} Variants;

typedef struct {
    const char *name;
    void (*check)(KernelFixture *);
    CaseParams shape;
    Variants variants;
} KernelCase;

extern const KernelCase kernel_cases[];
extern const int kernel_case_count;

/* attention.c. Sizes: (rows, heads, head_dim) for the row-wise dot. */
void check_attention(KernelFixture *fixture);
void check_attention_output_modes(KernelFixture *fixture);
void check_attention_on_random_masks(KernelFixture *fixture);
void check_attention_empty_blocks(KernelFixture *fixture);
void check_attention_merges_distant_lse(KernelFixture *fixture);
void check_attention_averages_equal_low_scores(KernelFixture *fixture);
void check_attention_error_does_not_grow_with_blocks(KernelFixture *fixture);
void check_rowwise_dot(KernelFixture *fixture);

/* elementwise.c. Sizes: (rows, cols), and the rows of the table that is indexed. */
void check_fill(KernelFixture *fixture);
void check_copy(KernelFixture *fixture);
void check_copy_rounds_to_even_and_keeps_nan(KernelFixture *fixture);
void check_add(KernelFixture *fixture);
void check_sums(KernelFixture *fixture);
void check_adamw(KernelFixture *fixture);
void check_gather_rows(KernelFixture *fixture);
void check_scatter_add_rows(KernelFixture *fixture);
void check_embedding(KernelFixture *fixture);

/* layers.c. Sizes: (rows, out, in) for a linear layer, (rows, heads, head_dim) for heads,
 * and (rows, cols) for the rest. */
void check_linear(KernelFixture *fixture);
void check_gradients_accumulate_in_fp32(KernelFixture *fixture);
void check_bias(KernelFixture *fixture);
void check_rmsnorm_forward(KernelFixture *fixture);
void check_rmsnorm_backward(KernelFixture *fixture);
void check_head_norm(KernelFixture *fixture);
void check_rope_cos_sin(KernelFixture *fixture);
void check_rope(KernelFixture *fixture);
void check_swiglu(KernelFixture *fixture);
void check_cross_entropy(KernelFixture *fixture);
void check_nan_propagates_to_loss(KernelFixture *fixture);

typedef struct {
    double *y, *dx, *dweight;
} LinearResults;

void add_reference_linear(KernelFixture *fixture, LinearResults expected, Tensor x, Tensor weight,
                          Tensor dy);
/* An fp32 GEMM of bf16 operands must not round to bf16, but tensor cores do truncate. */
void expect_gemm_result(KernelFixture *fixture, const char *name, Tensor result,
                        const double *expected);

/* routing.c */
void check_routing(KernelFixture *fixture);
void check_sort_assignments(KernelFixture *fixture);
void check_weights_sum_to_one_only_if_renormalized(KernelFixture *fixture);

/* experts.c. Sizes: (tokens, cols), and (rows, out, in) for the GEMMs. */
void check_permute_and_unpermute(KernelFixture *fixture);
void check_grouped_linear(KernelFixture *fixture);

/* large.c */
void check_rows_past_32_bits(KernelFixture *fixture);
