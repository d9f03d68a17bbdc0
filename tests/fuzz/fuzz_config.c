/* The input has three parts, separated by form feeds: a config, the file base.yaml that it may
 * extend, and overrides, one per line. An accepted config must round-trip through format_config. */
#include "tests/fuzz/harness.h"

#include "base/escape.h"
#include "base/strings.h"
#include "options/resolve.h"

constexpr int MAX_OVERRIDES = 8;

#define SHAPE "model: {layers: 2, dim: 32, heads: 4, ffn_dim: 48, vocab: 67}\n"

static void make_seeds(void) {
    static const char *const seeds[] = {
        SHAPE,
        "extends: base.yaml\ndata:\n  train: &a [a.h5, 'b c']\n  valid: {x: *a, y: \"\\e\\n\"}\n"
        "run: {dir: 'runs/{optimizer.lr}{{', allow_changes: [optimizer]}\n\f" SHAPE
        "train: {epochs: 2}\n\ftrain.steps=1e3\ndata.valid.y=null\nmodel.kv_heads=2",
        "\xef\xbb\xbf---\r\n" SHAPE "data:\r\n  skip_steps: [1, 2_0]\r\n  train:\r\n"
        "    - {path: [a, ~/b], weight: 3}\r\n    - path: !!str c\r\n      weight: 0.5\r\n...\r\n",
        SHAPE "model.moe: {experts: 4, top_k: 2, dense_layers: 1, score: sigmoid}\n"
              "model.rope: {scaling: yarn, factor: 4, original_length: 64}\ntrain.carry: [step]\n"
              "\f\fparallel={cp: 2, cp_method: ulysses, dp: auto}\noptimizer=null"};
    for (int i = 0; i < COUNT_OF(seeds); i++)
        add_seed(make_text_input(seeds[i]));

    write_file("config.yaml", make_text_input(SHAPE));
    Config config = config_load("config.yaml", nullptr, 0);
    char *full_config = format_config(&config);
    add_seed(make_text_input(full_config));
    free(full_config);
    config_free(&config);

    Input utf16 = {};
    input_append(&utf16, "\xff\xfe", 2);
    for (const char *cursor = SHAPE; *cursor; cursor++)
        input_append(&utf16, (char[]){*cursor, 0}, 2);
    add_seed(utf16);
    free((char *)utf16.data);
}

static void check_round_trip(void *text) {
    REQUIRE(is_utf8(text) && !strpbrk(text, "\r\033"));
    Config config = config_parse(text, "the saved config");
    char *formatted = format_config(&config);
    REQUIRE(strcmp(formatted, text) == 0);
    free(formatted);
    config_free(&config);
}

static void run_input(Input input) {
    write_file("config.yaml", input_take_until(&input, "\f"));
    write_file("base.yaml", input_take_until(&input, "\f"));
    char *overrides[MAX_OVERRIDES];
    int count = 0;
    while (input.bytes > 0 && count < MAX_OVERRIDES) {
        Input line = input_take_until(&input, "\n");
        overrides[count++] = format_string("%.*s", (int)line.bytes, line.data);
    }
    Config config = config_load("config.yaml", overrides, count);
    char *text = format_config(&config);
    require_accepted(check_round_trip, text);
    config_resolve(&config, (DatasetSummary){});
    free(text);
    config_free(&config);
    while (count > 0)
        free(overrides[--count]);
}

const Target TARGET = {.make_seeds = make_seeds,
                       .run = run_input,
                       .mutation_count = 1000,
                       .dictionary = (const char *const[]){"extends: base.yaml\n",
                                                           "extends: config.yaml\n",
                                                           "&a ",
                                                           "*a",
                                                           "<<: ",
                                                           "? ",
                                                           "- ",
                                                           ": ",
                                                           "null",
                                                           "auto",
                                                           "!!null ",
                                                           "---\n",
                                                           "%YAML 1.1\n",
                                                           "|\n",
                                                           "\t",
                                                           "\f",
                                                           "\\0",
                                                           "\\ud800",
                                                           "\xc2\xa0",
                                                           "\xed\xa0\x80",
                                                           "1e308",
                                                           "-0",
                                                           "9223372036854775807",
                                                           "0x10",
                                                           "{run.dir}",
                                                           "{data.seq_len}",
                                                           "data.valid.",
                                                           "path: ",
                                                           "weight: ",
                                                           "llama3",
                                                           "~/",
                                                           "[]",
                                                           "{}",
                                                           nullptr}};
