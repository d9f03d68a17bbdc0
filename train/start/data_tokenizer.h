/* Finds the one tokenizer that a job's data files share. Local. */
#pragma once

#include "data/dataset.h"

typedef struct {
    Dataset *const *datasets; /* (count): those of data.train first */
    int train_count, count;
    /* The tokenizer that the data must match; zeroed for none. It is the fallback for files that
     * have only a label. */
    const TokenizerRecord *model;
    int64_t model_vocab;
    const char *chosen_label; /* data.tokenizer if set explicitly, else null */
    /* The resumed run already accepted these files, so their labels are not resolved again. */
    bool is_train_accepted, is_valid_accepted;
} TokenizerQuery;

typedef struct {
    TokenizerRecord record; /* with the stop tokens and template of data.train alone */
    const char *path, *key; /* of a file with this tokenizer; null if no file declares one */
    bool is_trained_on;     /* that file is in data.train */
} DataTokenizer;

/* Rejects a mix of tokenizers, a mix of chat templates, and text files mixed with non-byte token
 * ids. Loads the tokenizer files once for each digest or label. */
[[nodiscard]] DataTokenizer find_data_tokenizer(const TokenizerQuery *query);

/* Returns the tokenizer `label` as stored in a data file with that label, or else from disk. */
[[nodiscard]] TokenizerRecord find_labelled_tokenizer(const TokenizerQuery *query,
                                                      const char *label);

/* A masked token file with no record does not state its stop tokens. Adds to `record` the special
 * tokens that end a run of targets in a sample of the documents of data.train. */
void infer_stop_tokens(TokenizerRecord *record, const TokenizerQuery *query);
