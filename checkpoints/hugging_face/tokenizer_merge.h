/* Combines the records of two compatible tokenizers into the one that describes a model which has
 * learned from both. Local. */
#pragma once

#include "checkpoints/hugging_face/tokenizer_comparison.h"

/* Updates `record` with `later`, whose `relation` to it is not TOKENIZER_DIFFERENT. The vocabulary
 * is the larger one, stop tokens accumulate, and the chat template is later's if that shaped its
 * data. The label is kept, if there is one. */
void tokenizer_record_merge(TokenizerRecord *record, const TokenizerRecord *later,
                            TokenizerRelation relation);

/* The same, but the files are those of `requested`, which lacks no token of `record`. Only a chat
 * template that shaped the data stays, with the settings that it refers to. */
void tokenizer_record_override(TokenizerRecord *record, const TokenizerRecord *requested,
                               TokenizerRelation relation);
