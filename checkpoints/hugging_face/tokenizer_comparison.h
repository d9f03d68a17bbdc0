/* Compares tokenizers by content. A name, the layout of the JSON, and the defaults that saving a
 * tokenizer again writes out make no difference. Local. */
#pragma once

#include "data/tokenizer_record.h"

/* How the second of two tokenizers relates to the first. */
typedef enum {
    TOKENIZER_SAME,
    TOKENIZER_SUPERSET, /* it only adds tokens */
    TOKENIZER_SUBSET,   /* it only lacks some */
    TOKENIZER_DIFFERENT,
    TOKENIZER_UNKNOWN, /* the labels differ, and there are no files of both to compare */
} TokenizerRelation;

typedef struct {
    TokenizerRelation relation;
    char difference[512]; /* a clause about "the first" and "the second"; empty if the same */
} TokenizerComparison;

TokenizerComparison compare_tokenizers(const TokenizerRecord *first, const TokenizerRecord *second);

/* Both are 0 without a tokenizer.json. */
typedef struct {
    int64_t base_count; /* entries in the vocabulary, without added tokens */
    int64_t id_count;   /* the largest id + 1 */
} VocabularySize;

VocabularySize get_vocabulary_size(const TokenizerRecord *record);

/* -1 if the tokenizer has no such token. */
int64_t find_token_id(const TokenizerRecord *record, const char *token);

/* Whether the ids of printable ASCII characters are their bytes, as with the tokenizer `bytes`. */
bool has_byte_ids(const TokenizerRecord *record);
