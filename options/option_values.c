/* Parses, formats and compares one option's value, by its type. */
#include "options/options.h"

#include "base/heap.h"
#include "base/strings.h"
#include "options/path_groups.h"
#include "options/text_parse.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef union {
    bool boolean;
    int64_t integer;
    double number;
    unsigned choice; /* a bit mask for OPTION_CHOICES */
    char *text;
    StringList texts;
    IntegerList integers;
    PathGroups groups;
} OptionValue;

static_assert(sizeof(Precision) == sizeof(unsigned), "enums are stored through `choice`");

static size_t get_field_bytes(const Option *option) {
    static const size_t bytes[] = {
        [OPTION_BOOLEAN] = sizeof(bool),        [OPTION_INTEGER] = sizeof(int64_t),
        [OPTION_NUMBER] = sizeof(double),       [OPTION_CHOICE] = sizeof(unsigned),
        [OPTION_CHOICES] = sizeof(unsigned),    [OPTION_TEXT] = sizeof(char *),
        [OPTION_PATH] = sizeof(char *),         [OPTION_MIXTURE] = sizeof(PathGroups),
        [OPTION_SETS] = sizeof(PathGroups),     [OPTION_KEYS] = sizeof(StringList),
        [OPTION_INTEGERS] = sizeof(IntegerList)};
    return bytes[option->type];
}

static OptionValue load_field(const Option *option, const Config *config) {
    OptionValue value = {.texts = {}}; /* the widest member, so every byte is zero */
    memcpy(&value, (const char *)config + option->offset, get_field_bytes(option));
    return value;
}

static void store_field(const Option *option, Config *config, OptionValue value) {
    memcpy((char *)config + option->offset, &value, get_field_bytes(option));
}

static bool accepts_auto(const Option *option) {
    return option->default_value && strcmp(option->default_value, "auto") == 0;
}

static void append_bounds(char **text, Bounds bounds) {
    FormattedNumber low = format_number(bounds.min), high = format_number(bounds.max);
    if (isinf(bounds.max))
        append_string(text, bounds.excludes_min ? " above %s" : " from %s up", low.text);
    else
        append_string(text, " from %s to %s%s", low.text, bounds.excludes_max ? "below " : "",
                      high.text);
}

char *describe_valid_values(const Option *option) {
    static const char *const type_descriptions[] = {
        [OPTION_BOOLEAN] = "true or false",
        [OPTION_INTEGER] = "an integer",
        [OPTION_NUMBER] = "a number",
        [OPTION_CHOICE] = "one of",
        [OPTION_CHOICES] = "a list of any of",
        [OPTION_TEXT] = "text",
        [OPTION_PATH] = "a path",
        [OPTION_MIXTURE] = "a path, or a list of paths or of {path, weight}",
        [OPTION_SETS] = "a path, a list of paths, or a map of names to those",
        [OPTION_KEYS] = "a list of keys",
        [OPTION_INTEGERS] = "a list of integers"};
    bool is_auto_allowed = option->type == OPTION_INTEGER && accepts_auto(option);
    char *text =
        format_string("%s%s", is_auto_allowed ? "auto or " : "", type_descriptions[option->type]);
    if (option->bounds.max > option->bounds.min)
        append_bounds(&text, option->bounds);
    for (int i = 0; option->choices && option->choices[i]; i++)
        append_string(&text, "%s %s", i ? "," : "", option->choices[i]);
    return text;
}

/* Reading */

[[noreturn]] static void reject_value(const Option *option, const YamlNode *node) {
    const char *actual = node->kind == NODE_MAP    ? "a map"
                         : node->kind == NODE_LIST ? "a list"
                         : node->kind == NODE_NULL ? "null"
                                                   : format_string("\"%.200s\"", node->text);
    bool is_unquoted_path = node->kind == NODE_MAP && option->type == OPTION_PATH;
    raise_input_error("%s: %s must be %s, not %s%s", node->location, option->key,
                      describe_valid_values(option), actual,
                      is_unquoted_path ? "; quote a path that starts with {" : "");
}

