/* Selects the documents and the start position of each loader of a job, from the document hashes
 * and the checkpoint's CorpusRecord. */
#pragma once

#include "train/start/checkpoint_source.h"
#include "train/start/sources.h"

typedef enum { JOB_EVALUATION, JOB_NEW_RUN, JOB_RESUME } JobKind;

/* Checks the datasets' token ids against the resolved `config`, scans their documents, and fills
 * sources->record.file_digests. Collective. */
void scan_sources(DataSources *sources, World *world, const Config *config);

/* Call after scan_sources. Opens the loaders, replacing any that are open, and completes
 * sources->record. A resume, or a new run with `data` in train.carry, continues from `weights`,
 * which is zeroed for a new model. Collective. */
void open_loaders(DataSources *sources, World *world, const Config *config,
                  const CheckpointSource *weights, JobKind kind);

/* Opens the loaders of a new run for `longship plan`. A large corpus is not scanned, so none of its
 * documents is then held out or treated as masked. Collective. */
void open_loaders_for_plan(DataSources *sources, World *world, const Config *config);

/* Returns newline-terminated lines for the start-up report, with the counts of held-out, dropped
 * and truncated documents. The caller frees the result. Local. */
char *describe_data_selection(const DataSources *sources, const Config *config);
