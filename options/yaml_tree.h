/* Parses YAML into a tree whose nodes record their source locations. The only user of libyaml. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum { NODE_NULL, NODE_SCALAR, NODE_LIST, NODE_MAP } NodeKind;

typedef struct YamlNode {
    NodeKind kind;
    char *text;              /* of a scalar or a null, as written */
    struct YamlNode **items; /* of a list; of a map, each key and then its value */
    int count;
    char *location; /* "configs/mine.yaml:14" */
    char *anchor;
    int64_t bytes;             /* memory size with its aliases expanded */
    struct YamlNode *previous; /* in the pool */
} YamlNode;

/* Owns nodes, which aliases share. Zero-initialize it. */
typedef struct {
    YamlNode *newest;
    int64_t bytes; /* of all its nodes, and again for each use of an alias */
} NodePool;

/* Parses one document, in UTF-8 or UTF-16; an empty one is a NODE_NULL. Error messages start with
 * `source` and the line number. `is_value` marks a single value, such as an override's, and omits
 * the line number. */
const YamlNode *parse_yaml(NodePool *pool, const char *text, size_t bytes, const char *source,
                           bool is_value);

/* The same for a file or a pipe. Returns null and sets errno if it cannot be read: EFBIG if it
 * exceeds MAX_YAML_FILE_BYTES. */
constexpr int MAX_YAML_FILE_BYTES = 1 << 20;
const YamlNode *parse_yaml_file(NodePool *pool, const char *path);

void node_pool_free(NodePool *pool);

/* Where a list is expected, any other node is treated as a list of one item. */
static inline int node_count_items(const YamlNode *node) {
    return node->kind == NODE_LIST ? node->count : 1;
}
static inline const YamlNode *node_get_item(const YamlNode *node, int index) {
    return node->kind == NODE_LIST ? node->items[index] : node;
}

/* Returns the value of `key`, or null if it is absent or `node` is not a map. */
const YamlNode *node_lookup(const YamlNode *node, const char *key);

/* Returns a copy of `map`, which may be null for an empty map, with `key` set to `value`. A
 * NODE_NULL `value` removes the key. */
const YamlNode *yaml_set_key(NodePool *pool, const YamlNode *map, const char *key,
                             const YamlNode *value);

/* Returns `text` as a double-quoted scalar on one line. The caller frees it. */
char *quote_yaml_string(const char *text);

const char *get_libyaml_version(void);