static const char *read_scalar(const Option *option, const YamlNode *node) {
    if (node->kind != NODE_SCALAR || !node->text[0])
        reject_value(option, node);
    return node->text;
}

static bool read_boolean(const Option *option, const YamlNode *node) {
    static const char *const spellings[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    for (int i = 0; i < COUNT_OF(spellings); i++)
        if (strcasecmp(read_scalar(option, node), spellings[i]) == 0)
            return i % 2;
    reject_value(option, node);
}

static bool is_within_bounds(Bounds bounds, double value) {
    return (bounds.excludes_min ? value > bounds.min : value >= bounds.min) &&
           (bounds.excludes_max ? value < bounds.max : value <= bounds.max);
}

static int64_t read_integer(const Option *option, const YamlNode *node) {
    const char *scalar = read_scalar(option, node);
    int64_t value = 0;
    if (accepts_auto(option) && strcasecmp(scalar, "auto") == 0)
        return 0;
    if (!parse_integer(scalar, &value) || !is_within_bounds(option->bounds, (double)value))
        reject_value(option, node);
    return value;
}

static double read_number(const Option *option, const YamlNode *node) {
    double value = 0;
    if (!parse_number(read_scalar(option, node), &value) ||
        !is_within_bounds(option->bounds, value))
        reject_value(option, node);
    return value;
}

static unsigned read_choice(const Option *option, const YamlNode *node) {
    const char *scalar = read_scalar(option, node);
    for (unsigned i = 0; option->choices[i]; i++)
        if (strcasecmp(scalar, option->choices[i]) == 0)
            return i;
    reject_value(option, node);
}

/* Expands ~/, since neither YAML nor a shell does so in `data.train=~/books`. */
char *option_read_path(const Option *option, const YamlNode *node) {
    const char *path = read_scalar(option, node), *home = getenv("HOME");
    return home && strncmp(path, "~/", 2) == 0 ? format_string("%s%s", home, path + 1)
                                               : duplicate_string(path);
}

static char *read_key(const Option *option, const YamlNode *node) {
    if (!is_known_key(read_scalar(option, node)))
        reject_unknown_key(node->location, node->text);
    return duplicate_string(node->text);
}

static OptionValue read_list(const Option *option, const YamlNode *node) {
    int count = node_count_items(node);
    OptionValue value = {.texts = {}};
    if (option->type == OPTION_INTEGERS)
        value.integers = (IntegerList){NEW(int64_t, count), count};
    else if (option->type != OPTION_CHOICES)
        value.texts = (StringList){NEW(char *, count), count};
    for (int i = 0; i < count; i++) {
        const YamlNode *item = node_get_item(node, i);
        if (option->type == OPTION_CHOICES)
            value.choice |= 1U << read_choice(option, item);
        else if (option->type == OPTION_INTEGERS)
            value.integers.items[i] = read_integer(option, item);
        else
            value.texts.items[i] = read_key(option, item);
    }
    return value;
}

static OptionValue read_value(const Option *option, const YamlNode *node) {
    switch (option->type) {
    case OPTION_BOOLEAN:
        return (OptionValue){.boolean = read_boolean(option, node)};
    case OPTION_INTEGER:
        return (OptionValue){.integer = read_integer(option, node)};
    case OPTION_NUMBER:
        return (OptionValue){.number = read_number(option, node)};
    case OPTION_CHOICE:
        return (OptionValue){.choice = read_choice(option, node)};
    case OPTION_TEXT:
        return (OptionValue){.text = duplicate_string(read_scalar(option, node))};
    case OPTION_PATH:
        return (OptionValue){.text = option_read_path(option, node)};
    case OPTION_MIXTURE:
    case OPTION_SETS:
        return (OptionValue){.groups = path_groups_read(option, node)};
    default:
        return read_list(option, node);
    }
}

/* Formatting */

/* YAML 1.1 parsers, such as PyYAML, read 1e-05 as a string and 1.0e-05 as a number. */
char *format_option_number(double value) {
    FormattedNumber number = format_number(value);
    int digits = (int)strcspn(number.text, ".e");
    return number.text[digits] == 'e'
               ? format_string("%.*s.0%s", digits, number.text, number.text + digits)
               : duplicate_string(number.text);
}

static char *format_list(const Option *option, OptionValue value) {
    char *items = duplicate_string("");
    if (option->type == OPTION_CHOICES) {
        for (unsigned i = 0; option->choices[i]; i++)
            if (value.choice & (1U << i))
                append_string(&items, ", %s", option->choices[i]);
    } else if (option->type == OPTION_INTEGERS) {
        for (int i = 0; i < value.integers.count; i++)
            append_string(&items, ", %" PRId64, value.integers.items[i]);
    } else {
        for (int i = 0; i < value.texts.count; i++) {
            char *item = quote_yaml_string(value.texts.items[i]);
            append_string(&items, ", %s", item);
            free(item);
        }
    }
    char *text = format_string("[%s]", *items ? items + strlen(", ") : "");
    free(items);
    return text;
}

static char *format_value(const Option *option, OptionValue value) {
    switch (option->type) {
    case OPTION_BOOLEAN:
        return duplicate_string(value.boolean ? "true" : "false");
    case OPTION_INTEGER:
        if (value.integer == 0 && (!option->default_value || accepts_auto(option)))
            return duplicate_string(option->default_value ? "auto" : "null");
        return format_string("%" PRId64, value.integer);
    case OPTION_NUMBER:
        return value.number == 0 && !option->default_value ? duplicate_string("null")
                                                           : format_option_number(value.number);
    case OPTION_CHOICE:
        return duplicate_string(option->choices[value.choice]);
    case OPTION_TEXT:
    case OPTION_PATH:
        return value.text ? quote_yaml_string(value.text) : duplicate_string("null");
    case OPTION_MIXTURE:
    case OPTION_SETS:
        return format_path_groups(value.groups);
    default:
        return format_list(option, value);
    }
}

char *format_option_value(const Option *option, const Config *config) {
    return format_value(option, load_field(option, config));
}

void option_read(const Option *option, Config *config, const YamlNode *node) {
    store_field(option, config, read_value(option, node));
}

bool is_option_given(const Option *option, const Config *config) {
    return config->is_explicit[option - OPTIONS];
}

bool is_option_equal(const Option *option, const Config *a, const Config *b) {
    char *first = format_option_value(option, a), *second = format_option_value(option, b);
    bool is_equal = strcmp(first, second) == 0;
    free(first);
    free(second);
    return is_equal;
}

/* Formats and parses the value, which makes a deep copy of any type. */
void option_copy(const Option *option, Config *destination, const Config *source) {
    char *text = format_option_value(option, source);
    NodePool pool = {};
    const YamlNode *node = parse_yaml(&pool, text, strlen(text), option->key, true);
    option_clear(option, destination);
    if (node->kind != NODE_NULL)
        option_read(option, destination, node);
    node_pool_free(&pool);
    free(text);
}

void option_clear(const Option *option, Config *config) {
    OptionValue value = load_field(option, config);
    if (option->type == OPTION_TEXT || option->type == OPTION_PATH) {
        free(value.text);
    } else if (option->type == OPTION_INTEGERS) {
        free(value.integers.items);
    } else if (option->type == OPTION_MIXTURE || option->type == OPTION_SETS) {
        path_groups_free(value.groups);
    } else if (option->type == OPTION_KEYS) {
        string_list_free(&value.texts);
    }
    store_field(option, config, (OptionValue){.texts = {}});
}

void append_option_change(char **list, const Option *option, const Config *stored,
                          const Config *current) {
    char *stored_value = format_option_value(option, stored),
         *current_value = format_option_value(option, current);
    append_string(list, "%s%s is %.200s there and %.200s here", *list ? "; " : "", option->key,
                  stored_value, current_value);
    free(stored_value);
    free(current_value);
}
