/* Autoregressive sampling from a model that was trained on bytes. There is no KV cache: each token
 * runs the training forward pass over the whole context window. All functions are local, and need
 * an engine on one rank. */
#pragma once

#include "engine/engine.h"

typedef struct {
    Engine *engine;
    PackedSequence window; /* the last seq_len tokens at most, as one segment */
    Batch batch;
    double temperature; /* 0 is greedy decoding */
    uint64_t random_key;
    uint64_t sampled_count;
} TokenSampler;

/* The window starts as BYTES_BEGIN, followed by the bytes of `prompt`. */
[[nodiscard]] TokenSampler token_sampler_create(Engine *engine, const char *prompt,
                                                double temperature, uint64_t seed);

/* Returns the next token, a byte or BYTES_END, and appends it to the window. */
int32_t sample_next_token(TokenSampler *sampler);

void token_sampler_free(TokenSampler *sampler);
