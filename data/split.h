/* Decides which documents are validated on and which are held out of training. A document's split
 * depends on its content and on the checkpoint's CorpusRecord, never on its file or position. Only
 * rank 0, which has the hashes, calls these. */
#pragma once

#include "data/corpus_record.h"
#include "data/document_scan.h"

/* For a validation document that the weights were trained on. */
typedef enum { OVERLAP_ERROR, OVERLAP_DROP, OVERLAP_KEEP } OverlapPolicy;

typedef struct {
    const DocumentScan *train, *valid;
    int train_count, valid_count;
    double fraction; /* of each of `train` to hold out; 0 if there is a `valid` */
    OverlapPolicy overlap;
    const CorpusRecord *prior; /* of the weights */
    const char *prior_name;    /* for messages */
    bool is_training;          /* each of `train` needs a document to train on */
    bool keeps_prior_split;    /* a document in `prior` keeps its split, whatever its hash */
} SplitRequest;

typedef struct {
    DocumentSet validation, held_out;
    int64_t overlap_count; /* candidates for validation that the weights were trained on */
} Split;

/* An overlap under OVERLAP_ERROR is an input error, and so is an empty split. */
Split split_documents(const SplitRequest *request);

void split_free(Split *split);

/* Returns a bitset of the documents whose membership of `set` equals `is_member`. */
uint8_t *mark_documents(const DocumentScan *scan, const DocumentSet *set, bool is_member);

/* Adds the documents of `count` training sources to record->trained, or to record->held_out where
 * the source's bitset excludes them. */
void record_split(CorpusRecord *record, const DocumentScan *scans,
                  uint8_t *const *excluded_documents, int count);
