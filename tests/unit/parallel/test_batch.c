#include "base/heap.h"
#include "parallel/context/batch.h"
#include "tests/unit/parallel/sequences.h"
#include "tests/unit/testing.h"

static Device *open_cpu(void) {
    return device_open(
        (DeviceRequest){.kind = DEVICE_CPU, .thread_count = 1, .local_rank_count = 1});
}

static Batch build_batch(Device *device, BatchShape shape, const PackedSequence *sequences,
                         int ring_size, int ring_rank) {
    Mesh mesh = {.tp = 1, .cp = ring_size, .pp = 1, .dp = 1, .ulysses = 1};
    shape.cost = (CostModel){.key_cost = 3};
    Batch batch = batch_create(device, make_batch_shape(mesh, ring_rank, shape));
    batch_build(&batch, sequences);
    return batch;
}

static const int32_t *get_step_slice(const Batch *batch, Tensor all_steps, int step) {
    return slice_tensor(all_steps, batch->shape.ring_size, step).data;
}

/* The token in a row of a block: its sequence, and its index there, which is also its id. */
typedef struct {
    int32_t sequence_index, index;
} TokenLocation;

static TokenLocation locate_token(const Batch *batch, int64_t i) {
    return (TokenLocation){((const int32_t *)batch->host.rows.data)[i],
                           ((const int32_t *)batch->host.ids.data)[i]};
}

static int32_t find_segment_start(const PackedSequence *sequence, int32_t index) {
    int32_t start = 0;
    for (const int32_t *segment_length = sequence->segment_lengths;
         start + *segment_length <= index; segment_length++)
        start += *segment_length;
    return start;
}

static bool is_visible(const PackedSequence *sequences, MaskRule mask, TokenLocation query,
                       TokenLocation key) {
    return query.sequence_index >= 0 && query.sequence_index == key.sequence_index &&
           key.index <= query.index &&
           (mask.window == 0 || query.index - key.index < mask.window) &&
           (!mask.documents ||
            key.index >= find_segment_start(&sequences[query.sequence_index], query.index));
}

/* Returns the number of non-padding tokens. */
static int64_t check_tokens(const Batch *batch, const PackedSequence *sequences,
                            bool *is_assigned) {
    const int32_t *positions = batch->host.positions.data, *targets = batch->host.targets.data;
    int64_t token_count = 0, previous = -1;
    for (; token_count < batch->shape.block && locate_token(batch, token_count).sequence_index >= 0;
         token_count++) {
        TokenLocation location = locate_token(batch, token_count);
        int64_t flat_index = location.sequence_index * batch->shape.seq_len + location.index;
        assert_true(flat_index > previous && !is_assigned[flat_index]);
        is_assigned[flat_index] = true;
        previous = flat_index;
        int32_t position_offset =
            batch->shape.mask.documents
                ? find_segment_start(&sequences[location.sequence_index], location.index)
                : 0;
        assert_int_equal(positions[token_count], location.index - position_offset);
        assert_int_equal(targets[token_count], location.index + 1);
    }
    for (int64_t i = token_count; i < batch->shape.block; i++)
        assert_true(locate_token(batch, i).index == NO_TOKEN && targets[i] == NO_TOKEN);
    return token_count;
}

/* Checks one ring step's key_ranges and the sender's send_indices against the mask. Returns the
 * unmasked pair count. */
