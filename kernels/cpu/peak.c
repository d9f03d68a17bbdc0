#include "kernels/cpu/peak.h"

#include "base/clock.h"

#include <math.h>

#ifdef __x86_64__
#include <immintrin.h>

/* Enough accumulators to hide the FMA latency, and few enough for AVX2's registers. */
constexpr int ACCUMULATOR_COUNT = 12;
constexpr int ITERATION_COUNT = 20000;

/* The empty assembly hides the values, so that the compiler keeps every operation. */
#define DEFINE_BURST(name, features, Vector, multiply_add)                                         \
    __attribute__((target(features))) static void name(void) {                                     \
        Vector accumulators[ACCUMULATOR_COUNT] = {}, x = {};                                       \
        __asm__ volatile("" : "+v"(x));                                                            \
        for (int iteration = 0; iteration < ITERATION_COUNT; iteration++) {                        \
            _Pragma("GCC unroll 12")                                                               \
            for (int i = 0; i < ACCUMULATOR_COUNT; i++) {                                          \
                Vector sum = accumulators[i];                                                      \
                sum = (multiply_add);                                                              \
                __asm__ volatile("" : "+v"(sum));                                                  \
                accumulators[i] = sum;                                                             \
            }                                                                                      \
        }                                                                                          \
    }

DEFINE_BURST(run_avx2_burst, "avx2,fma", __m256, _mm256_fmadd_ps(x, x, sum))
DEFINE_BURST(run_avx512_burst, "avx512f", __m512, _mm512_fmadd_ps(x, x, sum))
DEFINE_BURST(run_bf16_burst, "avx512f,avx512bf16", __m512,
             _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x))

static double measure_best_flops(void (*burst)(void), int flop_per_instruction, double seconds) {
    double min_seconds = INFINITY, now = get_monotonic_seconds(), end = now + seconds;
    do {
        double started = now;
        burst();
        now = get_monotonic_seconds();
        min_seconds = fmin(min_seconds, now - started);
    } while (now < end);
    return (double)ITERATION_COUNT * ACCUMULATOR_COUNT * flop_per_instruction / min_seconds;
}

double cpu_measure_peak_flops(const Cpu *cpu, DType type, double seconds) {
    bool uses_bf16 = type == BF16 && cpu->isa == ISA_AVX512_BF16;
    if (cpu->isa == ISA_PORTABLE || (uses_bf16 && cpu->has_amx))
        return 0;
    double total = 0;
#pragma omp parallel num_threads(cpu->thread_count) reduction(+ : total)
    total += uses_bf16              ? measure_best_flops(run_bf16_burst, 64, seconds)
             : cpu->isa == ISA_AVX2 ? measure_best_flops(run_avx2_burst, 16, seconds)
                                    : measure_best_flops(run_avx512_burst, 32, seconds);
    return total;
}
#else
double cpu_measure_peak_flops(const Cpu *cpu, DType type, double seconds) {
    (void)cpu, (void)type, (void)seconds;
    return 0;
}
#endif
