/* `inspect --show`: decodes a dataset's first documents into target and non-target segments. */
#pragma once

#include "data/dataset.h"

#include <jansson.h>

/* Returns a list with an object for each of the first `count` documents: `tokens`, and `segments`.
 * A segment has `is_target`, `text` if `tokenizer` can decode it, and `ids` unless it has a text
 * and `needs_ids` is false. */
[[nodiscard]] json_t *decode_documents(Dataset *dataset, const TokenizerRecord *tokenizer,
                                       int64_t count, bool needs_ids);

/* Prints the result of decode_documents for a terminal. */
void print_documents(const json_t *documents);
