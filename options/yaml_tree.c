#include "options/yaml_tree.h"

#include "base/escape.h"
#include "base/heap.h"
#include "base/integers.h"
#include "base/strings.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <yaml.h>

/* These limits far exceed any real config. They bound the recursion depth, linear searches for a
 * key or an anchor, and the expansion of aliases and `extends`. */
constexpr int MAX_DEPTH = 16;
constexpr int MAX_KEYS = 1024;
constexpr int MAX_ALIASES = 256;
constexpr int MAX_POOL_BYTES = 16 << 20;

#define NO_BREAK_SPACE "\u00a0"

typedef struct {
    yaml_parser_t parser;
    yaml_event_t event;
    NodePool *pool;
    const YamlNode *previous_document_node; /* it and older nodes are of other documents */
    const char *text, *source;
    size_t bytes;
    bool is_value;
    int alias_count;
} YamlReader;

static char *format_location(const YamlReader *reader, size_t line) {
    return reader->is_value ? duplicate_string(reader->source)
                            : format_string("%s:%zu", reader->source, line + 1);
}

/* Returns hints about common editing and pasting errors, which libyaml's messages do not name. */
static char *get_syntax_hints(const char *text, size_t bytes) {
    bool has_tabs = memchr(text, '\t', bytes); /* in UTF-16 too */
    return format_string("%s%s%s%s",
                         strstr(text, " = ") ? "; write `key: value`, not `key = value`" : "",
                         strstr(text, "```") ? "; remove the ``` lines" : "",
                         strstr(text, NO_BREAK_SPACE) ? "; make no-break spaces plain ones" : "",
                         has_tabs ? "; indent with spaces, not tabs" : "");
}

[[noreturn]] static void raise_syntax_error(const YamlReader *reader) {
    const yaml_parser_t *parser = &reader->parser;
    if (parser->error == YAML_MEMORY_ERROR)
        raise_runtime_error("out of host memory, reading %s", reader->source);
    if (parser->error == YAML_READER_ERROR) {
        size_t line = 0;
        for (size_t i = 0; i < parser->problem_offset; i++)
            line += reader->text[i] == '\n';
        raise_input_error("%s: not text in UTF-8, or in UTF-16 with a byte-order mark: %s",
                          format_location(reader, line), parser->problem);
    }
    if (reader->is_value)
        raise_input_error(
            "%s: not valid YAML: %s; put text in double quotes, escaped from the shell",
            reader->source, parser->problem);
    size_t line = parser->problem_mark.line, context_line = parser->context_mark.line;
    const char *context =
        parser->context && context_line != line
            ? format_string(" %s from line %zu", parser->context, context_line + 1)
            : "";
    raise_input_error("%s: not valid YAML: %s%s%s", format_location(reader, line), parser->problem,
                      context, get_syntax_hints(reader->text, reader->bytes));
}

static yaml_event_type_t read_next_event(YamlReader *reader) {
    yaml_event_delete(&reader->event);
    if (!yaml_parser_parse(&reader->parser, &reader->event))
        raise_syntax_error(reader);
    return reader->event.type;
}

/* Adds `bytes` to the pool's total, and raises an input error above MAX_POOL_BYTES. */
static void account_pool_bytes(NodePool *pool, size_t bytes, const char *location) {
    pool->bytes += (int64_t)bytes;
    if (pool->bytes > MAX_POOL_BYTES)
        raise_input_error(
            "%s: too many values: with its aliases expanded and with all that it extends, a "
            "config may take %s of memory; name many files with a glob",
            location, format_bytes(MAX_POOL_BYTES).text);
}

/* Takes ownership of `location`. */
static YamlNode *allocate_node(NodePool *pool, NodeKind kind, char *location) {
    YamlNode *node = NEW(YamlNode, 1);
    *node = (YamlNode){.kind = kind, .previous = pool->newest};
    node->location = location;
    pool->newest = node;
    account_pool_bytes(pool, sizeof(YamlNode) + strlen(location), location);
    return node;
}

static YamlNode *create_event_node(YamlReader *reader, NodeKind kind, const yaml_char_t *tag) {
    static const char standard_prefix[] = "tag:yaml.org,2002:";
    YamlNode *node =
        allocate_node(reader->pool, kind, format_location(reader, reader->event.start_mark.line));
    if (!tag)
        return node;
    static const char *const tags[] = {"str", "int", "float", "bool", "null", "seq", "map"};
    const char *name = (const char *)tag;
    for (int i = 0;
         i < COUNT_OF(tags) && strncmp(name, standard_prefix, strlen(standard_prefix)) == 0; i++)
        if (strcmp(name + strlen(standard_prefix), tags[i]) == 0)
            return node;
    raise_input_error("%s: the tag \"%s\" is not supported; write a plain value", node->location,
                      name);
}

