/* Each token's id is its offset, so a sequence identifies the origin of its pairs. */
#include "tests/unit/data/fixtures.h"

#include "base/random.h"
#include "data/permutation.h"
#include "data/sampler.h"

#include <math.h>

constexpr int CASE_COUNT = 60;

typedef struct {
    int64_t token_count;
    int64_t *position;  /* of each token in its document */
    int64_t *remaining; /* tokens after it in its document */
    int32_t *mask;
    Dataset *dataset;
} Corpus;

static int64_t draw_integer(uint64_t seed, const char *name, int64_t index, int64_t bound) {
    return (int64_t)(random_bits(random_key(seed, name), (uint64_t)index) % (uint64_t)bound);
}

/* Lengths are log-normal, as in real text, with some of 0 and 1. The first has a target. */
static Corpus corpus_create(uint64_t seed, int64_t document_count, double median_length) {
    int64_t *offsets = NEW(int64_t, document_count + 1);
    for (int64_t i = 0; i < document_count; i++)
        offsets[i + 1] = offsets[i] + (i == 0 ? 2 : 0) +
                         (int64_t)(median_length * exp((double)random_normal(seed, (uint64_t)i)));
    int64_t token_count = offsets[document_count];
    Corpus corpus = {.token_count = token_count,
                     .position = NEW(int64_t, token_count),
                     .remaining = NEW(int64_t, token_count),
                     .mask = NEW(int32_t, token_count)};
    for (int64_t i = 0; i < document_count; i++)
        for (int64_t token = offsets[i]; token < offsets[i + 1]; token++) {
            corpus.position[token] = token - offsets[i];
            corpus.remaining[token] = offsets[i + 1] - 1 - token;
            corpus.mask[token] = token == 1 || draw_integer(seed, "mask", token, 4) > 0;
        }
    write_tokens(
        "t.h5",
        (TokenFile){.document_count = document_count, .offsets = offsets, .mask = corpus.mask});
    free(offsets);
    corpus.dataset = open_dataset("t.h5");
    return corpus;
}

static void corpus_free(Corpus *corpus) {
    dataset_close(corpus->dataset);
    free(corpus->position);
    free(corpus->remaining);
    free(corpus->mask);
}

/* The first four cases have several shuffle blocks. */
static Corpus make_case_corpus(uint64_t seed) {
    return corpus_create(seed, seed < 4 ? 2500 : 1 + draw_integer(seed, "documents", 0, 50), 6);
}

static LoaderOptions make_case_options(uint64_t seed) {
    return (LoaderOptions){.seq_len = seed < 4   ? 4
                                      : seed < 8 ? 1
                                                 : 1 + draw_integer(seed, "seq_len", 0, 40),
                           .packing = seed % 2 ? PACKING_SPLIT : PACKING_FIT,
                           .shuffle = seed / 2 % 2,
                           .seed = seed,
                           .epoch_count = 2};
}

static void check_sequence(const Corpus *corpus, LoaderOptions options,
                           const PackedSequence *sequence, int *visit_counts) {
    assert_true(sequence->length >= 1 && sequence->length <= options.seq_len);
    int64_t offset = 0;
    for (int64_t segment = 0; segment < sequence->segment_count; segment++) {
        int32_t first = sequence->tokens[offset], length = sequence->segment_lengths[segment];
        assert_true(length >= 1 && length <= corpus->remaining[first]);
        if (options.packing == PACKING_FIT) {
            assert_int_equal(corpus->position[first] % options.seq_len, 0);
            assert_int_equal(length, min64(options.seq_len, corpus->remaining[first]));
        } else if (segment + 1 < sequence->segment_count) {
            assert_int_equal(length, corpus->remaining[first]);
        }
        for (int32_t token = first; token < first + length; token++, offset++) {
            assert_int_equal(sequence->tokens[offset], token);
            assert_int_equal(sequence->targets[offset],
                             corpus->mask[token + 1] ? token + 1 : NO_TOKEN);
            visit_counts[token]++;
        }
    }
    assert_int_equal(offset, sequence->length);
}

