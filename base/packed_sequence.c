#include "base/packed_sequence.h"

#include "base/heap.h"

PackedSequence packed_sequence_create(int64_t seq_len) {
    return (PackedSequence){.tokens = NEW(int32_t, seq_len),
                            .targets = NEW(int32_t, seq_len),
                            .segment_lengths = NEW(int32_t, seq_len)};
}

void packed_sequence_free(PackedSequence *sequence) {
    free(sequence->tokens);
    free(sequence->targets);
    free(sequence->segment_lengths);
}
