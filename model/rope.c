/* Every scaling method interpolates between a pair's frequency and that frequency divided by
 * `factor`. The weight of the unscaled frequency depends on the pair's rotation count over
 * original_length. */
#include "model/rope.h"

#include <math.h>

static double compute_ramp(double x, double low, double high) {
    return fmin(fmax((x - low) / (high - low), 0), 1);
}

static double compute_llama3_weight(const RopeConfig *rope, double frequency) {
    double rotation_count = (double)rope->original_length * frequency / (2 * M_PI);
    return compute_ramp(rotation_count, rope->low_freq_factor, rope->high_freq_factor);
}

static double find_pair_index(double rotation_count, const RopeConfig *rope, int64_t pair_count) {
    return (double)pair_count * log((double)rope->original_length / (2 * M_PI * rotation_count)) /
           log(rope->theta);
}

/* The ramp's bounds are clamped as in transformers, because published models rely on it. */
static double compute_yarn_weight(const RopeConfig *rope, int64_t pair, int64_t pair_count) {
    double low = find_pair_index(rope->beta_fast, rope, pair_count);
    double high = find_pair_index(rope->beta_slow, rope, pair_count);
    low = fmax(rope->truncate ? floor(low) : low, 0);
    high = fmin(rope->truncate ? ceil(high) : high, (double)(2 * pair_count - 1));
    return 1 - compute_ramp((double)pair, low, high == low ? high + 0.001 : high);
}

double compute_rope_frequency(const RopeConfig *rope, int64_t pair, int64_t pair_count) {
    double frequency = pow(rope->theta, -(double)pair / (double)pair_count);
    if (rope->scaling == SCALING_NONE)
        return frequency;
    double unscaled_weight =
        rope->scaling == SCALING_LLAMA3 ? compute_llama3_weight(rope, frequency)
        : rope->scaling == SCALING_YARN ? compute_yarn_weight(rope, pair, pair_count)
                                        : 0;
    return frequency * (unscaled_weight + (1 - unscaled_weight) / rope->factor);
}

double compute_yarn_amplitude(double factor, double weight) {
    return factor > 1 ? 0.1 * weight * log(factor) + 1 : 1;
}

double compute_rope_amplitude(const RopeConfig *rope) {
    if (rope->scaling != SCALING_YARN)
        return 1;
    return rope->attention_factor > 0 ? rope->attention_factor
                                      : compute_yarn_amplitude(rope->factor, 1);
}
