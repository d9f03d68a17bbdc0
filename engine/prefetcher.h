/* Builds this rank's micro-batches from a loader on a background thread, one step ahead. Sequences
 * are assigned by attention cost, so that concurrent micro-batches take similar times. A rank reads
 * only the tokens of its own sequences. */
#pragma once

#include "engine/engine.h"

#include <pthread.h>

typedef struct {
    Batch *batches;           /* engine->micro_batch_count, padded with empty ones */
    int64_t sequence_count;   /* read from the loader, over all ranks */
    LoaderState loader_state; /* after these sequences */
    bool is_last;             /* the loader is exhausted */
    Error error;              /* the read error, if any */
} StepBatches;

typedef enum {
    PREFETCH_NEXT,  /* the loader's next sequences */
    PREFETCH_FIRST, /* rewinds the loader first */
    PREFETCH_SKIP,  /* advances the loader without reading tokens; `batches` is invalid */
} PrefetchMode;

typedef struct {
    const Engine *engine;
    Loader *loader;
    PackedSequence *sequences; /* of one micro-batch */
    StepBatches buffers[2];
    int buffer_index; /* of the buffer being filled */
    int64_t requested_count;
    PrefetchMode mode;
    pthread_t thread;
    bool is_running;
} BatchPrefetcher;

/* BatchPrefetcher.loader may be changed whenever no prefetch is running. */
BatchPrefetcher *prefetcher_open(const Engine *engine, Loader *loader, bool document_mask);
void prefetcher_close(BatchPrefetcher *prefetcher);

/* Starts prefetching `sequence_count` sequences, at most one step's. The buffers alternate, so the
 * device must have finished with the batches of the call before the previous one. */
void prefetcher_start(BatchPrefetcher *prefetcher, int64_t sequence_count, PrefetchMode mode);

/* Joins the thread, so that the caller may use HDF5 and the dataset. Returns the batches of the
 * last prefetcher_start; the caller checks their `error`. */
StepBatches *prefetcher_wait(BatchPrefetcher *prefetcher);

/* Returns the unmasked query-key pairs of `sequence`. Its other costs are independent of its
 * segments. */
int64_t count_attention_pairs(SequenceSegments sequence, MaskRule mask);
