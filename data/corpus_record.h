/* A checkpoint's record of the data that its weights were trained on. Only rank 0 holds it. */
#pragma once

#include "base/integers.h"
#include "data/document_set.h"

/* Pairs of one document, relative to its start, that a source consumed in `epoch` before its
 * packing changed. The rest of that epoch skips them. */
typedef struct {
    int32_t source, epoch;
    uint64_t document_hash;
    Range pairs;
} ConsumedRange;

/* For qsort: by source, hash and first pair, as in a record. */
int compare_consumed_ranges(const void *left, const void *right);

/* Release 1.0's rules, which its runs keep so that they resume with the same sequences. */
typedef enum {
    RULE_READS_EVERY_FILE = 1, /* documentation, validation files and repeated files too */
    RULE_1_0_ROWS = 2,         /* the split is by document index, and masked documents are cut */
} CorpusRule;

/* Zeroed for weights that longship has not trained. */
typedef struct {
    unsigned rules;         /* CorpusRule bits */
    bool is_incomplete;     /* release 1.0 stored only `files`, and no later field */
    char *files;            /* train/start/data_files.h; may be null */
    uint64_t *file_digests; /* (file_count): of all ids and masks of each of `files` */
    int64_t file_count;
    DocumentSet trained;     /* in the training split of this run or of a previous phase */
    DocumentSet held_out;    /* in the data.train of one of those, but in no training split */
    char *release_1_0_files; /* `files` of a previous phase without document hashes, or null */
    ConsumedRange *consumed;
    int64_t consumed_count;
} CorpusRecord;

/* Returns its approximate size in a checkpoint. */
int64_t corpus_record_count_bytes(const CorpusRecord *record);

/* Empties `trained`, `held_out`, `release_1_0_files` and `consumed`. */
void corpus_record_free_documents(CorpusRecord *record);
void corpus_record_free(CorpusRecord *record);
