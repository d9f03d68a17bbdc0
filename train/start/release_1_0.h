/* Migrates the data state of release 1.0's checkpoints, which list their files but not their
 * documents, and held out documents by index. Local unless marked. */
#pragma once

#include "train/start/checkpoint_source.h"
#include "train/start/sources.h"

/* Returns a bitset of the documents that release 1.0 held out of a source. */
uint8_t *mark_held_out_by_index(int64_t document_count, double fraction);

/* Whether a resume from `resumed` keeps RULE_1_0_ROWS. It does until the files or a key that
 * affects packing or the split change, or data.overlong or data.valid_overlap is set. On rank 0. */
bool keeps_1_0_rows(const DataSources *sources, const Config *config,
                    const CheckpointSource *resumed);

/* Sets not_trained and not_validated for each dataset under RULE_1_0_ROWS. */
void split_by_index(DataSources *sources, const Config *config);

/* Warns of the overlaps and cut masked documents that RULE_1_0_ROWS causes. sources->record must be
 * complete. On rank 0. */
void warn_of_1_0_rows(const DataSources *sources, const Config *config);

/* Fills `trained` and `held_out` of an incomplete record, for the documents of `sources`. The
 * record stays incomplete where the split cannot be reproduced: every document of a listed file
 * then counts as trained on. On rank 0. */
void complete_corpus_record(CorpusRecord *record, const DataSources *sources, const Config *config,
                            const CheckpointSource *previous);

/* For the record of a later phase: adds to record->trained the documents of `sources` that are in
 * one of record->release_1_0_files and in neither split yet. On rank 0. */
void add_release_1_0_documents(CorpusRecord *record, const DataSources *sources);

/* sources_open for a job that opens the data.train of `run`. A run of release 1.0 reads every file,
 * until it would gain one that is documentation or validation data. Collective. */
DataSources open_sources_of_run(World *world, const Config *config, bool is_training,
                                const CheckpointSource *run);
