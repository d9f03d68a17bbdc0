/* The order of one source's sequences. Most functions mirror those of loader.h, for one source. */
#pragma once

#include "data/loader.h"

typedef struct Sampler Sampler;

/* Accepts any source, but only one that passes sampler_check can be sampled. */
Sampler *sampler_open(const LoaderSource *source, LoaderOptions options);
void sampler_check(const Sampler *sampler, const LoaderSource *source);
void sampler_close(Sampler *sampler);

SequenceSegments sampler_sample_sequence(Sampler *sampler);
bool sampler_is_done(const Sampler *sampler);

SamplerPosition sampler_get_position(const Sampler *sampler);
void sampler_seek(Sampler *sampler, SamplerPosition position);

/* Returns the pairs of the sequences before the position in its epoch, ascending. */
RangeList sampler_list_consumed_pairs(Sampler *sampler);

int64_t sampler_count_remaining_sequences(Sampler *sampler);
SourceSummary sampler_get_summary(const Sampler *sampler);
uint64_t sampler_compute_fingerprint(const Sampler *sampler);
