#include "planner/step_sample.h"

#include "base/heap.h"
#include "base/random.h"
#include "engine/prefetcher.h"
#include "parallel/micro_batches.h"

#include <math.h>

/* Steps are sampled until they contain this many sequences, up to MAX_SAMPLED_STEPS. */
constexpr int TARGET_SEQUENCE_COUNT = 32;

static int64_t get_sequence_length(SequenceSegments sequence) {
    int64_t length = 0;
    for (int64_t i = 0; i < sequence.count; i++)
        length += sequence.segments[i].count;
    return length;
}

static int64_t count_stored_sequences(const StepSample *sample) {
    return sample->has_data ? sample->step_count * sample->sequence_count : 1;
}

static void sample_steps(StepSample *sample, const Config *config, Loader *loader) {
    int64_t requested_step_count =
        min64(MAX_SAMPLED_STEPS, ceil_div(TARGET_SEQUENCE_COUNT, sample->sequence_count));
    sample->sources = NEW(SequenceSegments, requested_step_count * sample->sequence_count);
    for (int64_t step = 1; sample->step_count < requested_step_count; step++) {
        bool has_ended =
            loader_is_done(loader) || (config->train.steps && step > config->train.steps);
        if (has_ended && sample->step_count > 0)
            break;
        bool is_skipped = !has_ended && is_step_skipped(config, step);
        for (int64_t i = 0; i < sample->sequence_count; i++)
            if (is_skipped)
                loader_read_next(loader, nullptr);
            else
                sample->sources[sample->step_count * sample->sequence_count + i] =
                    loader_sample_sequence(loader);
        sample->step_count += !is_skipped;
    }
}

StepSample step_sample_create(const Config *config, Loader *loader) {
    StepSample sample = {.sequence_count = config->train.rows, .has_data = loader != nullptr};
    if (loader) {
        sample_steps(&sample, config, loader);
    } else {
        sample.step_count = 1;
        sample.sources = NEW(SequenceSegments, 1);
        *sample.sources = (SequenceSegments){.segments = NEW(Range, 1), .count = 1};
        sample.sources->segments->count = config->data.seq_len;
    }
    MaskRule mask = {config->data.document_mask, config->model.shape.window};
    for (int64_t i = 0; i < count_stored_sequences(&sample); i++) {
        sample.tokens += (double)get_sequence_length(sample.sources[i]);
        sample.pairs += (double)count_attention_pairs(sample.sources[i], mask);
    }
    sample.tokens =
        sample.tokens * (double)sample.sequence_count / (double)count_stored_sequences(&sample);
    sample.pairs =
        sample.pairs * (double)sample.sequence_count / (double)count_stored_sequences(&sample);
    return sample;
}

void step_sample_free(StepSample *sample) {
    for (int64_t i = 0; i < count_stored_sequences(sample); i++)
        free(sample->sources[i].segments);
    free(sample->sources);
    for (MicroBatchProfile *profile = sample->profiles, *previous = nullptr; profile;
         profile = previous) {
        previous = profile->previous;
        load_matrix_free(&profile->load);
        free(profile->ring_schedule.sources);
        free(profile);
    }
}

/* Partitioning is linear in seq_len, and the ring schedule search is polynomial in ring_size. */
static double estimate_profile_cost(BatchShape shape) {
    double ring_size = shape.ring_size,
           schedule_cost = fmin(pow(ring_size, 5), 0x1p20) / 4 + pow(ring_size, 3) / 20;
    return (double)shape.sequence_count *
           (shape.ring_size > 1 ? (double)shape.seq_len + schedule_cost : 20);
}

static SequenceSegments get_sequence(const MicroBatchAssignment *assignment, int64_t index) {
    const StepSample *sample = assignment->sample;
    return index < sample->sequence_count ? assignment->sources[sample->has_data ? index : 0]
                                          : (SequenceSegments){};
}

MicroBatchAssignment assign_micro_batches_of_step(StepSample *sample, int step, BatchShape shape,
                                                  int64_t count, double search_budget) {
    MicroBatchAssignment assignment = {.sample = sample,
                                       .shape = shape,
                                       .sources = sample->sources + step * sample->sequence_count,
                                       .work = NEW(int64_t, count * shape.sequence_count),
                                       .count = count,
                                       .stride = 1};
    for (int64_t i = 0; i < sample->sequence_count; i++)
        assignment.work[i] = count_attention_pairs(get_sequence(&assignment, i), shape.mask);
    assignment.sequence_indices =
        assign_micro_batches(assignment.work, count, shape.sequence_count);
    /* Independent of `count`, so that meshes with different dp reuse the same profiles. */
    double nonempty_count = (double)ceil_div(sample->sequence_count, shape.sequence_count);
    if (sample->has_data)
        assignment.stride =
            (int64_t)ceil(nonempty_count / fmax(1, search_budget / estimate_profile_cost(shape)));
    return assignment;
}

void assignment_free(MicroBatchAssignment *assignment) {
    free(assignment->work);
    free(assignment->sequence_indices);
}

static const int64_t *get_sequence_indices(const MicroBatchAssignment *assignment, int64_t index) {
    return assignment->sequence_indices + index * assignment->shape.sequence_count;
}