static void test_epoch_yields_each_document_pair_once(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < CASE_COUNT; seed++) {
        Corpus corpus = make_case_corpus(seed);
        LoaderOptions options = make_case_options(seed);
        Loader *loader = loader_open(corpus.dataset, options);
        PackedSequence sequence = packed_sequence_create(options.seq_len);
        int *visit_counts = NEW(int, corpus.token_count);
        int64_t sequence_count = 0, expected_count = loader_count_remaining_sequences(loader);
        for (int64_t epoch = 0; epoch < options.epoch_count; epoch++) {
            for (; loader_get_state(loader).sources[0].position.epoch == epoch; sequence_count++) {
                assert_true(loader_read_next(loader, &sequence));
                check_sequence(&corpus, options, &sequence, visit_counts);
                if (options.packing == PACKING_SPLIT &&
                    loader_get_state(loader).sources[0].position.epoch == epoch)
                    assert_int_equal(sequence.length, options.seq_len);
            }
            for (int64_t token = 0; token < corpus.token_count; token++)
                assert_int_equal(visit_counts[token], corpus.remaining[token] ? epoch + 1 : 0);
        }
        assert_true(loader_is_done(loader));
        assert_false(loader_read_next(loader, &sequence));
        assert_int_equal(sequence.length + sequence.segment_count, 0);
        assert_int_equal(expected_count, sequence_count);
        free(visit_counts);
        packed_sequence_free(&sequence);
        loader_close(loader);
        corpus_free(&corpus);
    }
}

static void assert_same_next_sequence(Loader *a, Loader *b, int64_t seq_len) {
    PackedSequence first = packed_sequence_create(seq_len),
                   second = packed_sequence_create(seq_len);
    assert_int_equal(loader_read_next(a, &first), loader_read_next(b, &second));
    assert_memory_equal(first.tokens, second.tokens, seq_len * sizeof(int32_t));
    assert_memory_equal(first.segment_lengths, second.segment_lengths, seq_len * sizeof(int32_t));
    packed_sequence_free(&first);
    packed_sequence_free(&second);
}

static void test_seek_and_skip_match_sequential_reads(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < CASE_COUNT; seed++) {
        Corpus corpus = make_case_corpus(seed);
        LoaderOptions options = make_case_options(seed);
        Loader *reading_loader = loader_open(corpus.dataset, options);
        Loader *skipping_loader = loader_open(corpus.dataset, options);
        PackedSequence sequence = packed_sequence_create(options.seq_len);
        for (int64_t seek_index = 0; !loader_is_done(reading_loader); seek_index++) {
            for (int64_t i = draw_integer(seed, "gap", seek_index, seed < 4 ? 2000 : 20); i > 0;
                 i--)
                assert_int_equal(loader_read_next(reading_loader, &sequence),
                                 loader_read_next(skipping_loader, nullptr));
            Loader *seeking_loader = loader_open(corpus.dataset, options);
            loader_seek(seeking_loader, loader_get_state(skipping_loader));
            assert_same_next_sequence(reading_loader, seeking_loader, options.seq_len);
            loader_read_next(skipping_loader, nullptr);
            loader_close(seeking_loader);
        }
        assert_true(loader_is_done(skipping_loader));
        packed_sequence_free(&sequence);
        loader_close(skipping_loader);
        loader_close(reading_loader);
        corpus_free(&corpus);
    }
}

static void test_unshuffled_loader_keeps_segment_order(void **state) {
    (void)state;
    write_tokens("t.h5",
                 (TokenFile){.document_count = 4, .offsets = (int64_t[]){0, 4, 12, 19, 36}});
    Dataset *dataset = open_dataset("t.h5");
    Loader *loader = loader_open(dataset, (LoaderOptions){.seq_len = 16});
    PackedSequence sequence = packed_sequence_create(16);
    loader_read_next(loader, &sequence);
    assert_memory_equal(sequence.segment_lengths, ((int32_t[]){3, 7, 6}), 3 * sizeof(int32_t));
    loader_read_next(loader, &sequence);
    assert_int_equal(sequence.tokens[0], 19);
    packed_sequence_free(&sequence);
    loader_close(loader);
    dataset_close(dataset);
}

