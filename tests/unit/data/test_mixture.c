#include "tests/unit/data/fixtures.h"

#include "base/random.h"

#include <math.h>

constexpr int MAX_SOURCE_COUNT = 40;
constexpr int SEQUENCE_COUNT = 600;

static const LoaderOptions options = {.seq_len = 8, .shuffle = true, .seed = 3};

static int write_corpus(void **state) {
    int status = enter_temporary_directory(state);
    write_tokens("a.h5",
                 (TokenFile){.document_count = 4, .offsets = (int64_t[]){0, 5, 30, 33, 50}});
    return status;
}

static int find_source_index(const LoaderSource *mixture, int count, SequenceSegments sequence) {
    int source = 0;
    while (source < count - 1 && mixture[source].dataset != sequence.dataset)
        source++;
    return source;
}

static void test_mixture_stays_within_one_sequence_of_weights(void **state) {
    (void)state;
    LoaderSource mixture[MAX_SOURCE_COUNT] = {};
    for (int i = 0; i < MAX_SOURCE_COUNT; i++)
        mixture[i].dataset = open_dataset("a.h5");
    for (uint64_t trial = 0; trial < 200; trial++) {
        int count = 2 + (int)(trial % (MAX_SOURCE_COUNT - 1)),
            sampled_counts[MAX_SOURCE_COUNT] = {};
        double total_weight = 0;
        for (int i = 0; i < count; i++) {
            double uniform = random_uniform(trial, (uint64_t)i);
            /* Integer weights cause ties, and a high power makes a few weights dominate. */
            total_weight += mixture[i].weight = trial % 2 ? ceil(3 * uniform) : pow(uniform, 8);
        }
        Loader *loader = loader_open_mixture(mixture, count, options);
        for (int sequence_count = 1; sequence_count <= SEQUENCE_COUNT; sequence_count++) {
            SequenceSegments sequence = loader_sample_sequence(loader);
            sampled_counts[find_source_index(mixture, count, sequence)]++;
            free(sequence.segments);
            for (int i = 0; i < count; i++)
                assert_true(fabs(sampled_counts[i] -
                                 sequence_count * mixture[i].weight / total_weight) < 0.99);
        }
        loader_close(loader);
    }
    for (int i = 0; i < MAX_SOURCE_COUNT; i++)
        dataset_close(mixture[i].dataset);
}

static void assert_same_sequence(SequenceSegments a, SequenceSegments b) {
    assert_ptr_equal(a.dataset, b.dataset);
    assert_int_equal(a.count, b.count);
    assert_memory_equal(a.segments, b.segments, (size_t)a.count * sizeof(Range));
    free(b.segments);
}

static void test_mixture_keeps_source_order_after_seek(void **state) {
    (void)state;
    LoaderSource mixture[] = {{.dataset = open_dataset("a.h5"), .weight = 0.3},
                              {.dataset = open_dataset("a.h5"), .weight = 1}};
    Loader *single_loaders[] = {loader_open(mixture[0].dataset, options),
                                loader_open(mixture[1].dataset, options)};
    Loader *loader = loader_open_mixture(mixture, 2, options);
    for (int i = 0; i < 100; i++) {
        Loader *resumed = loader_open_mixture(mixture, 2, options);
        loader_seek(resumed, loader_get_state(loader));
        SequenceSegments sequence = loader_sample_sequence(loader);
        assert_same_sequence(sequence, loader_sample_sequence(resumed));
        assert_same_sequence(
            sequence,
            loader_sample_sequence(single_loaders[find_source_index(mixture, 2, sequence)]));
        free(sequence.segments);
        loader_close(resumed);
    }
    loader_close(loader);
    for (int i = 0; i < 2; i++) {
        loader_close(single_loaders[i]);
        dataset_close(mixture[i].dataset);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_mixture_stays_within_one_sequence_of_weights),
        cmocka_unit_test(test_mixture_keeps_source_order_after_seek),
    };
    return cmocka_run_group_tests(tests, write_corpus, leave_temporary_directory);
}