static void add_sequence_load(AttentionLoadMatrix load, SequenceSegments source, BatchShape shape) {
    PackedSequence sequence = {.length = get_sequence_length(source),
                               .segment_count = source.count};
    if (shape.ring_size == 1) {
        AttentionLoad local_load = {count_attention_pairs(source, shape.mask), sequence.length,
                                    sequence.length};
        load_matrix_add(load, (AttentionLoadMatrix){1, &local_load});
        return;
    }
    sequence.segment_lengths = NEW(int32_t, source.count);
    for (int64_t i = 0; i < source.count; i++)
        sequence.segment_lengths[i] = cast_to_int(source.segments[i].count);
    SequenceMask mask = mask_create(&sequence, shape.mask);
    TokenPartition layout = partition_tokens(shape.layout, &mask, shape.ring_size, shape.cost);
    load_matrix_add(load, layout.load);
    layout_free(&layout);
    mask_free(&mask);
    free(sequence.segment_lengths);
}

static MicroBatchProfile make_profile(const MicroBatchAssignment *assignment, int64_t index) {
    BatchShape shape = assignment->shape;
    MicroBatchProfile profile = {.load = load_matrix_create(shape.ring_size)};
    for (int64_t i = 0; i < shape.sequence_count; i++) {
        SequenceSegments source =
            get_sequence(assignment, get_sequence_indices(assignment, index)[i]);
        add_sequence_load(profile.load, source, shape);
        profile.tokens += get_sequence_length(source);
    }
    profile.ring_schedule = make_ring_schedule(shape.cost, profile.load);
    profile.totals = load_matrix_sum(profile.load);
    double max_cost = 0;
    for (int ring_rank = 0; ring_rank < shape.ring_size; ring_rank++) {
        double rank_cost = 0;
        for (int ring_step = 0; ring_step < shape.ring_size; ring_step++)
            rank_cost += compute_attention_cost(profile_get_load(&profile, ring_rank, ring_step));
        if (rank_cost > max_cost)
            profile.busiest_rank = ring_rank;
        max_cost = fmax(max_cost, rank_cost);
    }
    /* Transfers cost nothing here, because the simulated transport times them. */
    CostModel free_transfer_model = {.is_all_gather = shape.cost.is_all_gather};
    double time =
        compute_exchange_time(free_transfer_model, profile.load, profile.ring_schedule.sources)
            .time;
    profile.wait_fraction = max_cost > 0 ? fmax(0, time / max_cost - 1) : 0;
    return profile;
}

static uint64_t compute_cache_key(const MicroBatchAssignment *assignment, int64_t index) {
    BatchShape shape = assignment->shape;
    uint64_t key = random_bits((uint64_t)shape.ring_size, shape.layout);
    key = random_bits(key,
                      2 * (uint64_t)llround(shape.cost.key_cost * 1024) + shape.cost.is_all_gather);
    for (int64_t i = 0; i < shape.sequence_count; i++) {
        SequenceSegments sequence =
            get_sequence(assignment, get_sequence_indices(assignment, index)[i]);
        key = random_bits(key, (uint64_t)sequence.count);
        for (int64_t segment = 0; segment < sequence.count; segment++)
            key = random_bits(key, (uint64_t)sequence.segments[segment].count);
    }
    return key;
}

double assignment_count_pairs(const MicroBatchAssignment *assignment, int64_t index) {
    double pairs = 0;
    for (int64_t i = 0; i < assignment->shape.sequence_count; i++)
        pairs += (double)assignment->work[get_sequence_indices(assignment, index)[i]];
    return pairs;
}

const MicroBatchProfile *assignment_get_profile(const MicroBatchAssignment *assignment,
                                                int64_t index) {
    /* Micro-batches are sorted by work, so adjacent ones are similar. */
    index -= assignment_count_pairs(assignment, index) > 0 ? index % assignment->stride : 0;
    StepSample *sample = assignment->sample;
    uint64_t key = compute_cache_key(assignment, index);
    MicroBatchProfile *profile = sample->profiles;
    while (profile && profile->key != key)
        profile = profile->previous;
    if (!profile) {
        profile = NEW(MicroBatchProfile, 1);
        *profile = make_profile(assignment, index);
        profile->key = key;
        profile->previous = sample->profiles;
        sample->profiles = profile;
        sample->search_cost += estimate_profile_cost(assignment->shape);
    }
    return profile;
}

static int get_source_rank(const MicroBatchProfile *profile, int query_rank, int ring_step) {
    return profile->ring_schedule
        .sources[(int64_t)ring_step * profile->load.rank_count + query_rank];
}

AttentionLoad profile_get_load(const MicroBatchProfile *profile, int ring_rank, int ring_step) {
    return *load_matrix_get(profile->load, ring_rank,
                            get_source_rank(profile, ring_rank, ring_step));
}

void profile_count_ring_steps(RingStep *ring_steps, const MicroBatchProfile *profile, int ring_rank,
                              BatchShape shape) {
    int shift = shape.ring_size + shape.ring_rank - ring_rank;
    for (int ring_step = 0; ring_step < shape.ring_size; ring_step++) {
        int query_rank = 0;
        while (get_source_rank(profile, query_rank, ring_step) != ring_rank)
            query_rank++;
        ring_steps[ring_step] =
            (RingStep){.source_rank = (get_source_rank(profile, ring_rank, ring_step) + shift) %
                                      shape.ring_size,
                       .destination_rank = (query_rank + shift) % shape.ring_size,
                       .recv_count = profile_get_load(profile, ring_rank, ring_step).key_count,
                       .send_count = profile_get_load(profile, query_rank, ring_step).key_count};
    }
}