typedef struct {
    double segment_count, last_token;
} SequenceMeans;

static SequenceMeans compute_next_sequence_means(Loader *loader, PackedSequence *sequence,
                                                 int64_t count) {
    SequenceMeans means = {};
    for (int64_t i = 0; i < count; i++) {
        assert_true(loader_read_next(loader, sequence));
        means.segment_count += (double)sequence->segment_count / (double)count;
        means.last_token += sequence->tokens[sequence->length - 1] / (double)count;
    }
    return means;
}

static int64_t count_first_epoch_sequences(Dataset *dataset, LoaderOptions options) {
    options.epoch_count = 1;
    Loader *loader = loader_open(dataset, options);
    int64_t sequence_count = loader_count_remaining_sequences(loader);
    loader_close(loader);
    return sequence_count;
}

static void test_shuffle_yields_full_unbiased_sequences(void **state) {
    (void)state;
    constexpr int SEQ_LEN = 64;
    Corpus corpus = corpus_create(1, 12000, 24);
    PackedSequence sequence = packed_sequence_create(SEQ_LEN);
    for (Packing packing = PACKING_FIT; packing <= PACKING_SPLIT; packing++) {
        LoaderOptions options = {.seq_len = SEQ_LEN, .packing = packing, .shuffle = true};
        int64_t sequence_count = count_first_epoch_sequences(corpus.dataset, options);
        Loader *loader = loader_open(corpus.dataset, options);
        SequenceMeans early = compute_next_sequence_means(loader, &sequence, 1000);
        SequenceMeans rest = compute_next_sequence_means(loader, &sequence, sequence_count - 1000);
        SequenceMeans next_epoch = compute_next_sequence_means(loader, &sequence, 1000);
        assert_true(dataset_get_summary(corpus.dataset).pair_count >
                    0.99 * SEQ_LEN * sequence_count);
        assert_true(fabs(early.segment_count / rest.segment_count - 1) < 0.1);
        assert_true(fabs(early.last_token / rest.last_token - 1) < 0.1);
        assert_true(early.last_token != next_epoch.last_token);
        loader_close(loader);
    }
    packed_sequence_free(&sequence);
    corpus_free(&corpus);
}

static int compare_ranges(const void *left, const void *right) {
    return (int)(((const Range *)left)->first - ((const Range *)right)->first);
}

/* Each packing consumes two thirds of the remaining sequences, and the last consumes the rest. */
static void test_sampler_skips_consumed_pairs(void **state) {
    (void)state;
    constexpr int LAYOUT_COUNT = 3;
    for (uint64_t seed = 0; seed < CASE_COUNT; seed++) {
        Corpus corpus = make_case_corpus(seed);
        int *visit_counts = NEW(int, corpus.token_count);
        LoaderSource source = {.dataset = corpus.dataset};
        for (uint64_t layout = 0; layout < LAYOUT_COUNT; layout++) {
            LoaderOptions options = make_case_options(layout ? seed + 101 * layout : seed);
            options.epoch_count = 1;
            Sampler *sampler = sampler_open(&source, options);
            sampler_seek(sampler, (SamplerPosition){});
            int64_t sequence_count = sampler_count_remaining_sequences(sampler);
            bool is_last = layout == LAYOUT_COUNT - 1;
            for (int64_t i = 0; i < (is_last ? sequence_count : 2 * sequence_count / 3); i++) {
                SequenceSegments sequence = sampler_sample_sequence(sampler);
                for (int64_t segment = 0; segment < sequence.count; segment++)
                    for (int64_t pair = 0; pair < sequence.segments[segment].count; pair++)
                        visit_counts[sequence.segments[segment].first + pair]++;
                free(sequence.segments);
            }
            assert_int_equal(sampler_is_done(sampler), is_last);
            RangeList consumed = is_last ? (RangeList){} : sampler_list_consumed_pairs(sampler);
            for (int64_t i = 0; i < consumed.count; i++)
                range_list_append(&source.consumed_pairs, consumed.items[i]);
            if (source.consumed_pairs.items)
                qsort(source.consumed_pairs.items, (size_t)source.consumed_pairs.count,
                      sizeof(Range), compare_ranges);
            free(consumed.items);
            sampler_close(sampler);
        }
        for (int64_t token = 0; token < corpus.token_count; token++)
            assert_int_equal(visit_counts[token], corpus.remaining[token] > 0);
        free(source.consumed_pairs.items);
        free(visit_counts);
        corpus_free(&corpus);
    }
}

