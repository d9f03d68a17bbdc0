/* Under `packing`, an epoch's segments are permuted and partitioned into shuffle blocks. Each block
 * is packed independently, so a seek packs only one. Under `split`, an epoch is one block whose
 * sequences are computed directly. Stored positions depend on all of this, including the
 * constants. */
#include "data/sampler.h"

#include "base/bitset.h"
#include "base/heartbeat.h"
#include "base/random.h"
#include "data/best_fit.h"
#include "data/permutation.h"
#include "data/selection.h"

#include <math.h>

/* Each block wastes a few sequences of padding, so it should have many sequences. */
constexpr int BLOCK_SEQUENCES = 4096;
constexpr int MAX_BLOCK_SEGMENTS = 1 << 20;

/* Segments that estimate_sequence_count packs before it extrapolates. */
constexpr int ESTIMATE_SEGMENTS = 1 << 19;

typedef struct {
    int64_t epoch, index;
    Range *segments; /* null until the first block is packed */
    int32_t segment_count;
    int64_t pair_count;
    BestFitPacking packing;
} ShuffleBlock;

struct Sampler {
    Dataset *dataset;
    LoaderOptions options;
    uint64_t unit_key; /* of the permutation of units */
    PairSelection selection;
    PairSelection remainder; /* replaces `selection` in remainder_epoch */
    int64_t remainder_epoch;
    ShuffleBlock block;       /* the most recently packed */
    SamplerPosition position; /* always of an existing sequence */
};

constexpr int64_t NO_EPOCH = -1;

static const PairSelection *get_current_selection(const Sampler *sampler) {
    return sampler->position.epoch == sampler->remainder_epoch ? &sampler->remainder
                                                               : &sampler->selection;
}

static int64_t count_blocks(const PairSelection *selection) {
    if (selection->packing == PACKING_SPLIT)
        return selection->pair_count > 0;
    return max64(ceil_div(selection->pair_count / selection->seq_len, BLOCK_SEQUENCES),
                 ceil_div(selection->unit_count, MAX_BLOCK_SEGMENTS));
}

static int64_t count_split_sequences(const PairSelection *selection) {
    return ceil_div(selection->pair_count, selection->seq_len);
}

/* Entry `index` of the permutation of [0, count) that `key` and the epoch choose. */
static int64_t shuffle_index(const Sampler *sampler, uint64_t key, int64_t epoch, int64_t count,
                             int64_t index) {
    if (!sampler->options.shuffle)
        return index;
    return permute_index(random_bits(key, (uint64_t)epoch), count, index);
}

/* The unit at `index` of an epoch's permutation. */
static int64_t get_shuffled_unit(const Sampler *sampler, const PairSelection *selection,
                                 int64_t epoch, int64_t index) {
    return shuffle_index(sampler, sampler->unit_key, epoch, selection->unit_count, index);
}

static ShuffleBlock pack_block(const Sampler *sampler, const PairSelection *selection,
                               int64_t epoch, int64_t index) {
    int64_t block_count = count_blocks(selection);
    REQUIRE(block_count > 0);
    Range units = partition_range(selection->unit_count, block_count, index);
    ShuffleBlock block = {.epoch = epoch,
                          .index = index,
                          .segments = NEW(Range, units.count),
                          .segment_count = cast_to_int(units.count)};
    for (int64_t i = 0; i < units.count; i++) {
        int64_t unit = get_shuffled_unit(sampler, selection, epoch, units.first + i);
        Range segment = selection_get_unit_pairs(selection, unit);
        segment.count = min64(segment.count, sampler->options.seq_len);
        block.segments[i] = segment;
        block.pair_count += segment.count;
    }
    block.packing = pack_best_fit(block.segments, block.segment_count, sampler->options.seq_len);
    record_heartbeat();
    return block;
}

static void block_free(ShuffleBlock *block) {
    best_fit_packing_free(&block->packing);
    free(block->segments);
}

static const ShuffleBlock *get_current_block(Sampler *sampler) {
    ShuffleBlock *block = &sampler->block;
    SamplerPosition position = sampler->position;
    if (!block->segments || block->epoch != position.epoch || block->index != position.block) {
        block_free(block);
        *block =
            pack_block(sampler, get_current_selection(sampler), position.epoch, position.block);
    }
    return block;
}

/* Moves a position past the end of its block or epoch to the start of the next one. */
static void normalize_position(Sampler *sampler) {
    SamplerPosition *position = &sampler->position;
    const PairSelection *selection = get_current_selection(sampler);
    int64_t block_count = count_blocks(selection);
    if (position->block < block_count) {
        bool is_fit = selection->packing == PACKING_FIT;
        if (position->sequence >= (is_fit ? get_current_block(sampler)->packing.sequence_count
                                          : count_split_sequences(selection)))
            *position = (SamplerPosition){position->epoch, position->block + 1, 0};
    }
    if (position->block >= block_count)
        *position = (SamplerPosition){position->epoch + 1, 0, 0};
}