static YamlNode *read_alias(YamlReader *reader) {
    const char *name = (const char *)reader->event.data.alias.anchor;
    size_t line = reader->event.start_mark.line;
    if (++reader->alias_count > MAX_ALIASES)
        raise_input_error("%s: more than %d aliases", format_location(reader, line), MAX_ALIASES);
    for (YamlNode *node = reader->pool->newest; node != reader->previous_document_node;
         node = node->previous) {
        if (node->anchor && strcmp(node->anchor, name) == 0) {
            char *location = format_location(reader, line);
            account_pool_bytes(reader->pool, (size_t)node->bytes, location);
            free(location);
            return node;
        }
    }
    raise_input_error(
        "%s: the alias *%s has no complete preceding anchor &%s; quote text that starts "
        "with *",
        format_location(reader, line), name, name);
}

static YamlNode *read_scalar(YamlReader *reader) {
    static const char *const nulls[] = {"", "~", "null", "Null", "NULL"};
    const yaml_event_t *event = &reader->event;
    const char *tag = (const char *)event->data.scalar.tag;
    YamlNode *node = create_event_node(reader, NODE_SCALAR, event->data.scalar.tag);
    node->text = duplicate_string((const char *)event->data.scalar.value);
    node->anchor = duplicate_string((const char *)event->data.scalar.anchor);
    account_pool_bytes(reader->pool, event->data.scalar.length, node->location);
    if (strlen(node->text) != event->data.scalar.length)
        raise_input_error("%s: text cannot contain a zero byte", node->location);
    bool is_plain = event->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
    if (is_plain && strstr(node->text, NO_BREAK_SPACE))
        raise_input_error("%s: a no-break space; make it a plain one, or quote the text",
                          node->location);
    bool may_be_null = tag ? strcmp(tag, YAML_NULL_TAG) == 0 : is_plain;
    for (int i = 0; i < COUNT_OF(nulls) && may_be_null; i++)
        if (strcmp(node->text, nulls[i]) == 0)
            node->kind = NODE_NULL;
    return node;
}

static YamlNode *read_node(YamlReader *reader, int depth);

static YamlNode *read_list_or_map(YamlReader *reader, int depth) {
    const yaml_event_t *event = &reader->event;
    bool is_map = event->type == YAML_MAPPING_START_EVENT;
    YamlNode *node = is_map ? create_event_node(reader, NODE_MAP, event->data.mapping_start.tag)
                            : create_event_node(reader, NODE_LIST, event->data.sequence_start.tag);
    if (depth == MAX_DEPTH)
        raise_input_error("%s: lists and maps are nested more than %d deep", node->location,
                          MAX_DEPTH);
    char *anchor = duplicate_string((const char *)(is_map ? event->data.mapping_start.anchor
                                                          : event->data.sequence_start.anchor));
    int capacity = 0;
    while (read_next_event(reader) != (is_map ? YAML_MAPPING_END_EVENT : YAML_SEQUENCE_END_EVENT)) {
        if (is_map && node->count == 2 * MAX_KEYS)
            raise_input_error("%s: a map has more than %d keys", node->location, MAX_KEYS);
        if (node->count == capacity) {
            capacity = 2 * capacity + 8;
            node->items =
                (YamlNode **)heap_resize((void *)node->items, capacity, sizeof(YamlNode *));
        }
        node->items[node->count++] = read_node(reader, depth + 1);
    }
    node->anchor = anchor; /* set last, so that a node cannot contain an alias of itself */
    return node;
}

/* Reads the node that starts at the current event. */
static YamlNode *read_node(YamlReader *reader, int depth) {
    yaml_event_type_t type = reader->event.type;
    if (type == YAML_ALIAS_EVENT)
        return read_alias(reader);
    int64_t initial_bytes = reader->pool->bytes;
    YamlNode *node =
        type == YAML_SCALAR_EVENT ? read_scalar(reader) : read_list_or_map(reader, depth);
    node->bytes = reader->pool->bytes - initial_bytes;
    return node;
}

static bool is_blank(const YamlNode *node) { return node->kind == NODE_NULL && !node->text[0]; }

