/* The cases that time_kernels and pytorch_gpu.py both time, and their timing method. */
#pragma once

#include <stdint.h>

/* A measurement is one call that loads the kernels, an idle pause, the warm-up rounds, and then the
 * median of the timed rounds. A round is the fewest calls that add up to ROUND_FLOP. */
constexpr int PAUSE_MILLISECONDS = 100;
constexpr int WARMUP_ROUND_COUNT = 1;
constexpr int TIMED_ROUND_COUNT = 5;
constexpr double ROUND_FLOP = 1e13;

constexpr int MAX_DOCUMENT_COUNT = 32;
constexpr int MAX_GROUP_COUNT = 128;
constexpr int MAX_CASE_COUNT = 9;

/* Causal attention within each document. */
typedef struct {
    const char *name;
    int64_t heads, kv_heads, head_dim;
    int64_t window;                      /* in keys, the query's own included; 0 is none */
    int32_t lengths[MAX_DOCUMENT_COUNT]; /* of the documents; unused entries are 0 */
    /* Also timed with the portable kernels and flex attention. These cases have equal shapes, so
     * that flex attention is compiled once. */
    bool is_primary;
} AttentionCase;

/* A linear layer for each group of rows. */
typedef struct {
    const char *name;
    int64_t group_count, input_dim, output_dim;
    bool is_down_projection;              /* else the gate and up projections */
    int32_t offsets[MAX_GROUP_COUNT + 1]; /* of each group's first row, and then the row count */
} GroupedCase;

typedef struct {
    AttentionCase attention[MAX_CASE_COUNT];
    GroupedCase grouped[MAX_CASE_COUNT];
    int attention_count, grouped_count;
    const char *dense_name;
    int64_t dense_dim; /* m, n and k of the dense GEMM */
} GpuCases;

/* A rehearsal has a few small cases, for the emulator or a CPU. */
GpuCases make_gpu_cases(bool is_rehearsal);

int64_t count_tokens(const AttentionCase *attention_case);

/* Prints the cases and the method as one JSON object. */
void print_gpu_cases(const GpuCases *cases);