static int64_t check_ring_step(const Batch *batches, const PackedSequence *sequences,
                               int64_t window, int ring_rank, int step) {
    const BatchShape *shape = &batches[ring_rank].shape;
    MaskRule mask = {shape->mask.documents, window};
    int plan_index = find_ring_plan(shape, window);
    assert_true(plan_index >= 0);
    const Batch *receiver = &batches[ring_rank],
                *sender = &batches[receiver->ring_plans[plan_index].steps[step].source_rank];
    assert_int_equal(sender->ring_plans[plan_index].steps[step].destination_rank, ring_rank);
    assert_int_equal(sender->ring_plans[plan_index].steps[step].send_count,
                     receiver->ring_plans[plan_index].steps[step].recv_count);
    const int32_t *send_indices = get_step_slice(
        sender, get_ring_arrays(sender->host.rings, shape, plan_index).send_indices, step);
    const int32_t *key_ranges = get_step_slice(
        receiver, get_ring_arrays(receiver->host.rings, shape, plan_index).key_ranges, step);
    int64_t block = receiver->shape.block,
            count = receiver->ring_plans[plan_index].steps[step].recv_count, next = 0, pairs = 0;
    for (int64_t key = 0; key < block; key++) {
        bool is_sent = next < count && send_indices[next] == key, is_attended = false,
             is_correct = true;
        for (int64_t query = 0; query < block; query++) {
            bool is_unmasked = is_visible(sequences, mask, locate_token(receiver, query),
                                          locate_token(sender, key));
            is_correct &= is_unmasked == (is_sent && key_ranges[2 * query] <= next &&
                                          next < key_ranges[2 * query + 1]);
            is_attended |= is_unmasked;
            pairs += is_unmasked;
        }
        assert_true(is_correct && is_sent == is_attended);
        next += is_sent;
    }
    assert_int_equal(next, count);
    for (int64_t i = 0; i < 2 * block; i++)
        assert_in_range(key_ranges[i], i < 2 ? 0 : key_ranges[i - 2],
                        i % 2 ? count : key_ranges[i + 1]);
    return pairs;
}

static void check_plans(Device *device, BatchShape shape, const PackedSequence *sequences,
                        int ring_size) {
    Batch *batches = NEW(Batch, ring_size);
    for (int ring_rank = 0; ring_rank < ring_size; ring_rank++)
        batches[ring_rank] = build_batch(device, shape, sequences, ring_size, ring_rank);
    bool *is_assigned = NEW(bool, shape.sequence_count * shape.seq_len);
    BatchCounts counts = {};
    for (int ring_rank = 0; ring_rank < ring_size; ring_rank++) {
        counts.tokens += check_tokens(&batches[ring_rank], sequences, is_assigned);
        int64_t pairs = 0;
        for (int step = 0; step < ring_size; step++) {
            pairs += check_ring_step(batches, sequences, shape.mask.window, ring_rank, step);
            for (int i = 0; i < shape.narrower_window_count; i++)
                check_ring_step(batches, sequences, shape.narrower_windows[i], ring_rank, step);
            counts.sent_keys +=
                step > 0 ? batches[ring_rank].ring_plans[0].steps[step].recv_count : 0;
        }
        counts.pairs += pairs;
        counts.max_rank_pairs = max64(counts.max_rank_pairs, pairs);
    }
    for (int64_t i = 0; i < shape.sequence_count; i++)
        counts.targets += sequences[i].length;
    assert_int_equal(counts.tokens, counts.targets);
    for (int ring_rank = 0; ring_rank < ring_size; ring_rank++) {
        assert_memory_equal(&batches[ring_rank].counts, &counts, sizeof counts);
        batch_free(device, &batches[ring_rank]);
    }
    free(is_assigned);
    free(batches);
}

TEST(kv_exchange_sends_exactly_the_unmasked_keys) {
    Device *device = open_cpu();
    for (int seed = 0; seed < 300; seed++) {
        BatchShape shape = {.sequence_count = 1 + seed % 3,
                            .seq_len = 1 + seed % 61,
                            .mask = {seed % 4 > 0, seed % 11 < 5 ? 0 : seed % 13}};
        PackedSequence sequences[3];
        for (int i = 0; i < shape.sequence_count; i++)
            sequences[i] = make_random_sequence((Distribution)((seed + i) % DISTRIBUTION_COUNT),
                                                i == 1 ? seed % shape.seq_len / 2 : shape.seq_len,
                                                (uint64_t)seed);
        for (int kind = LAYOUT_AUTO; kind <= LAYOUT_BALANCED; kind++) {
            shape.layout = (LayoutKind)kind;
            check_plans(device, shape, sequences, 1 + seed % 7);
        }
        for (int i = 0; i < shape.sequence_count; i++)
            packed_sequence_free(&sequences[i]);
    }
    device_close(device);
}

