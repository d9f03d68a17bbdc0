/* Parsing of valid configs. An invalid config exits the process, so test_config.py covers those. */
#include "base/heap.h"
#include "base/random.h"
#include "base/strings.h"
#include "options/options.h"
#include "options/text_parse.h"
#include "tests/unit/testing.h"

#include <math.h>
#include <string.h>

TEST(defaults_are_stored_in_fields) {
    Config config = config_parse("", "configs/empty.v2.yaml");
    assert_true(config.optimizer.lr == 0.0003 && config.optimizer.beta2 == 0.95);
    assert_true(config.model.shape.norm_eps == 1e-5 && config.model.shape.rope.theta == 10000);
    assert_true(config.data.shuffle && config.checkpoint.save && !config.run.dump_gradients);
    assert_int_equal(config.parallel.dp, 0);
    assert_int_equal(config.train.steps, 0);
    assert_int_equal(config.checkpoint.keep, 3);
    assert_null(config.model.from);
    assert_string_equal(config.run.dir, "runs/empty.v2");
    config_free(&config);
}

TEST(choices_parse_to_enum_values) {
    static const struct {
        const char *key, *value_text;
        unsigned value;
    } cases[] = {
        {"model.rope.scaling", "linear", SCALING_LINEAR},
        {"model.rope.scaling", "llama3", SCALING_LLAMA3},
        {"model.rope.scaling", "yarn", SCALING_YARN},
        {"data.packing", "split", PACKING_SPLIT},
        {"train.precision", "fp32", PRECISION_FP32},
        {"train.precision", "bf16", PRECISION_BF16},
        {"train.carry", "[optimizer, data]", CARRY_OPTIMIZER | CARRY_DATA},
        {"train.carry", "step", CARRY_STEP},
        {"optimizer.schedule", "constant", SCHEDULE_CONSTANT},
        {"optimizer.schedule", "linear", SCHEDULE_LINEAR},
        {"optimizer.schedule", "wsd", SCHEDULE_WSD},
        {"parallel.shard", "optimizer", SHARD_OPTIMIZER},
        {"parallel.cp_method", "allgather", CP_ALLGATHER},
        {"parallel.cp_method", "ulysses", CP_ULYSSES},
        {"parallel.cp_layout", "contiguous", LAYOUT_CONTIGUOUS},
        {"parallel.cp_layout", "zigzag", LAYOUT_ZIGZAG},
        {"parallel.cp_layout", "striped", LAYOUT_STRIPED},
        {"parallel.cp_layout", "balanced", LAYOUT_BALANCED},
        {"parallel.transport", "mpi", TRANSPORT_MPI},
        {"parallel.transport", "nccl", TRANSPORT_NCCL},
        {"memory.recompute", "keep_attention", RECOMPUTE_KEEP_ATTENTION},
        {"memory.recompute", "full", RECOMPUTE_FULL},
        {"run.device", "cpu", DEVICE_CPU},
        {"run.device", "cuda", DEVICE_CUDA},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        char *text = format_string("%s: %s", cases[i].key, cases[i].value_text);
        Config config = config_parse(text, "test");
        unsigned value = 0;
        memcpy(&value, (char *)&config + option_find(cases[i].key)->offset, sizeof value);
        assert_int_equal(value, cases[i].value);
        config_free(&config);
        free(text);
    }
}

TEST(number_parser_accepts_common_notations) {
    const char *const ten_thousands[] = {"10000", "1e4", "10_000", "+1.0E+4", "10000.", "010000"};
    int64_t integer = 0;
    for (int i = 0; i < COUNT_OF(ten_thousands); i++)
        assert_true(parse_integer(ten_thousands[i], &integer) && integer == 10000);
    assert_true(parse_integer("9223372036854775807", &integer) && integer == INT64_MAX);

    const char *const not_integers[] = {"1.5", "1e-1", "9223372036854775808", "1e18"};
    for (int i = 0; i < COUNT_OF(not_integers); i++)
        assert_false(parse_integer(not_integers[i], &integer));
    const char *const not_numbers[] = {"",      "nan",    ".nan", "inf", "-.inf", "1e999", "1e-999",
                                       "1,000", "10 000", "_1",   "1_",  "4k",    "1e",    "1.2.3"};
    double number = 0;
    for (int i = 0; i < COUNT_OF(not_numbers); i++)
        assert_false(parse_number(not_numbers[i], &number));
}

