/* The input is up to three files, between separators. It omits a header's unused fields, which
 * write_shard restores. A file that is not a shard goes through format detection, and may be read
 * as text. */
#include "tests/fuzz/harness.h"

#include "tests/fuzz/datasets.h"

#define SEPARATOR "<next>"

constexpr int USED_BYTES = 12;
constexpr int HEADER_BYTES = 1024;

static void add_shards(int32_t magic, int32_t version, int64_t token_bytes, int64_t delimiter) {
    const int64_t tokens[] = {7, delimiter, 1, 2, delimiter, delimiter, 3, delimiter};
    const int32_t header[] = {magic, version, COUNT_OF(tokens)};
    Input seed = {};
    for (int shard = 0; shard < 2; shard++) {
        input_append(&seed, header, sizeof header);
        for (int i = 0; i < COUNT_OF(tokens); i++)
            input_append(&seed, &tokens[(i + shard) % COUNT_OF(tokens)], token_bytes);
        add_seed(seed);
        input_append(&seed, SEPARATOR, sizeof SEPARATOR - 1);
    }
    free((char *)seed.data);
}

static void make_seeds(void) {
    add_shards(20240520, 1, 2, 50256);
    add_shards(20240801, 7, 4, 128000);
    add_seed(make_text_input("{\"text\": \"a\"}\nplain\nwords\n"));
}

static void write_shard(const char *path, Input content) {
    static const char unused[HEADER_BYTES - USED_BYTES];
    bool has_header = content.bytes >= USED_BYTES && memcmp(content.data + 2, "\x34\x01", 2) == 0;
    int64_t header_bytes = has_header ? USED_BYTES : content.bytes;
    Input file = {};
    input_append(&file, content.data, header_bytes);
    input_append(&file, unused, has_header ? sizeof unused : 0);
    input_append(&file, content.data + header_bytes, content.bytes - header_bytes);
    write_file(path, file);
    free((char *)file.data);
}

static void run_input(Input input) {
    char *paths[] = {"0.bin", "1.bin", "2.bin"};
    reject_hdf5(input);
    int count = 0;
    do
        write_shard(paths[count++], input_take_until(&input, SEPARATOR));
    while (input.bytes > 0 && count < COUNT_OF(paths));
    read_dataset(paths, count);
}

const Target TARGET = {
    .make_seeds = make_seeds,
    .run = run_input,
    .dictionary = (const char *const[]){SEPARATOR, "\x50\xc4", "\xf4\x01", "\"}\n{\"", nullptr}};
