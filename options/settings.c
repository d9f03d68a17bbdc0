#include "options/settings.h"

#include "base/strings.h"
#include "options/data_files.h"
#include "options/path_groups.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

constexpr int MAX_EXTENDS = 32;
constexpr int MAX_SETS = 256;
constexpr int MAX_MESSAGE_BYTES = 2000;

/* After escaping, a name must fit YAML's limit of 1,024 characters for a key. */
constexpr int MAX_SET_NAME_BYTES = 200;

static ptrdiff_t get_option_index(const char *key) { return option_find(key) - OPTIONS; }

/* Keys */

static void set_option(Settings *settings, const Option *option, const YamlNode *name,
                       const YamlNode *value) {
    ptrdiff_t index = option - OPTIONS;
    if (settings->keys[index])
        raise_input_error("%s: repeated key \"%s\", first set at %s", name->location, option->key,
                          settings->keys[index]->location);
    settings->keys[index] = name;
    settings->values[index] = value->kind == NODE_NULL ? nullptr : value;

    /* Setting train.steps clears train.epochs, and the reverse. */
    ptrdiff_t steps = get_option_index("train.steps"), epochs = get_option_index("train.epochs");
    if (value->kind == NODE_NULL || (index != steps && index != epochs))
        return;
    ptrdiff_t other = index == steps ? epochs : steps;
    if (settings->keys[other] && settings->values[other])
        raise_input_error("%s: set train.steps or train.epochs, not both", name->location);
    settings->values[other] = nullptr;
}

/* Validation sets merge by name, as a section's keys do. */
static void set_valid_set(Settings *settings, const char *name, const YamlNode *value) {
    const YamlNode **sets = &settings->values[get_option_index("data.valid")];
    if (strlen(name) > MAX_SET_NAME_BYTES)
        raise_input_error("%s: the name of a set in data.valid may have at most %d bytes",
                          value->location, MAX_SET_NAME_BYTES);
    const YamlNode *previous_sets = *sets && is_map_of_names(*sets) ? *sets : nullptr;
    *sets = yaml_set_key(&settings->pool, previous_sets, name, value);
    if ((*sets)->count > 2 * MAX_SETS)
        raise_input_error("%s: data.valid has more than %d sets", value->location, MAX_SETS);
}

static void merge_map(Settings *settings, const char *section, const YamlNode *map);

/* `name` is the node whose location prefixes error messages about `key`. */
static void merge_key(Settings *settings, const char *key, const YamlNode *name,
                      const YamlNode *value) {
    static const char sets[] = "data.valid.";
    if (strncmp(key, sets, strlen(sets)) == 0 && key[strlen(sets)]) {
        set_valid_set(settings, key + strlen(sets), value);
        return;
    }
    if (!is_known_key(key)) {
        if (!settings->unknown_keys || strlen(settings->unknown_keys) < MAX_MESSAGE_BYTES)
            append_unknown_key(&settings->unknown_keys, name->location, key);
        return;
    }
    const Option *option = option_find(key);
    if (option && !(option->type == OPTION_SETS && is_map_of_names(value))) {
        set_option(settings, option, name, value);
    } else if (value->kind == NODE_MAP) {
        merge_map(settings, key, value);
    } else if (value->kind != NODE_NULL) {
        raise_input_error(
            "%s: \"%s\" is a section: it contains keys, as `name: value` with a space after the "
            "colon",
            name->location, key);
    } else if (value->text[0]) {
        /* An explicit null resets a section. An empty section changes nothing. */
        for (option = OPTIONS; option->key; option++)
            if (is_option_in_section(option, key))
                set_option(settings, option, name, value);
    }
}

static void merge_map(Settings *settings, const char *section, const YamlNode *map) {
    for (int i = 0; i < map->count; i += 2) {
        const YamlNode *name = map->items[i];
        if (!name->text)
            raise_input_error("%s: a key must be a name, not a list or a map", name->location);
        if (strcmp(name->text, "<<") == 0)
            raise_input_error("%s: merge keys (<<) are not supported; use `extends`",
                              name->location);
        char *key = format_string("%s%s%s", section, *section ? "." : "", name->text);
        for (int j = 0; j < i; j += 2)
            if (strcmp(map->items[j]->text, name->text) == 0)
                raise_input_error("%s: repeated key \"%s\", first set at %s", name->location, key,
                                  map->items[j]->location);
        if (strcmp(key, "extends") != 0)
            merge_key(settings, key, name, map->items[i + 1]);
        free(key);
    }
}

