/* Wraps cpu_open, to make build/longship-profiled for `run.py profile`: a longship that times a
 * dense model's kernels, from the second step to the last. At exit it prints
 *   {"kernel": [fraction of the time, fraction of the peak or 0], ...} */
#include "base/clock.h"
#include "kernels/backend.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    FORWARD,
    BACKWARD,
    MATMUL,
    SWIGLU,
    NORMS,
    LOSS,
    OPTIMIZER,
    ROPE,
    COPIES,
    EMBEDDING,
    KIND_COUNT
};
static const char *const KIND_NAMES[KIND_COUNT] = {
    [FORWARD] = "attention forward",
    [BACKWARD] = "attention backward",
    [MATMUL] = "matmul",
    [SWIGLU] = "SwiGLU",
    [NORMS] = "RMSNorm",
    [LOSS] = "cross-entropy",
    [OPTIMIZER] = "AdamW",
    [ROPE] = "RoPE",
    [COPIES] = "fills, copies and sums",
    [EMBEDDING] = "embedding",
};

static struct {
    const Kernels *real;
    Kernels timed;
    bool has_updated; /* the first step has reached its optimizer */
    double start_seconds, end_seconds, seconds[KIND_COUNT], ideal_seconds[KIND_COUNT];
} profile;

/* `ideal_seconds` is the kernel's time at the peak. Timing starts at the second step's first
 * kernel, which is the first embedding after an update. */
static void record_kernel_time(int kind, double kernel_start, double ideal_seconds) {
    profile.has_updated |= kind == OPTIMIZER;
    if (profile.start_seconds == 0 && profile.has_updated && kind == EMBEDDING)
        profile.start_seconds = kernel_start;
    if (profile.start_seconds == 0)
        return;
    profile.end_seconds = get_monotonic_seconds();
    profile.seconds[kind] += profile.end_seconds - kernel_start;
    profile.ideal_seconds[kind] += ideal_seconds;
}

static double compute_ideal_gemm_seconds(const Device *device, Gemm operands) {
    return 2 * (double)get_element_count(operands.a) * (double)operands.c.cols /
           device_get_peak_flops(device, operands.a.type);
}

static double compute_ideal_attention_seconds(const Device *device, AttentionParams attention,
                                              double flop_per_pair) {
    const int32_t *key_ranges = attention.key_ranges.data;
    double pairs = 0;
    for (int64_t i = 0; i < attention.q.rows; i++)
        pairs += key_ranges[2 * i + 1] - key_ranges[2 * i];
    return flop_per_pair * pairs * (double)attention.q.cols /
           device_get_peak_flops(device, attention.q.type);
}

/* X(kernel, kind, ideal seconds, parameters, arguments). The parameter names only forward the
 * arguments; backend.h documents them. */
/* clang-format off */
#define FOR_EACH_TIMED_KERNEL(X)                                                                   \
    X(attention_forward, FORWARD, compute_ideal_attention_seconds(d, z, 4),                        \
      (Device *d, AttentionOutput a, AttentionParams z), (d, a, z))                                \
    X(attention_backward, BACKWARD, compute_ideal_attention_seconds(d, z, 10),                     \
      (Device *d, AttentionGradients a, AttentionParams z), (d, a, z))                             \
    X(gemm, MATMUL, compute_ideal_gemm_seconds(d, a), (Device *d, Gemm a), (d, a))                 \
    X(swiglu_forward, SWIGLU, 0, (Device *d, Tensor a, Tensor b), (d, a, b))                       \
    X(swiglu_backward, SWIGLU, 0, (Device *d, Tensor a, Tensor b), (d, a, b))                      \
    X(rmsnorm_forward, NORMS, 0, (Device *d, Tensor a, RmsNormParams b, Tensor c, Tensor e),       \
      (d, a, b, c, e))                                                                             \
    X(rmsnorm_backward, NORMS, 0, (Device *d, Tensor a, Tensor b, Tensor c, RmsNormParams e),      \
      (d, a, b, c, e))                                                                             \
    X(compute_logit_statistics, LOSS, 0, (Device *d, Tensor a, CrossEntropyParams b), (d, a, b))   \
    X(compute_cross_entropy, LOSS, 0,                                                              \
      (Device *d, Tensor a, CrossEntropyParams b, Tensor c, float e), (d, a, b, c, e))             \
    X(apply_weight_update, OPTIMIZER, 0, (Device *d, WeightUpdate a), (d, a))                      \
    X(reduce_sum, COPIES, 0, (Device *d, Tensor a, Tensor b, bool c), (d, a, b, c))                \
    X(apply_rope, ROPE, 0, (Device *d, Tensor a, Tensor b, Tensor c, float e), (d, a, b, c, e))    \
    X(compute_rope_cos_sin, ROPE, 0, (Device *d, Tensor a, Tensor b, Tensor c, float e),           \
      (d, a, b, c, e))                                                                             \
    X(fill_tensor, COPIES, 0, (Device *d, Tensor a, float b), (d, a, b))                           \
    X(add_tensors, COPIES, 0, (Device *d, Tensor a, Tensor b, Tensor c), (d, a, b, c))             \
    X(compute_rowwise_dot, COPIES, 0, (Device *d, Tensor a, Tensor b, Tensor c), (d, a, b, c))     \
    X(embedding_forward, EMBEDDING, 0, (Device *d, Tensor a, Tensor b, Tensor c, int64_t e),       \
      (d, a, b, c, e))                                                                             \
    X(embedding_backward, EMBEDDING, 0,                                                            \
      (Device *d, Tensor a, Tensor b, Tensor c, Tensor e, int64_t f), (d, a, b, c, e, f))
/* clang-format on */

/* NOLINTBEGIN(bugprone-macro-parentheses,bugprone-reserved-identifier) */
#define DEFINE_TIMED(name, kind, ideal, parameters, arguments)                                     \
    static void timed_##name parameters {                                                          \
        double kernel_start = get_monotonic_seconds();                                             \
        profile.real->name arguments;                                                              \
        record_kernel_time(kind, kernel_start, ideal);                                             \
    }
FOR_EACH_TIMED_KERNEL(DEFINE_TIMED)

static void print_profile(void) {
    double total_seconds = profile.end_seconds - profile.start_seconds,
           other_seconds = total_seconds;
    for (int kind = 0; kind < KIND_COUNT; kind++) {
        double seconds = profile.seconds[kind], ideal = profile.ideal_seconds[kind];
        printf("%c\"%s\": [%g, %g]", kind ? ',' : '{', KIND_NAMES[kind], seconds / total_seconds,
               __builtin_isfinite(ideal) ? ideal / seconds : 0);
        other_seconds -= seconds;
    }
    printf(", \"outside these kernels\": [%g, 0]}\n", other_seconds / total_seconds);
}

void __real_cpu_open(Device *device, DeviceRequest request);

void __wrap_cpu_open(Device *device, DeviceRequest request) {
    __real_cpu_open(device, request);
    profile.real = device->kernels;
    profile.timed = *device->kernels;
#define USE_TIMED(name, ...) profile.timed.name = timed_##name;
    FOR_EACH_TIMED_KERNEL(USE_TIMED)
    device->kernels = &profile.timed;
    REQUIRE(atexit(print_profile) == 0);
}
/* NOLINTEND(bugprone-macro-parentheses,bugprone-reserved-identifier) */
