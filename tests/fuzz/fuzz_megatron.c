/* The input is an index, a separator, and the tokens. */
#include "tests/fuzz/harness.h"

#include "data/file_format.h"
#include "tests/fuzz/datasets.h"

#define SEPARATOR "<bin>"

static void add_megatron_seed(uint8_t type, int64_t token_bytes) {
    static const int32_t lengths[] = {3, 1, 0, 4};
    static const int64_t first_sequences[] = {0, 2, 2, 4};
    const int64_t version = 1, counts[] = {COUNT_OF(lengths), COUNT_OF(first_sequences)};
    Input seed = {};
    input_append(&seed, MEGATRON_MAGIC, sizeof MEGATRON_MAGIC - 1);
    input_append(&seed, &version, sizeof version);
    input_append(&seed, &type, sizeof type);
    input_append(&seed, counts, sizeof counts);
    input_append(&seed, lengths, sizeof lengths);
    int64_t byte_offset = 0;
    for (int i = 0; i < COUNT_OF(lengths); byte_offset += lengths[i++] * token_bytes)
        input_append(&seed, &byte_offset, sizeof byte_offset);
    input_append(&seed, first_sequences, sizeof first_sequences);
    input_append(&seed, SEPARATOR, sizeof SEPARATOR - 1);
    for (int64_t token = 0; token < byte_offset / token_bytes; token++)
        input_append(&seed, &token, token_bytes);
    add_seed(seed);
    free((char *)seed.data);
}

static void make_seeds(void) {
    static const uint8_t widths[] = {[1] = 1, [2] = 1, [3] = 2, [4] = 4, [5] = 8, [8] = 2};
    for (int type = 0; type < COUNT_OF(widths); type++)
        if (widths[type])
            add_megatron_seed((uint8_t)type, widths[type]);
}

static void run_input(Input input) {
    write_file("corpus.idx", input_take_until(&input, SEPARATOR));
    reject_hdf5(input);
    write_file("corpus.bin", input);
    read_dataset((char *[]){"corpus"}, 1);
}

const Target TARGET = {.make_seeds = make_seeds, .run = run_input};
