/* RoPE frequencies, and the scaling methods that extend them to a longer context. */
#pragma once

#include <stdint.h>

typedef enum { SCALING_NONE, SCALING_LINEAR, SCALING_LLAMA3, SCALING_YARN } RopeScaling;

typedef struct {
    double theta;
    RopeScaling scaling;
    double factor;
    int64_t original_length;                  /* llama3, yarn */
    double low_freq_factor, high_freq_factor; /* llama3 */
    double beta_fast, beta_slow;              /* yarn, like the two below */
    double attention_factor;                  /* 0: derived from `factor` */
    bool truncate;
} RopeConfig;

/* Returns radians per position for one of a head's `pair_count` pairs. */
double compute_rope_frequency(const RopeConfig *rope, int64_t pair, int64_t pair_count);

/* Returns the factor on cos and sin. */
double compute_rope_amplitude(const RopeConfig *rope);

/* YaRN's amplitude for a factor. `weight` is 1 in the paper. */
double compute_yarn_amplitude(double factor, double weight);
