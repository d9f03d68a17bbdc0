#include "tests/fuzz/datasets.h"

#include "data/dataset.h"

void reject_hdf5(Input input) {
    if (memmem(input.data, (size_t)input.bytes, "\x89HDF", 4))
        raise_input_error("the input has HDF5's signature");
}

void read_dataset(char *const *paths, int count) {
    Dataset *dataset = dataset_open("data.train", paths, count);
    DatasetSummary summary = dataset_get_summary(dataset);
    int64_t vocab_size = summary.vocab_size ? summary.vocab_size : INT32_MAX, pair_count = 0,
            end = 0;
    for (int64_t document = 0; document < summary.document_count; document++) {
        Range pairs = dataset_get_document_pairs(dataset, document);
        REQUIRE(pairs.first >= end && pairs.count <= summary.max_document_length);
        end = pairs.first + pairs.count;
        pair_count += pairs.count;
        if (pairs.count == 0)
            continue;
        REQUIRE(end < summary.token_count);
        int32_t *inputs = NEW(int32_t, pairs.count), *targets = NEW(int32_t, pairs.count);
        dataset_read(dataset, pairs, inputs, targets);
        for (int64_t i = 0; i < pairs.count; i++)
            REQUIRE(targets[i] >= 0 && targets[i] < vocab_size &&
                    (i == 0 || inputs[i] == targets[i - 1]));
        free(inputs);
        free(targets);
    }
    REQUIRE(pair_count == summary.pair_count);
    dataset_verify(dataset);
    dataset_close(dataset);
}