TEST(batch_builds_one_ring_plan_per_distinct_window) {
    BatchShape shape = {
        .sequence_count = 1, .seq_len = 29, .mask = {.documents = true, .window = 3}};
    add_batch_window(&shape, 0);
    add_batch_window(&shape, 3);
    assert_int_equal(get_ring_plan_count(&shape), 2);
    assert_int_equal(shape.mask.window, 0);
    assert_int_equal(find_ring_plan(&shape, 3), 1);

    Device *device = open_cpu();
    PackedSequence sequence = make_sequence_from_segments((const int32_t[]){4, 19, 6}, 3);
    for (int kind = LAYOUT_AUTO; kind <= LAYOUT_BALANCED; kind++) {
        shape.layout = (LayoutKind)kind;
        check_plans(device, shape, &sequence, 3);
    }
    packed_sequence_free(&sequence);
    device_close(device);
}

static void check_zigzag(const PackedSequence *sequence, int ring_rank, bool checks_positions,
                         const int32_t *expected) {
    Device *device = open_cpu();
    BatchShape shape = {.sequence_count = 1,
                        .seq_len = sequence->length,
                        .mask.documents = true,
                        .layout = LAYOUT_ZIGZAG};
    Batch batch = build_batch(device, shape, sequence, 2, ring_rank);
    Tensor actual = checks_positions ? batch.host.positions : batch.host.targets;
    assert_memory_equal(actual.data, expected, (size_t)get_tensor_bytes(actual));
    batch_free(device, &batch);
    device_close(device);
}

TEST(positions_are_independent_of_the_partition) {
    PackedSequence sequence = make_sequence_from_segments((const int32_t[]){3, 7, 6}, 3);
    check_zigzag(&sequence, 0, true, (const int32_t[]){0, 1, 2, 0, 2, 3, 4, 5});
    check_zigzag(&sequence, 1, true, (const int32_t[]){1, 2, 3, 4, 5, 6, 0, 1});
    packed_sequence_free(&sequence);
}

TEST(targets_are_shifted_before_partitioning) {
    PackedSequence sequence = make_sequence_from_segments((const int32_t[]){11}, 1);
    check_zigzag(&sequence, 0, false, (const int32_t[]){1, 2, 3, 10, 11, NO_TOKEN});
    check_zigzag(&sequence, 1, false, (const int32_t[]){4, 5, 6, 7, 8, 9});
    packed_sequence_free(&sequence);
}

TEST(plan_for_a_million_tokens_does_not_overflow) {
    const int64_t length = 1 << 20;
    Device *device = open_cpu();
    PackedSequence sequence = make_random_sequence(ONE_DOCUMENT, length, 0);
    for (int kind = LAYOUT_AUTO; kind <= LAYOUT_BALANCED; kind++) {
        BatchShape shape = {.sequence_count = 1, .seq_len = length, .layout = (LayoutKind)kind};
        Batch batch = build_batch(device, shape, &sequence, 64, 63);
        assert_int_equal(batch.counts.pairs, length * (length + 1) / 2);
        const int32_t *key_ranges = batch.host.rings.key_ranges.data, *ids = batch.host.ids.data;
        int64_t last = batch.shape.block - 1, key_count = 0;
        for (int64_t step = 0; step < 64; step++)
            key_count += key_ranges[2 * (step * batch.shape.block + last) + 1];
        assert_int_equal(key_count, ids[last] + 1);
        batch_free(device, &batch);
    }
    packed_sequence_free(&sequence);
    device_close(device);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kv_exchange_sends_exactly_the_unmasked_keys),
        cmocka_unit_test(batch_builds_one_ring_plan_per_distinct_window),
        cmocka_unit_test(positions_are_independent_of_the_partition),
        cmocka_unit_test(targets_are_shifted_before_partitioning),
        cmocka_unit_test(plan_for_a_million_tokens_does_not_overflow),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
