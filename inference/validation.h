/* The validation loss, overall and by position in the document. */
#pragma once

#include "engine/prefetcher.h"

typedef struct {
    const char *name; /* from the config; null if not reported separately */
    Loader *loader;   /* one epoch, unshuffled, packed with `fit` */
} ValidSet;

/* Positions 0, 1, 2-3, 4-7 and so on. */
constexpr int POSITION_BIN_COUNT = 32;
Range get_position_bin(int bin);

typedef struct {
    double loss; /* NAN with no target */
    int64_t targets;
} MeanLoss;

typedef struct {
    const char *name; /* of a set that is reported separately */
    MeanLoss all, by_position[POSITION_BIN_COUNT];
} Losses;

typedef struct {
    Losses total;
    Losses *named; /* the caller frees them */
    int named_count;
} ValidationResult;

typedef struct {
    /* Called after each evaluated batch, with its sequence count. */
    void (*on_batch_done)(void *context, int64_t sequence_count);
    void *context;
    /* Called on every rank before each batch, with its read error, which may be zeroed. Returns
     * false, on all ranks, to cancel the validation, whose result is then invalid. If null, a read
     * error ends the job. */
    bool (*should_continue)(void *context, const Error *read_error);
} ValidationCallbacks;

/* Evaluates the first `max_sequence_count` sequences of each set, or all if it is 0. Sets
 * prefetcher->loader to each set's loader. `callbacks` may be zeroed. Collective. */
ValidationResult run_validation(Engine *engine, BatchPrefetcher *prefetcher, const ValidSet *sets,
                                int set_count, int64_t max_sequence_count,
                                ValidationCallbacks callbacks);