TEST(parser_resolves_anchors_tags_and_dotted_keys) {
    Config config = config_parse("data: {train: &books [a, 'null'], valid: *books}\n"
                                 "train: {steps: &steps 7}\n"
                                 "optimizer: {warmup: *steps, lr: !!float 1e-3}\n"
                                 "model.rope.theta: 5e5\n",
                                 "test");
    assert_int_equal(config.data.valid.items[0].paths.count, 2);
    assert_string_equal(config.data.valid.items[0].paths.items[1], "null");
    assert_int_equal(config.optimizer.warmup, 7);
    assert_true(config.optimizer.lr == 0.001 && config.model.shape.rope.theta == 500000);
    assert_true(is_option_given(option_find("model.rope.theta"), &config));
    assert_false(is_option_given(option_find("model.norm_eps"), &config));
    config_free(&config);
}

TEST(ulysses_method_sets_ulysses_ranks_to_cp) {
    Config config = config_parse("parallel: {cp: 4, cp_method: ulysses}", "test");
    assert_int_equal(config.parallel.ulysses_ranks, 4);
    config_free(&config);
}

TEST(run_directory_expands_keys_and_braces) {
    Config config = config_parse(
        "run: {dir: '{{{optimizer.lr}}}/{optimizer.eps}-{data.packing}-{data.tokenizer}'}\n"
        "data: {tokenizer: 'a \"b\"'}",
        "test");
    assert_string_equal(config.run.dir, "{0.0003}/1e-08-fit-a \"b\"");
    config_free(&config);
}

typedef struct {
    uint64_t key, counter;
} RandomGenerator;

static uint64_t draw_below(RandomGenerator *generator, uint64_t limit) {
    return random_bits(generator->key, generator->counter++) % limit;
}

static char *make_random_text(RandomGenerator *generator) {
    static const char *const parts[] = {
        "null", "a b",      " ",      "\"",     "'",      "\\",         "\n",  "\r\n", "\t",
        "{",    "}",        "{a.b}",  ": ",     " #",     "*",          "&",   "- ",   "\x01",
        "\x7f", "\xc2\x85", "\u00e9", "\u2028", "\ufeff", "\U0001F600", "1e3", "[",    "%s"};
    char *text = nullptr;
    for (uint64_t count = 1 + draw_below(generator, 40) / (1 + draw_below(generator, 20));
         count > 0; count--)
        append_string(&text, "%s", parts[draw_below(generator, COUNT_OF(parts))]);
    return text;
}

static int64_t make_random_integer(RandomGenerator *generator, Bounds bounds) {
    uint64_t high = isinf(bounds.max) ? INT64_MAX : (uint64_t)bounds.max;
    return (int64_t)bounds.min + (int64_t)draw_below(generator, high - (uint64_t)bounds.min + 1);
}

static double make_random_number(RandomGenerator *generator, Bounds bounds) {
    double unit = random_uniform(generator->key, generator->counter++);
    return bounds.min +
           ldexp(unit, (isinf(bounds.max) ? 200 : 0) - (int)draw_below(generator, 300));
}

static PathGroups make_random_groups(RandomGenerator *generator, const Option *option, int count) {
    bool is_plain = count == 1 && draw_below(generator, 2);
    PathGroups groups = {NEW(PathGroup, count), count};
    for (PathGroup *group = groups.items; group < groups.items + count; group++) {
        int path_count = 1 + (int)draw_below(generator, 3);
        group->paths = (StringList){NEW(char *, path_count), path_count};
        for (int i = 0; i < path_count; i++)
            group->paths.items[i] = make_random_text(generator);
        if (!is_plain && option->type == OPTION_MIXTURE)
            group->weight = ldexp(1 + random_uniform(generator->key, generator->counter++),
                                  -(int)draw_below(generator, 50));
        if (!is_plain && option->type == OPTION_SETS) {
            group->name = make_random_text(generator);
            append_string(&group->name, "%td", group - groups.items);
        }
    }
    return groups;
}

