#include "options/run_directory_name.h"

#include "base/heap.h"
#include "base/strings.h"
#include "options/options.h"
#include "options/text_parse.h"

#include <limits.h>
#include <string.h>

char *make_default_run_directory(const char *path) {
    const char *name = basename(path), *dot = strrchr(name, '.');
    size_t length = dot && dot != name ? (size_t)(dot - name) : strlen(name);
    return format_string("runs/%.*s", (int)length, name);
}

static void append_key_value(char **directory, const Config *config, const char *key,
                             const char *location) {
    if (!is_known_key(key))
        reject_unknown_key(format_string("%s: in run.dir", location), key);
    const Option *option = option_find(key);
    char *text = option ? format_option_value(option, config) : nullptr;
    if (!text || strchr("[{", text[0]) || strcmp(text, "null") == 0 || strcmp(key, "run.dir") == 0)
        raise_input_error(
            "%s: run.dir cannot contain {%s}: it needs another key that is set to a single value",
            location, key);
    /* Removes YAML syntax: the quotes around a string, and the .0 of 1.0e-05. */
    NodePool pool = {};
    const char *value = parse_yaml(&pool, text, strlen(text), location, true)->text;
    double number = 0;
    if (option->type == OPTION_NUMBER && parse_number(value, &number))
        append_string(directory, "%s", format_number(number).text);
    else
        append_string(directory, "%s", value);
    node_pool_free(&pool);
    free(text);
}

char *expand_run_directory(const Config *config, const char *location) {
    REQUIRE(config->run.dir);
    char *directory = duplicate_string("");
    for (const char *cursor = config->run.dir; *cursor; cursor++) {
        if (strlen(directory) >= PATH_MAX)
            raise_input_error("%s: run.dir exceeds the maximum path length, %d bytes", location,
                              PATH_MAX);
        bool is_brace = *cursor == '{' || *cursor == '}';
        if (!is_brace || cursor[1] == *cursor) {
            append_string(&directory, "%c", *cursor);
            cursor += is_brace;
            continue;
        }
        const char *end = strchr(cursor, '}');
        if (!end || end == cursor)
            raise_input_error("%s: run.dir has an unmatched %c; write {section.key}, or %c%c for "
                              "the brace itself",
                              location, *cursor, *cursor, *cursor);
        char *key = format_string("%.*s", (int)(end - cursor - 1), cursor + 1);
        append_key_value(&directory, config, key, location);
        free(key);
        cursor = end;
    }
    return directory;
}

char *escape_run_directory(const char *directory) {
    char *escaped = NEW(char, 2 * (int64_t)strlen(directory) + 1), *end = escaped;
    for (; *directory; directory++) {
        *end++ = *directory;
        if (*directory == '{' || *directory == '}')
            *end++ = *directory;
    }
    return escaped;
}
