#include "parallel/context/mask.h"

#include "base/heap.h"

SequenceMask mask_create(const PackedSequence *sequence, MaskRule rule) {
    SequenceMask mask = {sequence->length, NEW(int32_t, sequence->length),
                         NEW(int64_t, sequence->length + 1)};
    int64_t window = rule.window > 0 ? rule.window : sequence->length;
    for (int64_t segment = 0, token = 0; segment < sequence->segment_count; segment++) {
        int64_t first = rule.documents ? token : 0;
        for (int64_t end = token + sequence->segment_lengths[segment]; token < end; token++) {
            mask.starts[token] = (int32_t)max64(first, token + 1 - window);
            mask.pairs_before[token + 1] =
                mask.pairs_before[token] + count_visible_keys(&mask, token);
        }
    }
    return mask;
}

void mask_free(SequenceMask *mask) {
    free(mask->starts);
    free(mask->pairs_before);
}

int64_t count_document_pairs(int64_t length, int64_t window) {
    int64_t max_key_count = window > 0 ? min64(window, length) : length;
    return max_key_count * (max_key_count + 1) / 2 + (length - max_key_count) * max_key_count;
}