/* Reports them together, since a config ported from another tool has many. */
static void reject_unknown_keys(const Settings *settings) {
    if (settings->unknown_keys)
        raise_input_error("%s", settings->unknown_keys);
}

static void merge_document(Settings *settings, const YamlNode *root) {
    memset((void *)settings->keys, 0, sizeof settings->keys);
    if (root->kind == NODE_MAP)
        merge_map(settings, "", root);
    else if (root->kind != NODE_NULL)
        raise_input_error(
            "%s: not a config, which is a YAML map of sections such as `model:` and `data:`",
            root->location);
    reject_unknown_keys(settings);
}

/* Files */

/* A config file, linked to the file that extends it. */
typedef struct ExtendsChain {
    const char *path;
    const char *extends_location; /* of the `extends` that names it; null at depth 0 */
    const struct ExtendsChain *parent;
    int depth;
    struct stat file_status;
} ExtendsChain;

static const YamlNode *parse_file(NodePool *pool, ExtendsChain *file) {
    const YamlNode *root = parse_yaml_file(pool, file->path);
    if (!root && errno == EFBIG)
        raise_input_error(
            "%s is too large for a config, whose limit is %s; name many files with a glob",
            file->path, format_bytes(MAX_YAML_FILE_BYTES).text);
    if (!root || stat(file->path, &file->file_status) != 0)
        raise_input_error("%s%scannot read the config %s: %s",
                          file->extends_location ? file->extends_location : "",
                          file->extends_location ? ": " : "", file->path, strerror(errno));
    for (const ExtendsChain *other = file->parent; other; other = other->parent)
        if (other->file_status.st_dev == file->file_status.st_dev &&
            other->file_status.st_ino == file->file_status.st_ino)
            raise_input_error("%s: `extends` forms a cycle, back to %s", file->extends_location,
                              other->path);
    return root;
}

/* Returns the value of `extends`, or null if it is absent. */
static const YamlNode *find_extends(const YamlNode *root) {
    const YamlNode *value = node_lookup(root, "extends");
    if (!value || value->kind == NODE_NULL)
        return nullptr;
    if (value->kind != NODE_SCALAR || !value->text[0])
        raise_input_error("%s: extends must be the path of one config", value->location);
    return value;
}

static void merge_file(Settings *settings, ExtendsChain file) {
    if (file.depth > MAX_EXTENDS)
        raise_input_error("%s: `extends` chains more than %d files", file.extends_location,
                          MAX_EXTENDS);
    const YamlNode *root = parse_file(&settings->pool, &file), *extends = find_extends(root);
    if (extends) {
        int directory_length = extends->text[0] == '/' ? 0 : (int)(basename(file.path) - file.path);
        char *relative_path = format_string("%.*s%s", directory_length, file.path, extends->text);
        char *path = find_config_file(extends->text, relative_path, extends->location);
        free(relative_path);
        merge_file(settings, (ExtendsChain){.path = path,
                                            .extends_location = extends->location,
                                            .parent = &file,
                                            .depth = file.depth + 1});
        free(path);
        settings->values[get_option_index("run.dir")] =
            nullptr; /* two configs must not share a run */
    }
    merge_document(settings, root);
}

void settings_merge_file(Settings *settings, const char *name) {
    char *path = find_config_file(name, name, nullptr);
    merge_file(settings, (ExtendsChain){.path = path});
    free(path);
}

void settings_merge_text(Settings *settings, const char *text, const char *source) {
    merge_document(settings, parse_yaml(&settings->pool, text, strlen(text), source, false));
}

void settings_merge_override(Settings *settings, const char *override) {
    const char *equals = strchr(override, '=');
    if (!equals || equals == override)
        raise_input_error("\"%s\" is not an override, which is section.key=value", override);
    char *key = format_string("%.*s", (int)(equals - override), override);
    char *location = format_string("override '%.200s'", override);
    const YamlNode *value =
        parse_yaml(&settings->pool, equals + 1, strlen(equals + 1), location, true);
    if (strcmp(key, "extends") == 0)
        raise_input_error("%s: `extends` can only be set in a file", location);
    /* Usually an unset shell variable. */
    if (value->kind == NODE_NULL && !value->text[0] && is_known_key(key))
        raise_input_error("%s has no value; for the default, write %s=null", location, key);
    memset((void *)settings->keys, 0, sizeof settings->keys);
    merge_key(settings, key, value, value);
    reject_unknown_keys(settings);
    free(location);
    free(key);
}
