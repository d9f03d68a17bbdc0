/* Interleaves the sources' sequences. Resumed runs depend on the order, so it must not change. */
#include "data/loader.h"

#include "base/heap.h"
#include "base/random.h"
#include "data/sampler.h"

#include <math.h>

typedef struct {
    Sampler *sampler;
    double fraction; /* of all sequences */
    int64_t sampled_count;
    uint64_t fingerprint;
} Source;

struct Loader {
    int count;
    Source sources[MAX_SOURCES];
};

Loader *loader_open_mixture(const LoaderSource *sources, int count, LoaderOptions options) {
    REQUIRE(count >= 1 && count <= MAX_SOURCES && (count == 1 || options.epoch_count == 0));
    double total_weight = 0;
    for (int i = 0; i < count; i++)
        total_weight += sources[i].weight;
    Loader *loader = NEW(Loader, 1);
    loader->count = count;
    for (int i = 0; i < count; i++) {
        REQUIRE(sources[i].weight > 0);
        Sampler *sampler = sampler_open(&sources[i], options);
        sampler_check(sampler, &sources[i]);
        loader->sources[i] = (Source){.sampler = sampler,
                                      .fraction = sources[i].weight / total_weight,
                                      .fingerprint = sampler_compute_fingerprint(sampler)};
    }
    return loader;
}

Loader *loader_open(Dataset *dataset, LoaderOptions options) {
    return loader_open_mixture(&(LoaderSource){.dataset = dataset, .weight = 1}, 1, options);
}

void loader_close(Loader *loader) {
    for (int i = 0; loader && i < loader->count; i++)
        sampler_close(loader->sources[i].sampler);
    free(loader);
}

/* Tijdeman's rule for the chairman assignment problem: among the sources that one more sequence
 * would not put too far ahead of their fraction, selects the one with the earliest deadline. Each
 * source then stays within 1 - margin sequences of its fraction, which selecting the source that is
 * furthest behind does not guarantee. */
static Source *select_next_source(Loader *loader) {
    double margin = 0.5 / loader->count, sequence_count = 1, earliest_deadline = INFINITY;
    for (int i = 0; i < loader->count; i++)
        sequence_count += (double)loader->sources[i].sampled_count;
    Source *next = loader->sources;
    for (Source *source = loader->sources; source < loader->sources + loader->count; source++) {
        double release_time = ((double)source->sampled_count + margin) / source->fraction;
        double deadline = ((double)source->sampled_count + 1 - margin) / source->fraction;
        if (release_time <= sequence_count && deadline < earliest_deadline) {
            next = source;
            earliest_deadline = deadline;
        }
    }
    return next;
}

SequenceSegments loader_sample_sequence(Loader *loader) {
    Source *source = select_next_source(loader);
    source->sampled_count++;
    return sampler_sample_sequence(source->sampler);
}

void read_sequence(PackedSequence *sequence, SequenceSegments source) {
    sequence->length = 0;
    sequence->segment_count = source.count;
    for (int64_t i = 0; i < source.count; i++) {
        Range segment = source.segments[i];
        dataset_read(source.dataset, segment, sequence->tokens + sequence->length,
                     sequence->targets + sequence->length);
        sequence->segment_lengths[i] = cast_to_int(segment.count);
        sequence->length += segment.count;
    }
}

bool loader_read_next(Loader *loader, PackedSequence *sequence) {
    SequenceSegments source = loader_sample_sequence(loader);
    if (sequence)
        read_sequence(sequence, source);
    free(source.segments);
    return source.count > 0;
}

double loader_get_source_fraction(const Loader *loader, int source) {
    return loader->sources[source].fraction;
}

SourceSummary loader_get_source_summary(const Loader *loader, int source) {
    return sampler_get_summary(loader->sources[source].sampler);
}

bool loader_is_done(const Loader *loader) { return sampler_is_done(loader->sources[0].sampler); }

LoaderState loader_get_state(const Loader *loader) {
    LoaderState state = {.count = loader->count};
    for (int i = 0; i < loader->count; i++) {
        const Source *source = &loader->sources[i];
        state.sources[i] = (SourceState){sampler_get_position(source->sampler),
                                         source->sampled_count, source->fingerprint};
    }
    return state;
}

void loader_seek(Loader *loader, LoaderState state) {
    for (int i = 0; i < loader->count; i++) {
        sampler_seek(loader->sources[i].sampler, state.sources[i].position);
        loader->sources[i].sampled_count = state.sources[i].sampled_count;
    }
}

int64_t loader_count_remaining_sequences(Loader *loader) {
    REQUIRE(loader->count == 1);
    return sampler_count_remaining_sequences(loader->sources[0].sampler);
}

uint64_t loader_compute_fingerprint(const Loader *loader) {
    uint64_t hash = loader->sources[0].fingerprint;
    for (int i = 1; i < loader->count; i++) {
        const Source *source = &loader->sources[i];
        hash = random_bits(random_bits(hash, source->fingerprint),
                           (uint64_t)llround(source->fraction * 0x1p40));
    }
    return hash;
}
