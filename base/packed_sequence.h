/* One unsharded sequence of packed documents, in host memory. */
#pragma once

#include <stdint.h>

constexpr int NO_TOKEN = -1;

/* Each array has a capacity of seq_len entries. An empty sequence has length 0. */
typedef struct {
    int64_t length;   /* tokens before the padding: the sum of `segment_lengths` */
    int32_t *tokens;  /* inputs */
    int32_t *targets; /* NO_TOKEN where the loss mask excludes the target */
    int64_t segment_count;
    int32_t *segment_lengths; /* each at least 1 */
} PackedSequence;

PackedSequence packed_sequence_create(int64_t seq_len);
void packed_sequence_free(PackedSequence *sequence);
