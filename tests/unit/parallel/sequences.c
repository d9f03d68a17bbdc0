#include "tests/unit/parallel/sequences.h"

#include "base/integers.h"
#include "base/random.h"

#include <math.h>

static void append_segment(PackedSequence *sequence, int64_t length) {
    sequence->segment_lengths[sequence->segment_count++] = cast_to_int(length);
    for (int64_t end = sequence->length + length; sequence->length < end; sequence->length++) {
        sequence->tokens[sequence->length] = cast_to_int(sequence->length);
        sequence->targets[sequence->length] = cast_to_int(sequence->length + 1);
    }
}

PackedSequence make_sequence_from_segments(const int32_t *segment_lengths, int64_t count) {
    int64_t length = 0;
    for (int64_t i = 0; i < count; i++)
        length += segment_lengths[i];
    PackedSequence sequence = packed_sequence_create(length);
    for (int64_t i = 0; i < count; i++)
        append_segment(&sequence, segment_lengths[i]);
    return sequence;
}

PackedSequence make_random_sequence(Distribution distribution, int64_t length, uint64_t seed) {
    uint64_t key = random_key(seed, "lengths"), shape = random_key(seed, "shape");
    double total_length = (double)length, scale = pow(total_length, random_uniform(shape, 0));
    /* From the length at which it affects the balance, up to the whole sequence. */
    double outlier_length = pow(total_length, 0.4 + 0.6 * random_uniform(shape, 1));
    double outlier_start = (total_length - outlier_length) * random_uniform(shape, 2);
    double max_short_length = exp2(5 * random_uniform(shape, 3)) - 1;
    PackedSequence sequence = packed_sequence_create(length);
    for (uint64_t i = 0; sequence.length < length; i++) {
        double draw = random_uniform(key, i), segment_length = max_short_length * draw;
        if (distribution == ONE_DOCUMENT)
            segment_length = total_length;
        if (distribution == UNIFORM_LENGTHS)
            segment_length = scale * draw;
        if (distribution == HEAVY_TAIL)
            segment_length = sqrt(scale) / draw;
        if (distribution == ONE_LONG_OUTLIER && (double)sequence.length >= outlier_start) {
            segment_length = outlier_length;
            outlier_start = total_length;
        }
        append_segment(&sequence, min64(1 + (int64_t)fmin(segment_length, total_length),
                                        length - sequence.length));
    }
    return sequence;
}
