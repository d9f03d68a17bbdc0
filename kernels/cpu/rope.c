/* Rotary position embeddings: the cosine and sine table, and the rotation. */
#include "kernels/cpu/scalar_math.h"

#include <math.h>

typedef struct {
    Tensor rope_cos_sin;
    const int32_t *positions;
    const double *frequencies;
    float scale;
} CosSinArgs;

/* Vectorisable, unlike libm's. It reduces `angle` modulo 2 pi, sums the Taylor series for half of
 * the remainder, and applies the double-angle formulas. */
INLINE void compute_cos_sin(float *cosine, float *sine, double angle, double scale) {
    const double shifter = 0x1.8p52; /* adding it rounds to an integer */
    double turns = angle * (0.5 / M_PI);
    double half_angle = M_PI * (turns - ((turns + shifter) - shifter));
    double c = 1, s = 1;
#pragma GCC unroll 7
    for (int power = 14; power > 0; power -= 2) {
        c = 1 - c * half_angle * half_angle * (1.0 / (power * (power - 1)));
        s = 1 - s * half_angle * half_angle * (1.0 / (power * (power + 1)));
    }
    s *= half_angle;
    *cosine = (float)(scale * (1 - 2 * s * s));
    *sine = (float)(scale * 2 * s * c);
}

INLINE void cos_sin_range(const CosSinArgs *args, ThreadRange range) {
    int64_t pair_count = args->rope_cos_sin.cols / 2;
    const double *frequencies = args->frequencies;
    for (int64_t row = range.first; row < range.end; row++) {
        float *cosines = get_row_address(args->rope_cos_sin, row), *sines = cosines + pair_count;
        double position = args->positions[row], scale = args->scale;
#pragma omp simd simdlen(8)
        for (int64_t i = 0; i < pair_count; i++)
            compute_cos_sin(&cosines[i], &sines[i], position * frequencies[i], scale);
    }
}
DEFINE_LOOP(cos_sin_loop, cos_sin_range);

void cpu_compute_rope_cos_sin(Device *device, Tensor rope_cos_sin, Tensor positions,
                              Tensor frequencies, float scale) {
    CosSinArgs args = {rope_cos_sin, positions.data, frequencies.data, scale};
    run_parallel_for(device, cos_sin_loop, &args, get_row_loop_cost(rope_cos_sin));
}

typedef struct {
    Tensor out, x, rope_cos_sin;
    float sign;
} RopeArgs;

INLINE void rotate_rows(const RopeArgs *args, ThreadRange range, DType x_type) {
    int64_t pair_count = args->rope_cos_sin.cols / 2;
    float sign = args->sign;
    for (int64_t row = range.first; row < range.end; row++) {
        const float *cosines = get_row_address(args->rope_cos_sin, row);
        const float *sines = cosines + pair_count;
        for (int64_t col = 0; col < args->x.cols; col += 2 * pair_count) {
            const void *head = get_element_address(args->x, row, col);
            void *out = get_element_address(args->out, row, col);
#pragma omp simd
            for (int64_t i = 0; i < pair_count; i++) {
                float a = load_float(head, x_type, i), b = load_float(head, x_type, pair_count + i);
                float cosine = cosines[i], sine = sign * sines[i];
                store_float(out, range.type, i, a * cosine - b * sine);
                store_float(out, range.type, pair_count + i, b * cosine + a * sine);
            }
        }
    }
}

INLINE void rope_range(const RopeArgs *args, ThreadRange range) {
    if (args->x.type == FP32)
        rotate_rows(args, range, FP32);
    else
        rotate_rows(args, range, range.type);
}
DEFINE_LOOP(rope_loop, rope_range);

void cpu_apply_rope(Device *device, Tensor out, Tensor x, Tensor rope_cos_sin, float sign) {
    run_parallel_for(device, rope_loop, &(RopeArgs){out, x, rope_cos_sin, sign},
                     get_row_loop_cost(out));
}
