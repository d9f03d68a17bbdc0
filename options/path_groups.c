#include "options/path_groups.h"

#include "base/heap.h"
#include "base/strings.h"
#include "options/text_parse.h"

static bool is_weighted_source(const YamlNode *node) {
    return node_lookup(node, "path") || node_lookup(node, "weight");
}

bool is_map_of_names(const YamlNode *node) {
    return node->kind == NODE_MAP && !is_weighted_source(node);
}

/* Appends the item's paths to `paths`. Returns its weight, or 0 if it has none. */
static double add_item(StringList *paths, const Option *option, const YamlNode *item) {
    if (!is_weighted_source(item)) {
        string_list_append_owned(paths, option_read_path(option, item));
        return 0;
    }
    const YamlNode *path = node_lookup(item, "path"), *weight = node_lookup(item, "weight");
    if (!path || node_count_items(path) == 0 || item->count != (weight ? 4 : 2))
        raise_input_error(
            "%s: a source in %s takes `path` and `weight`, each once: {path: books/, weight: 3}",
            item->location, option->key);
    for (int i = 0; i < node_count_items(path); i++)
        string_list_append_owned(paths, option_read_path(option, node_get_item(path, i)));
    double value = 0;
    if (weight && (weight->kind != NODE_SCALAR || !parse_number(weight->text, &value) ||
                   value < 1e-18 || value > 1e18))
        raise_input_error("%s: a weight in %s must be a number from 1e-18 to 1e18; to exclude a "
                          "source, remove it",
                          weight->location, option->key);
    return value;
}

static PathGroups read_mixture(const Option *option, const YamlNode *node) {
    int count = node_count_items(node);
    PathGroups groups = {NEW(PathGroup, count), 0};
    bool is_weighted = count > 0 && node_lookup(node_get_item(node, 0), "weight");
    if (is_weighted && count > MAX_SOURCES)
        raise_input_error(
            "%s: %s has %d weighted sources, and can have %d; one `path` may be a glob or a list",
            node->location, option->key, count, MAX_SOURCES);
    for (int i = 0; i < count; i++) {
        PathGroup *group = &groups.items[is_weighted ? i : 0];
        group->weight = add_item(&group->paths, option, node_get_item(node, i));
        if ((group->weight > 0) != is_weighted)
            raise_input_error(
                "%s: set a weight on every source in %s, as {path: books/, weight: 3}, or on none",
                node_get_item(node, i)->location, option->key);
        groups.count = is_weighted ? i + 1 : 1;
    }
    return groups;
}

static StringList read_set(const Option *option, const YamlNode *node) {
    StringList paths = {};
    bool is_weighted = false;
    for (int i = 0; i < node_count_items(node); i++)
        is_weighted |= add_item(&paths, option, node_get_item(node, i)) > 0;
    if (is_weighted)
        warn("%s: weights in %s have no effect, since validation measures each target once",
             node->location, option->key);
    return paths;
}

static PathGroups read_sets(const Option *option, const YamlNode *node) {
    bool is_named = is_map_of_names(node);
    int count = is_named ? node->count / 2 : node_count_items(node) > 0;
    PathGroups groups = {NEW(PathGroup, count), count};
    for (int64_t i = 0; i < count; i++) {
        PathGroup *set = &groups.items[i];
        set->name = is_named ? duplicate_string(node->items[2 * i]->text) : nullptr;
        set->paths = read_set(option, is_named ? node->items[2 * i + 1] : node);
        if (set->paths.count == 0)
            raise_input_error("%s: the set \"%s\" in %s names no path", node->location, set->name,
                              option->key);
    }
    return groups;
}

PathGroups path_groups_read(const Option *option, const YamlNode *node) {
    return option->type == OPTION_MIXTURE ? read_mixture(option, node) : read_sets(option, node);
}

static void append_quoted(char **text, const char *prefix, const char *string) {
    char *quoted = quote_yaml_string(string);
    append_string(text, "%s%s", prefix, quoted);
    free(quoted);
}

static void append_paths(char **text, const char *prefix, StringList paths) {
    append_string(text, "%s", prefix);
    for (int i = 0; i < paths.count; i++)
        append_quoted(text, i ? ", " : "[", paths.items[i]);
    append_string(text, "]");
}

char *format_path_groups(PathGroups groups) {
    char *text = groups.count ? nullptr : duplicate_string("null");
    for (int i = 0; i < groups.count; i++) {
        const PathGroup *group = &groups.items[i];
        bool is_last = i == groups.count - 1;
        if (group->name) {
            append_quoted(&text, i ? ", " : "{", group->name);
            append_paths(&text, ": ", group->paths);
            append_string(&text, "%s", is_last ? "}" : "");
        } else if (group->weight > 0) {
            char *weight = format_option_number(group->weight);
            append_paths(&text, i ? ", {path: " : "[{path: ", group->paths);
            append_string(&text, ", weight: %s}%s", weight, is_last ? "]" : "");
            free(weight);
        } else {
            append_paths(&text, "", group->paths);
        }
    }
    return text;
}

void path_groups_free(PathGroups groups) {
    for (int i = 0; i < groups.count; i++) {
        string_list_free(&groups.items[i].paths);
        free(groups.items[i].name);
    }
    free(groups.items);
}