static uint64_t compute_fingerprint(Dataset *dataset, LoaderOptions options) {
    Loader *loader = loader_open(dataset, options);
    uint64_t result = loader_compute_fingerprint(loader);
    loader_close(loader);
    return result;
}

static void test_fingerprint_changes_only_with_sequences(void **state) {
    (void)state;
    write_tokens("a.h5", (TokenFile){.document_count = 3, .offsets = (int64_t[]){0, 4, 12, 19}});
    write_tokens("b.h5", (TokenFile){.document_count = 3, .offsets = (int64_t[]){0, 4, 11, 19}});
    Dataset *a = open_dataset("a.h5"), *b = open_dataset("b.h5");
    uint64_t baseline = compute_fingerprint(a, (LoaderOptions){.seq_len = 8});
    assert_true(baseline ==
                compute_fingerprint(a, (LoaderOptions){.seq_len = 8, .seed = 1, .epoch_count = 3}));
    assert_true(baseline != compute_fingerprint(b, (LoaderOptions){.seq_len = 8}));
    LoaderOptions others[] = {{.seq_len = 8},
                              {.seq_len = 9},
                              {.seq_len = 8, .packing = PACKING_SPLIT},
                              {.seq_len = 8, .shuffle = true},
                              {.seq_len = 8, .shuffle = true, .seed = 1}};
    for (int i = 0; i < COUNT_OF(others); i++)
        for (int j = 0; j < i; j++)
            assert_true(compute_fingerprint(a, others[i]) != compute_fingerprint(a, others[j]));
    dataset_close(a);
    dataset_close(b);
}

static void test_permute_index_is_uniform_bijection(void **state) {
    (void)state;
    constexpr int COUNT = 5;
    constexpr int KEY_COUNT = 5000;
    int histogram[COUNT][COUNT] = {{0}};
    for (uint64_t key = 0; key < KEY_COUNT; key++)
        for (int i = 0; i < COUNT; i++)
            histogram[i][permute_index(random_bits(0, key), COUNT, i)]++;
    for (int index = 0; index < COUNT; index++) {
        int total = 0;
        for (int i = 0; i < COUNT; i++) {
            assert_true(abs(histogram[i][index] - KEY_COUNT / COUNT) <
                        120); /* 4 standard deviations */
            total += histogram[i][index];
        }
        assert_int_equal(total, KEY_COUNT);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEMPORARY_DIRECTORY_TEST(test_epoch_yields_each_document_pair_once),
        TEMPORARY_DIRECTORY_TEST(test_seek_and_skip_match_sequential_reads),
        TEMPORARY_DIRECTORY_TEST(test_unshuffled_loader_keeps_segment_order),
        TEMPORARY_DIRECTORY_TEST(test_shuffle_yields_full_unbiased_sequences),
        TEMPORARY_DIRECTORY_TEST(test_sampler_skips_consumed_pairs),
        TEMPORARY_DIRECTORY_TEST(test_fingerprint_changes_only_with_sequences),
        cmocka_unit_test(test_permute_index_is_uniform_bijection),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
