/* Each bundled config loads as the same settings in other encodings, line ends and spacing. */
#include "base/heap.h"
#include "base/strings.h"
#include "options/config.h"
#include "tests/unit/testing.h"

#include <ctype.h>
#include <glob.h>
#include <iconv.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

typedef struct {
    const char *name;
    const char *prefix, *suffix;
    const char *pattern, *replacement; /* for every occurrence */
    const char *encoding;
    bool has_uppercase_values; /* in values, other than paths */
} FileVariant;

static const FileVariant VARIANTS[] = {
    {"a byte-order mark", .prefix = BYTE_ORDER_MARK},
    {"CRLF", .pattern = "\n", .replacement = "\r\n"},
    {"CR", .pattern = "\n", .replacement = "\r"},
    {"CRLF converted twice", .pattern = "\n", .replacement = "\r\r\n"},
    {"Notepad's UTF-16", .prefix = BYTE_ORDER_MARK, .pattern = "\n", .replacement = "\r\n",
     .encoding = "UTF-16LE"},
    {"big-endian UTF-16", .prefix = BYTE_ORDER_MARK, .encoding = "UTF-16BE"},
    {"tabs after colons", .pattern = ": ", .replacement = ":\t"},
    {"tabs before comments", .pattern = " # ", .replacement = "\t# "},
    {"spaces at line ends", .pattern = "\n", .replacement = "  \n"},
    {"spaces before colons", .pattern = ": ", .replacement = " : "},
    {"a deeper indent", .pattern = "  ", .replacement = "    "},
    {"an indented paste", .prefix = "    ", .pattern = "\n", .replacement = "\n    "},
    {"blank lines", .prefix = "\n\n", .pattern = "\n", .replacement = "\n\n"},
    {"document markers", .prefix = "%YAML 1.1\n---\n", .suffix = "...\n"},
    {"a comment with no line end", .suffix = "# caf\u00e9 \u2014 \u65e5\u672c"},
    {"values in capitals", .has_uppercase_values = true},
};

static bool has_path_or_keys(const char *line) {
    static const char *const keys[] = {
        "extends:", "from:", "train:", "valid:", "dir:", "path:", "/", "allow_changes:"};
    for (int i = 0; i < COUNT_OF(keys); i++)
        if (strstr(line, keys[i]))
            return true;
    return false;
}

static void uppercase_values(char *line) {
    bool is_in_value = false;
    for (char *cursor = has_path_or_keys(line) ? "" : line; *cursor; cursor++) {
        is_in_value = *cursor == ':' || (is_in_value && *cursor != '{' && *cursor != ',');
        if (is_in_value)
            *cursor = (char)toupper((unsigned char)*cursor);
    }
}

static char *read_as_variant(const char *path, FileVariant variant) {
    FILE *file = fopen(path, "re");
    REQUIRE(file);
    char *text = duplicate_string(variant.prefix ? variant.prefix : ""), line[1024];
    while (fgets(line, sizeof line, file)) {
        if (variant.has_uppercase_values)
            uppercase_values(line);
        const char *rest = line;
        for (const char *match; variant.pattern && (match = strstr(rest, variant.pattern));
             rest = match + strlen(variant.pattern))
            append_string(&text, "%.*s%s", (int)(match - rest), rest, variant.replacement);
        append_string(&text, "%s", rest);
    }
    append_string(&text, "%s", variant.suffix ? variant.suffix : "");
    assert_int_equal(fclose(file), 0);
    return text;
}

/* Writes the variant to the working directory, under the same file name. */
static void write_variant(const char *path, FileVariant variant) {
    char *text = read_as_variant(path, variant), *input = text;
    size_t input_bytes = strlen(text), capacity = 2 * input_bytes;
    char *bytes = NEW(char, (int64_t)capacity), *output = bytes;
    iconv_t converter = iconv_open(variant.encoding ? variant.encoding : "UTF-8", "UTF-8");
    assert_int_equal(iconv(converter, &input, &input_bytes, &output, &capacity), 0);
    assert_int_equal(iconv_close(converter), 0);
    FILE *file = fopen(basename(path), "wxe");
    REQUIRE(file);
    assert_int_equal(fwrite(bytes, 1, (size_t)(output - bytes), file), output - bytes);
    assert_int_equal(fclose(file), 0);
    free(bytes);
    free(text);
}

static char *load_and_format_config(const char *path) {
    Config config = config_load(path, nullptr, 0);
    char *text = format_config(&config);
    config_free(&config);
    return text;
}

/* Writes every config first, so that the target of an `extends` is the same variant. */
static void check_variant(char **paths, FileVariant variant) {
    for (char **path = paths; *path; path++)
        write_variant(*path, variant);
    for (char **path = paths; *path; path++) {
        char *expected = load_and_format_config(*path),
             *actual = load_and_format_config(basename(*path));
        if (strcmp(actual, expected) != 0)
            fail_msg("%s with %s loads as\n%s", *path, variant.name, actual);
        free(expected);
        free(actual);
    }
    for (char **path = paths; *path; path++)
        assert_int_equal(unlink(basename(*path)), 0);
}

TEST(formatting_variants_of_bundled_configs_load_identically) {
    char directory[] = "/tmp/longship-forms-XXXXXX";
    assert_true(mkdtemp(directory) && chdir(directory) == 0);
    glob_t configs;
    assert_int_equal(glob(LONGSHIP_ROOT "/configs/*.yaml", 0, nullptr, &configs), 0);
    for (int i = 0; i < COUNT_OF(VARIANTS); i++)
        check_variant(configs.gl_pathv, VARIANTS[i]);
    globfree(&configs);
    assert_int_equal(rmdir(directory), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(formatting_variants_of_bundled_configs_load_identically)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
