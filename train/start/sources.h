/* The datasets and loaders of a job's data.train and data.valid. Local unless marked. */
#pragma once

#include "inference/validation.h"
#include "options/config.h"

typedef struct {
    Dataset **datasets; /* (count): those of data.train, and then those of data.valid */
    int train_count, count;
    Loader *train; /* at the job's start position; null for an evaluation */
    ValidSet *valid;
    int valid_count;

    /* (count) each, set by train/start/corpus.h. The bitsets mark the excluded documents. */
    DocumentScan *scans;
    uint8_t **not_trained, **not_validated;
    CorpusRecord record;   /* for checkpoints; other ranks than 0 have only `rules` and `files` */
    int64_t overlap_count; /* validation documents that the weights were trained on */
    int continued_count;   /* sources of data.train that continue from a previous job */
} DataSources;

/* Opens the datasets but no loader, because their metadata is needed to resolve the config first.
 * An evaluation opens data.train only if there is no data.valid. `rules` has the CorpusRule bits of
 * a resumed run. Collective. */
DataSources sources_open(World *world, const Config *config, bool is_training, unsigned rules);

/* Summarizes the datasets of data.train, or those of data.valid if data.train was not opened. */
DatasetSummary sources_get_summary(const DataSources *sources);

/* Keeps the datasets, their scans, and the file list and digests of the record. */
void sources_close_loaders(DataSources *sources);
void sources_close(DataSources *sources);

/* Reads this rank's shard of the validation sequences. Invalid data would otherwise end the run at
 * its first validation, which may come after the last step and before the final save. */
void sources_read_valid_sets(const DataSources *sources, const World *world, const Config *config);

/* Returns the fraction of data.train's documents that is held out of training. */
double get_held_out_fraction(const Config *config);

/* `config` may be that of a previous job. */
LoaderOptions get_training_options(const Config *config);

/* The fingerprint of the sequences that `source` gives under those options. */
uint64_t compute_source_fingerprint(const LoaderSource *source, const Config *config);

/* Source `index` of data.train, without its consumed pairs. */
LoaderSource get_training_source(const DataSources *sources, const Config *config, int index);

/* The bitset of the documents of dataset `index` that must not be cut, or null. */
const uint8_t *get_masked_documents(const DataSources *sources, int index);

/* Counts the documents of dataset `index` that have pairs and are not in the bitset `excluded`. */
int64_t count_included_documents(const DataSources *sources, int index, const uint8_t *excluded);

/* Caches the scans for a resume. Call it once the run directory is locked. */
void sources_store_scans(DataSources *sources, const char *run_directory);

/* Counts the steps from the loader's position to the end of train.epochs; may be an estimate. */
int64_t sources_count_remaining_steps(DataSources *sources, const Config *config);

/* Estimates the epochs of `source` in `step_count` steps, assuming no padding. */
double sources_estimate_epochs(const DataSources *sources, int source, const Config *config,
                               int64_t step_count);
