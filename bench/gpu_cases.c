#include "bench/gpu_cases.h"

#include "base/integers.h"
#include "base/random.h"

#include <inttypes.h>
#include <stdio.h>

#define FOUR_TIMES(...) __VA_ARGS__, __VA_ARGS__, __VA_ARGS__, __VA_ARGS__

/* clang-format off */
static const AttentionCase ATTENTION_CASES[] = {
    {"causal 32k, 16/16 heads",     16, 16, 128, 0, {32768}, false},
    {"causal 32k, 32/8 heads",      32, 8, 128, 0, {32768}, true},
    {"causal 8k, 32/8 heads",       32, 8, 128, 0, {8192}, false},
    {"causal 128k, 16/4 heads",     16, 4, 128, 0, {131072}, false},
    {"causal 32k, head size 64",    32, 8, 64, 0, {32768}, false},
    {"packed 32k, halving lengths", 32, 8, 128, 0,
     {16384, 8192, 4096, 2048, 1024, 512, 256, 128, 128}, false},
    {"packed 32 x 1000",            32, 8, 128, 0, {FOUR_TIMES(FOUR_TIMES(1000, 1000))}, false},
    {"packed 32k, mixed lengths",   32, 8, 128, 0,
     {11213, 317, 5021, 89, 2750, 7777, 1303, 41, 3333, 924}, true},
    {"window 4k of 32k",            32, 8, 128, 4096, {32768}, true},
};

static const AttentionCase REHEARSAL_ATTENTION_CASES[] = {
    {"causal", 2, 1, 128, 0, {160}, false},
    {"packed", 2, 1, 64, 0, {130, 9, 21}, true},
    {"window", 2, 1, 64, 48, {160}, true},
};
/* clang-format on */

/* Group sizes are uniform between 0.5 and 1.5 times mean_row_count. */
static void add_grouped_case(GpuCases *cases, GroupedCase grouped, double mean_row_count) {
    const uint64_t key = random_key(0, "group sizes");
    for (int group = 0; group < grouped.group_count; group++)
        grouped.offsets[group + 1] =
            grouped.offsets[group] + (int32_t)(mean_row_count * (0.5 + random_uniform(key, group)));
    cases->grouped[cases->grouped_count++] = grouped;
}

GpuCases make_gpu_cases(bool is_rehearsal) {
    static_assert(COUNT_OF(ATTENTION_CASES) <= MAX_CASE_COUNT);
    GpuCases cases = {.attention_count = is_rehearsal ? COUNT_OF(REHEARSAL_ATTENTION_CASES)
                                                      : COUNT_OF(ATTENTION_CASES),
                      .dense_name = is_rehearsal ? "dense GEMM" : "dense GEMM, 8192 cubed",
                      .dense_dim = is_rehearsal ? 64 : 8192};
    for (int i = 0; i < cases.attention_count; i++)
        cases.attention[i] = is_rehearsal ? REHEARSAL_ATTENTION_CASES[i] : ATTENTION_CASES[i];
    if (is_rehearsal) {
        add_grouped_case(&cases, (GroupedCase){"gate-up", 3, 64, 48, false, {}}, 20);
        add_grouped_case(&cases, (GroupedCase){"down", 3, 24, 64, true, {}}, 20);
        return cases;
    }
    /* Qwen3-30B-A3B, with all of its experts on one rank, and with an eighth of them. */
    add_grouped_case(&cases, (GroupedCase){"gate-up, 128 experts", 128, 2048, 1536, false, {}},
                     1024);
    add_grouped_case(&cases, (GroupedCase){"down, 128 experts", 128, 768, 2048, true, {}}, 1024);
    add_grouped_case(&cases, (GroupedCase){"gate-up, 16 experts", 16, 2048, 1536, false, {}}, 8192);
    add_grouped_case(&cases, (GroupedCase){"down, 16 experts", 16, 768, 2048, true, {}}, 8192);
    return cases;
}

int64_t count_tokens(const AttentionCase *attention_case) {
    int64_t token_count = 0;
    for (int i = 0; i < MAX_DOCUMENT_COUNT; i++)
        token_count += attention_case->lengths[i];
    return token_count;
}

/* Prints the values before the first 0, as a JSON array. */
static void print_nonzero_values(const int32_t *values, int capacity) {
    printf("[");
    for (int i = 0; i < capacity && values[i] != 0; i++)
        printf("%s%" PRId32, i > 0 ? ", " : "", values[i]);
    printf("]");
}

void print_gpu_cases(const GpuCases *cases) {
    printf("{\"method\": {\"pause_milliseconds\": %d, \"warmup_round_count\": %d, "
           "\"timed_round_count\": %d, \"round_flop\": %g},\n\"attention\": [",
           PAUSE_MILLISECONDS, WARMUP_ROUND_COUNT, TIMED_ROUND_COUNT, ROUND_FLOP);
    for (int i = 0; i < cases->attention_count; i++) {
        const AttentionCase *attention = &cases->attention[i];
        printf("%s\n{\"name\": \"%s\", \"heads\": %" PRId64 ", \"kv_heads\": %" PRId64
               ", \"head_dim\": %" PRId64 ", \"window\": %" PRId64
               ", \"is_primary\": %s, \"lengths\": ",
               i > 0 ? "," : "", attention->name, attention->heads, attention->kv_heads,
               attention->head_dim, attention->window, attention->is_primary ? "true" : "false");
        print_nonzero_values(attention->lengths, MAX_DOCUMENT_COUNT);
        printf("}");
    }
    printf("],\n\"grouped\": [");
    for (int i = 0; i < cases->grouped_count; i++) {
        const GroupedCase *grouped = &cases->grouped[i];
        printf("%s\n{\"name\": \"%s\", \"input_dim\": %" PRId64 ", \"output_dim\": %" PRId64
               ", \"group_ends\": ",
               i > 0 ? "," : "", grouped->name, grouped->input_dim, grouped->output_dim);
        print_nonzero_values(grouped->offsets + 1, MAX_GROUP_COUNT);
        printf("}");
    }
    printf("],\n\"dense\": {\"name\": \"%s\", \"dim\": %" PRId64 "}}\n", cases->dense_name,
           cases->dense_dim);
}
