/* A loader yields the packed sequences of a dataset, or of a weighted mixture of sources. A
 * sequence consists of segments of documents. The next sequence is a function of the options and
 * the LoaderState, and so is the same on every rank. Local, and not thread-safe. */
#pragma once

#include "base/packed_sequence.h"
#include "base/range_list.h"
#include "data/dataset.h"

typedef enum { PACKING_FIT, PACKING_SPLIT } Packing;

/* For a masked document with more than seq_len pairs. */
typedef enum { OVERLONG_ERROR, OVERLONG_TRUNCATE, OVERLONG_DROP } OverlongPolicy;

typedef struct {
    int64_t seq_len;
    Packing packing;
    bool shuffle;
    uint64_t seed;
    OverlongPolicy overlong;
    int64_t epoch_count; /* 0: unlimited */
} LoaderOptions;

constexpr int MAX_SOURCES = 256;

/* An epoch is packed in shuffle blocks: see sampler.c. */
typedef struct {
    int64_t epoch, block, sequence;
} SamplerPosition;

typedef struct {
    SamplerPosition position;
    int64_t sampled_count; /* sequences since the mixture weights were set */
    uint64_t fingerprint;  /* of a loader of this source alone */
} SourceState;

/* The loader's position, which checkpoints store for a resume. All zeros is the start. */
typedef struct {
    int64_t count;
    SourceState sources[MAX_SOURCES];
} LoaderState;

/* The dataset and masked_documents must outlive the loader. */
typedef struct {
    Dataset *dataset;
    double weight;                     /* above 0 */
    const uint8_t *excluded_documents; /* a bitset, or null */
    const char *subset_description;    /* for messages: " in ...", or null */
    const uint8_t *masked_documents;   /* a bitset of those that must not be cut, or null */
    /* The pairs that were already consumed in consumed_epoch under another packing; that epoch
     * skips them. Ranges are sorted by `first`, and may overlap. */
    RangeList consumed_pairs;
    int64_t consumed_epoch;
} LoaderSource;

typedef struct Loader Loader;

/* Each source yields the same sequences as it would alone, with independent epochs, and its
 * sequence count always differs from its weighted fraction by less than one. A mixture of several
 * sources never ends. It is an input error if a source has no target, or a document that
 * options.overlong rejects. */
Loader *loader_open_mixture(const LoaderSource *sources, int count, LoaderOptions options);

/* For one source of all the dataset's documents. */
Loader *loader_open(Dataset *dataset, LoaderOptions options);

void loader_close(Loader *loader);

/* The ranges of a dataset's pairs that form one sequence. Zeroed: an empty sequence. */
typedef struct {
    Dataset *dataset;
    Range *segments; /* the caller frees them */
    int64_t count;
} SequenceSegments;

/* Returns the next sequence's segments and advances, without reading tokens. After the last epoch
 * the sequence is empty. */
SequenceSegments loader_sample_sequence(Loader *loader);

/* Reads the tokens of a sampled sequence, at any time while its dataset is open. */
void read_sequence(PackedSequence *sequence, SequenceSegments source);

/* Samples the next sequence and reads it, or skips it if `sequence` is null. After the last epoch,
 * empties `sequence` and returns false. */
bool loader_read_next(Loader *loader, PackedSequence *sequence);

/* Returns the normalized weight of `source`: its fraction of the sequences. */
double loader_get_source_fraction(const Loader *loader, int source);

/* The masked documents with more than seq_len pairs. */
typedef struct {
    int64_t truncated_count, dropped_count, max_tokens;
} OverlongDocuments;

typedef struct {
    int64_t pair_count; /* in a whole epoch */
    Packing packing;    /* `fit` if any document is masked */
    OverlongDocuments overlong;
} SourceSummary;

SourceSummary loader_get_source_summary(const Loader *loader, int source);

/* Whether the last epoch has ended. */
bool loader_is_done(const Loader *loader);

LoaderState loader_get_state(const Loader *loader);
void loader_seek(Loader *loader, LoaderState state);

/* Counts from the current position to the end of the last epoch, for a loader of one source. The
 * result is a close estimate where packing every epoch would delay start-up. */
int64_t loader_count_remaining_sequences(Loader *loader);

/* Equal for loaders that yield the same sequences, as far as the options and the document lengths
 * determine. Independent of epoch_count and of file names. */
uint64_t loader_compute_fingerprint(const Loader *loader);