/* Sequences are shuffled too: in packing order, those with many short segments tend to be first. */
static int32_t get_first_segment(const Sampler *sampler, const ShuffleBlock *block,
                                 int64_t sequence) {
    uint64_t key =
        random_bits(random_key(sampler->options.seed, "order in a window"), (uint64_t)block->index);
    return block->packing
        .first[shuffle_index(sampler, key, block->epoch, block->packing.sequence_count, sequence)];
}

static RangeList sample_fit_sequence(Sampler *sampler) {
    const ShuffleBlock *block = get_current_block(sampler);
    RangeList segments = {};
    for (int32_t i = get_first_segment(sampler, block, sampler->position.sequence); i != NO_SEGMENT;
         i = block->packing.next[i])
        range_list_append(&segments, block->segments[i]);
    return segments;
}

/* Maps `sequence` to an index among the consecutive runs of seq_len pairs. The padded sequence
 * stays last. */
static int64_t get_split_sequence_index(const Sampler *sampler, int64_t sequence) {
    int64_t full_sequence_count =
        get_current_selection(sampler)->pair_count / sampler->options.seq_len;
    if (sequence >= full_sequence_count)
        return sequence;
    return shuffle_index(sampler, random_key(sampler->options.seed, "order of rows"),
                         sampler->position.epoch, full_sequence_count, sequence);
}

static RangeList sample_split_sequence(const Sampler *sampler) {
    const PairSelection *selection = get_current_selection(sampler);
    int64_t first =
        get_split_sequence_index(sampler, sampler->position.sequence) * selection->seq_len;
    int64_t length = min64(selection->seq_len, selection->pair_count - first);
    RangeList segments = {};
    for (int64_t filled_count = 0; filled_count < length;) {
        Range segment = selection_get_unit_pairs(selection, first + filled_count);
        segment.count = min64(segment.count, length - filled_count);
        range_list_append(&segments, segment);
        filled_count += segment.count;
    }
    return segments;
}

Sampler *sampler_open(const LoaderSource *source, LoaderOptions options) {
    REQUIRE(options.seq_len >= 1 && options.epoch_count >= 0);
    Sampler *sampler = NEW(Sampler, 1);
    *sampler = (Sampler){.dataset = source->dataset,
                         .options = options,
                         .unit_key = random_key(options.seed, "order of pieces"),
                         .selection = selection_create(source, options),
                         .remainder_epoch = NO_EPOCH};
    if (source->consumed_pairs.count > 0) {
        sampler->remainder =
            selection_create_remainder(&sampler->selection, source->consumed_pairs);
        sampler->remainder_epoch = source->consumed_epoch;
    }
    return sampler;
}

void sampler_check(const Sampler *sampler, const LoaderSource *source) {
    selection_check(&sampler->selection, source, sampler->options);
}

void sampler_close(Sampler *sampler) {
    block_free(&sampler->block);
    selection_free(&sampler->selection);
    selection_free(&sampler->remainder);
    free(sampler);
}

SequenceSegments sampler_sample_sequence(Sampler *sampler) {
    if (sampler_is_done(sampler))
        return (SequenceSegments){.dataset = sampler->dataset};
    RangeList segments = sampler->selection.packing == PACKING_FIT ? sample_fit_sequence(sampler)
                                                                   : sample_split_sequence(sampler);
    sampler->position.sequence++;
    normalize_position(sampler);
    return (SequenceSegments){sampler->dataset, segments.items, segments.count};
}

bool sampler_is_done(const Sampler *sampler) {
    return sampler->options.epoch_count > 0 &&
           sampler->position.epoch >= sampler->options.epoch_count;
}

SamplerPosition sampler_get_position(const Sampler *sampler) { return sampler->position; }

void sampler_seek(Sampler *sampler, SamplerPosition position) {
    REQUIRE(position.epoch >= 0 && position.block >= 0 && position.sequence >= 0);
    sampler->position = position;
    normalize_position(sampler);
}

/* Returns a bitset of the units before the position. Packs only the position's block. */
static uint8_t *mark_consumed_fit_units(Sampler *sampler) {
    const PairSelection *selection = get_current_selection(sampler);
    SamplerPosition position = sampler->position;
    uint8_t *units = bitset_create(selection->unit_count);
    int64_t first =
        partition_range(selection->unit_count, count_blocks(selection), position.block).first;
    for (int64_t i = 0; i < first; i++) {
        bitset_add(units, get_shuffled_unit(sampler, selection, position.epoch, i));
        if (i % MAX_BLOCK_SEGMENTS == 0)
            record_heartbeat();
    }
    const ShuffleBlock *block = get_current_block(sampler);
    for (int64_t sequence = 0; sequence < position.sequence; sequence++)
        for (int32_t i = get_first_segment(sampler, block, sequence); i != NO_SEGMENT;
             i = block->packing.next[i])
            bitset_add(units, get_shuffled_unit(sampler, selection, position.epoch, first + i));
    return units;
}

