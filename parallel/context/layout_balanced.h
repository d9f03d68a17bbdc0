/* The balanced layout: equal token counts and nearly equal pair counts on all ranks, in few runs of
 * consecutive tokens. */
#pragma once

#include "parallel/context/mask.h"

/* token_ranks (mask->length) =. */
void partition_tokens_balanced(int32_t *token_ranks, const SequenceMask *mask, int rank_count);
