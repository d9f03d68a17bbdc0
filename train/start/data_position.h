/* Resumes each source of data.train at the position where the previous job stopped, even if the
 * mixture weights, the packing or the set of sources changed, or files were added to a source. */
#pragma once

#include "train/start/checkpoint_source.h"
#include "train/start/sources.h"

typedef struct {
    LoaderState loader_state;
    int continued_count; /* of sources; the others start at the beginning of an epoch */
    bool is_reordered;   /* a source's index differs from its previous one */
} ContinuedPosition;

/* Returns the position in `sources`, and sets sources->record.consumed. `prior` is the record of
 * `previous`. A source that cannot continue is an input error, unless `is_resume` or the source is
 * new. On rank 0. */
ContinuedPosition continue_sources(DataSources *sources, const Config *config,
                                   const CheckpointSource *previous, const CorpusRecord *prior,
                                   bool is_resume);

/* Sets consumed_pairs and consumed_epoch of `source`, which has this `index` in the record and this
 * `scan`. The caller frees the pairs. On rank 0. */
void locate_consumed_pairs(LoaderSource *source, const DocumentScan *scan,
                           const CorpusRecord *record, int index);