/* Returns a bitset over the values of get_split_sequence_index. */
static uint8_t *mark_consumed_split_sequences(const Sampler *sampler) {
    uint8_t *sequences = bitset_create(count_split_sequences(get_current_selection(sampler)));
    for (int64_t sequence = 0; sequence < sampler->position.sequence; sequence++) {
        bitset_add(sequences, get_split_sequence_index(sampler, sequence));
        if (sequence % MAX_BLOCK_SEGMENTS == 0)
            record_heartbeat();
    }
    return sequences;
}

RangeList sampler_list_consumed_pairs(Sampler *sampler) {
    const PairSelection *selection = get_current_selection(sampler);
    bool is_fit = selection->packing == PACKING_FIT;
    uint8_t *marks =
        is_fit ? mark_consumed_fit_units(sampler) : mark_consumed_split_sequences(sampler);
    RangeList consumed = {};
    /* Each bit covers seq_len offsets. Under `packing`, every item starts at a new bit. */
    int64_t offset = 0, seq_len = selection->seq_len;
    for (int64_t item = 0; item < selection->item_count; item++) {
        Range pairs = selection_get_item_pairs(selection, item), run = {pairs.first, 0};
        while (get_range_end(run) < get_range_end(pairs)) {
            int64_t count =
                min64(get_range_end(pairs) - get_range_end(run), seq_len - offset % seq_len);
            if (bitset_has(marks, offset / seq_len)) {
                run.count += count;
            } else {
                range_list_append(&consumed, run);
                run = (Range){get_range_end(run) + count, 0};
            }
            offset += is_fit ? seq_len : count;
        }
        range_list_append(&consumed, run);
    }
    free(marks);
    return consumed;
}

/* Estimates the sequences in `epoch_count` complete epochs. */
static int64_t estimate_sequence_count(const Sampler *sampler, int64_t epoch_count) {
    const PairSelection *selection = &sampler->selection;
    double total_count = (double)epoch_count * (double)count_split_sequences(selection);
    if (selection->packing == PACKING_FIT && epoch_count > 0) {
        /* Epochs whose blocks have the same segments have the same sequence count. */
        int64_t block_count = count_blocks(selection);
        int64_t distinct_epoch_count =
            sampler->options.shuffle && block_count > 1 ? epoch_count : 1;
        int64_t sequence_count = 0, pair_count = 0, segment_count = 0;
        for (int64_t i = 0;
             i / block_count < distinct_epoch_count && segment_count < ESTIMATE_SEGMENTS; i++) {
            ShuffleBlock block = pack_block(sampler, selection, i / block_count, i % block_count);
            sequence_count += block.packing.sequence_count;
            pair_count += block.pair_count;
            segment_count += block.segment_count;
            block_free(&block);
        }
        total_count = (double)epoch_count * (double)selection->pair_count / (double)pair_count *
                      (double)sequence_count;
    }
    return llround(fmin(total_count, 0x1p62));
}

int64_t sampler_count_remaining_sequences(Sampler *sampler) {
    /* A position does not record how many sequences precede it, so the rest of a started epoch is
     * counted by iteration. */
    SamplerPosition position = sampler->position;
    bool is_epoch_started =
        position.block > 0 || position.sequence > 0 || position.epoch == sampler->remainder_epoch;
    int64_t sequence_count = 0;
    for (; is_epoch_started && sampler->position.epoch == position.epoch; sequence_count++) {
        sampler->position.sequence++;
        normalize_position(sampler);
    }
    sequence_count +=
        estimate_sequence_count(sampler, sampler->options.epoch_count - sampler->position.epoch);
    sampler_seek(sampler, position);
    return sequence_count;
}

SourceSummary sampler_get_summary(const Sampler *sampler) {
    const PairSelection *selection = &sampler->selection;
    return (SourceSummary){selection->pair_count, selection->packing, selection->overlong};
}

uint64_t sampler_compute_fingerprint(const Sampler *sampler) {
    LoaderOptions options = sampler->options;
    uint64_t hash = options.shuffle ? random_key(options.seed, "shuffled") : 0;
    hash = random_bits(random_bits(hash, sampler->selection.packing), (uint64_t)options.seq_len);
    return selection_hash_lengths(&sampler->selection, hash);
}