static void randomize_field(RandomGenerator *generator, const Option *option, void *field) {
    int count = (int)draw_below(generator, 4);
    unsigned choice_count = 1;
    while (option->choices && option->choices[choice_count])
        choice_count++;
    if (option->type == OPTION_BOOLEAN) {
        *(bool *)field = draw_below(generator, 2);
    } else if (option->type == OPTION_INTEGER) {
        *(int64_t *)field = make_random_integer(generator, option->bounds);
    } else if (option->type == OPTION_NUMBER) {
        *(double *)field = make_random_number(generator, option->bounds);
    } else if (option->choices) {
        *(unsigned *)field = (unsigned)draw_below(
            generator, option->type == OPTION_CHOICE ? choice_count : 1U << choice_count);
    } else if (option->type == OPTION_TEXT || option->type == OPTION_PATH) {
        *(char **)field = make_random_text(generator);
    } else if (option->type == OPTION_INTEGERS) {
        IntegerList *list = field;
        *list = (IntegerList){NEW(int64_t, count), count};
        for (int i = 0; i < count; i++)
            list->items[i] = make_random_integer(generator, option->bounds);
    } else if (option->type == OPTION_MIXTURE || option->type == OPTION_SETS) {
        *(PathGroups *)field = make_random_groups(generator, option, count);
    } else {
        StringList *list = field;
        *list = (StringList){NEW(char *, count), count};
        for (int i = 0; i < count; i++)
            list->items[i] = duplicate_string(OPTIONS[draw_below(generator, 50)].key);
    }
}

static Config make_random_config(uint64_t seed) {
    RandomGenerator generator = {.key = random_key(seed, "config")};
    Config config = config_parse("", "test");
    for (const Option *option = OPTIONS; option->key; option++) {
        if (draw_below(&generator, 4) == 0)
            continue;
        option_clear(option, &config);
        randomize_field(&generator, option, (char *)&config + option->offset);
    }
    if (config.train.steps)
        config.train.epochs = 0;
    if (config.parallel.cp_method == CP_ULYSSES)
        config.parallel.ulysses_ranks = config.parallel.cp;
    return config;
}

static void expect_same_texts(const StringList *first, const StringList *second) {
    assert_int_equal(first->count, second->count);
    for (int i = 0; i < first->count; i++)
        assert_string_equal(first->items[i], second->items[i]);
}

static void expect_same_groups(const PathGroups *first, const PathGroups *second) {
    assert_int_equal(first->count, second->count);
    for (int i = 0; i < first->count; i++) {
        const PathGroup *a = &first->items[i], *b = &second->items[i];
        assert_true(a->weight == b->weight);
        assert_string_equal(a->name ? a->name : "", b->name ? b->name : "");
        expect_same_texts(&a->paths, &b->paths);
    }
}

/* Compares the fields directly, since is_option_equal uses the formatting that is under test. */
static void expect_same_field(const Option *option, const void *a, const void *b) {
    if (option->type == OPTION_BOOLEAN) {
        assert_memory_equal(a, b, sizeof(bool));
    } else if (option->choices) {
        assert_memory_equal(a, b, sizeof(unsigned));
    } else if (option->type == OPTION_INTEGER || option->type == OPTION_NUMBER) {
        assert_memory_equal(a, b, sizeof(int64_t));
    } else if (option->type == OPTION_TEXT || option->type == OPTION_PATH) {
        const char *first = *(char *const *)a, *second = *(char *const *)b;
        assert_string_equal(first ? first : "", second ? second : "");
    } else if (option->type == OPTION_INTEGERS) {
        const IntegerList *first = a, *second = b;
        assert_int_equal(first->count, second->count);
        for (int i = 0; i < first->count; i++)
            assert_int_equal(first->items[i], second->items[i]);
    } else if (option->type == OPTION_MIXTURE || option->type == OPTION_SETS) {
        expect_same_groups(a, b);
    } else {
        expect_same_texts(a, b);
    }
}

TEST(random_config_round_trips_through_yaml) {
    for (uint64_t seed = 0; seed < 300; seed++) {
        Config config = make_random_config(seed);
        char *text = format_config(&config);
        Config reparsed = config_parse(text, "saved");
        for (const Option *option = OPTIONS; option->key; option++)
            expect_same_field(option, (char *)&config + option->offset,
                              (char *)&reparsed + option->offset);
        config_free(&reparsed);
        config_free(&config);
        free(text);
    }
}

TEST(option_field_offsets_are_unique) {
    for (const Option *a = OPTIONS; a->key; a++)
        for (const Option *b = a + 1; b->key; b++)
            if (a->offset == b->offset)
                fail_msg("%s and %s share a field", a->key, b->key);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_are_stored_in_fields),
        cmocka_unit_test(choices_parse_to_enum_values),
        cmocka_unit_test(number_parser_accepts_common_notations),
        cmocka_unit_test(parser_resolves_anchors_tags_and_dotted_keys),
        cmocka_unit_test(ulysses_method_sets_ulysses_ranks_to_cp),
        cmocka_unit_test(run_directory_expands_keys_and_braces),
        cmocka_unit_test(random_config_round_trips_through_yaml),
        cmocka_unit_test(option_field_offsets_are_unique),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