const YamlNode *parse_yaml(NodePool *pool, const char *text, size_t bytes, const char *source,
                           bool is_value) {
    YamlReader reader = {.pool = pool,
                         .previous_document_node = pool->newest,
                         .text = text,
                         .bytes = bytes,
                         .source = source,
                         .is_value = is_value};
    if (!yaml_parser_initialize(&reader.parser))
        raise_runtime_error("out of host memory, reading %s", source);
    yaml_parser_set_input_string(&reader.parser, (const unsigned char *)text, bytes);
    read_next_event(&reader);
    YamlNode *root = create_event_node(&reader, NODE_NULL, nullptr);
    root->text = duplicate_string("");
    while (read_next_event(&reader) == YAML_DOCUMENT_START_EVENT) {
        read_next_event(&reader);
        YamlNode *document = read_node(&reader, 0);
        if (is_blank(root))
            root = document;
        else if (!is_blank(document))
            raise_input_error("%s: a second YAML document; a config is one, and may use `extends`",
                              document->location);
        read_next_event(&reader);
    }
    yaml_event_delete(&reader.event);
    yaml_parser_delete(&reader.parser);
    return root;
}

const YamlNode *parse_yaml_file(NodePool *pool, const char *path) {
    FILE *stream = fopen(path, "rbe");
    if (!stream)
        return nullptr;
    /* A pipe has no size, so one byte past the limit is requested. The text is null-terminated. */
    char *text = NEW(char, MAX_YAML_FILE_BYTES + 2);
    size_t bytes = fread(text, 1, MAX_YAML_FILE_BYTES + 1, stream);
    int error = ferror(stream) ? errno : bytes > MAX_YAML_FILE_BYTES ? EFBIG : 0;
    if (fclose(stream) != 0 && !error)
        error = errno;
    const YamlNode *root = error ? nullptr : parse_yaml(pool, text, bytes, path, false);
    free(text);
    errno = error;
    return root;
}

const YamlNode *node_lookup(const YamlNode *node, const char *key) {
    for (int i = 0; node->kind == NODE_MAP && i < node->count; i += 2)
        if (node->items[i]->text && strcmp(node->items[i]->text, key) == 0)
            return node->items[i + 1];
    return nullptr;
}

const YamlNode *yaml_set_key(NodePool *pool, const YamlNode *map, const char *key,
                             const YamlNode *value) {
    YamlNode *name = allocate_node(pool, NODE_SCALAR, duplicate_string(value->location));
    YamlNode *result = allocate_node(pool, NODE_MAP, duplicate_string(value->location));
    name->text = duplicate_string(key);
    int capacity = (map ? map->count : 0) + 2;
    result->items = NEW(YamlNode *, capacity);
    account_pool_bytes(pool, (size_t)capacity * sizeof(YamlNode *), result->location);
    for (int i = 0; map && i < map->count; i++)
        if (strcmp(map->items[i - i % 2]->text, key) != 0)
            result->items[result->count++] = map->items[i];
    if (value->kind != NODE_NULL) {
        result->items[result->count++] = name;
        result->items[result->count++] = (YamlNode *)value;
    }
    return result;
}

void node_pool_free(NodePool *pool) {
    while (pool->newest) {
        YamlNode *node = pool->newest;
        pool->newest = node->previous;
        free(node->text);
        free((void *)node->items);
        free(node->location);
        free(node->anchor);
        free(node);
    }
    pool->bytes = 0;
}

char *quote_yaml_string(const char *text) {
    if (!is_utf8(text))
        raise_input_error("\"%s\" is not UTF-8, so a config cannot contain it; rename it", text);
    yaml_event_t events[4];
    yaml_emitter_t emitter;
    if (!yaml_emitter_initialize(&emitter) ||
        !yaml_stream_start_event_initialize(&events[0], YAML_UTF8_ENCODING) ||
        !yaml_document_start_event_initialize(&events[1], nullptr, nullptr, nullptr, 1) ||
        !yaml_scalar_event_initialize(&events[2], nullptr, nullptr, (yaml_char_t *)text, -1, 1, 1,
                                      YAML_DOUBLE_QUOTED_SCALAR_STYLE) ||
        !yaml_document_end_event_initialize(&events[3], 1))
        raise_runtime_error("out of host memory");

    size_t capacity = 4 * strlen(text) + 16, written_bytes = 0; /* at worst a byte becomes \x01 */
    char *quoted = NEW(char, (int64_t)capacity + 1);
    yaml_emitter_set_output_string(&emitter, (unsigned char *)quoted, capacity, &written_bytes);
    yaml_emitter_set_unicode(&emitter, 1);
    yaml_emitter_set_width(&emitter, -1);
    for (int i = 0; i < COUNT_OF(events); i++)
        if (!yaml_emitter_emit(&emitter, &events[i]))
            raise_runtime_error("cannot write YAML: %s", emitter.problem);
    yaml_emitter_delete(&emitter);
    quoted[strcspn(quoted, "\n")] = '\0';
    return quoted;
}

const char *get_libyaml_version(void) { return yaml_get_version_string(); }
