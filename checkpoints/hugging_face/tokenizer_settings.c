#include "checkpoints/hugging_face/tokenizer_settings.h"

#include "base/integers.h"
#include "base/strings.h"
#include "io/json_build.h"

#include <string.h>

json_t *parse_settings(const FileSet *files, const char *name) {
    return json_try_parse_with_null_keys(file_set_get(files, name));
}

/* Where the value of a key of the outermost object starts, or null. `json` must be valid. */
static const char *find_value(const char *json, const char *key) {
    const char *value = nullptr, *string = json;
    size_t key_length = strlen(key);
    int depth = 0;
    for (const char *cursor = json; *cursor; cursor++) {
        depth += (*cursor == '{') - (*cursor == '}');
        if (*cursor == '"')
            for (string = ++cursor; *cursor != '"'; cursor++)
                cursor += *cursor == '\\';
        else if (*cursor == ':' && depth == 1 && strncmp(string, key, key_length) == 0 &&
                 string[key_length] == '"')
            value = cursor + 1 + strspn(cursor + 1, " \t\r\n");
    }
    return value;
}

/* The end of the value that starts at `cursor`, which is a member of an object. */
static const char *skip_value(const char *cursor) {
    for (int depth = 0; depth > 0 || !strchr(",} \t\r\n", *cursor); cursor++) {
        depth += (*cursor == '{' || *cursor == '[') - (*cursor == '}' || *cursor == ']');
        if (*cursor == '"')
            for (cursor++; *cursor != '"'; cursor++)
                cursor += *cursor == '\\';
    }
    return cursor;
}

void set_setting(FileSet *files, const char *name, const char *key, json_t *value) {
    FileBuffer file = file_set_get(files, name);
    json_t *settings = parse_settings(files, name);
    if (file.data && !settings)
        raise_input_error("cannot set %s in the tokenizer's %s, which is not a JSON object", key,
                          name);
    char *original = file.data ? json_decode_text(file) : duplicate_string("{}\n");
    char *value_text = json_dumps(value, JSON_ENCODE_ANY), *edited = nullptr;
    const char *start = find_value(original, key), *end = strrchr(original, '}');
    if (start) {
        edited = format_string("%.*s%s%s", (int)(start - original), original, value_text,
                               skip_value(start));
    } else {
        const char *last = end;
        while (strchr(" \t\r\n", last[-1]))
            last--;
        edited = format_string("%.*s%s\n  \"%s\": %s\n%s", (int)(last - original), original,
                               json_object_size(settings) ? "," : "", key, value_text, end);
    }
    file_set_put(files, name, (FileBuffer){edited, (int64_t)strlen(edited)});
    free(value_text);
    free(original);
    json_decref(settings);
    json_decref(value);
}

/* Whether the `tokenizers` library treats `key` with this value as if it were absent. */
static bool is_default(const char *key, const json_t *value) {
    if (!value || strcmp(key, "trim_offsets") == 0 || strcmp(key, "str_rep") == 0)
        return true; /* these two never change ids */
    if (strcmp(key, "use_regex") == 0 || strcmp(key, "split") == 0 ||
        strcmp(key, "add_prefix_space") == 0)
        return json_is_true(value);
    if (strcmp(key, "prepend_scheme") == 0)
        return strcmp(json_get_string(value), "always") == 0;
    return json_is_null(value) || json_is_false(value) ||
           (json_is_string(value) && json_string_length(value) == 0);
}

/* A copy of `rule` without defaults, and with a Sequence of one step or none replaced by that. */
static json_t *canonicalize_rule(json_t *rule) {
    json_t *steps = json_get_optional(rule, "normalizers"), *value = nullptr;
    steps = steps ? steps : json_get_optional(rule, "pretokenizers");
    if (steps && json_array_size(steps) <= 1)
        return canonicalize_rule(json_array_get(steps, 0));
    if (json_is_array(rule)) {
        json_t *list = json_array();
        for (size_t i = 0; i < json_array_size(rule); i++)
            json_push(list, canonicalize_rule(json_array_get(rule, i)));
        return list;
    }
    if (!json_is_object(rule))
        return rule ? json_incref(rule) : json_null();
    json_t *object = json_object();
    const char *key = nullptr;
    json_object_foreach (rule, key, value)
        if (!is_default(key, value))
            json_set(object, "{so}", key, canonicalize_rule(value));
    return object;
}

static bool has_same_rule(const json_t *first, const json_t *second, const char *key) {
    if (is_default(key, json_get_optional(first, key)) &&
        is_default(key, json_get_optional(second, key)))
        return true;
    json_t *first_rule = canonicalize_rule(json_get_optional(first, key));
    json_t *second_rule = canonicalize_rule(json_get_optional(second, key));
    bool is_same = json_equal(first_rule, second_rule);
    json_decref(first_rule);
    json_decref(second_rule);
    return is_same;
}

/* These classes of transformers take only the vocabulary and merges from tokenizer.json, and build
 * the other rules themselves. Saving such a tokenizer again writes the class's rules. */
static const char *get_overriding_class(const json_t *settings) {
    static const char *const classes[] = {"LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer",
                                          "GemmaTokenizer", "GPTNeoXTokenizer"};
    const char *name = json_get_string(json_get_optional(settings, "tokenizer_class"));
    for (int i = 0; i < COUNT_OF(classes); i++)
        if (strncmp(name, classes[i], strlen(classes[i])) == 0)
            return classes[i];
    return nullptr;
}

const char *find_different_text_rule(const json_t *first, const json_t *first_settings,
                                     const json_t *second, const json_t *second_settings) {
    const char *class = get_overriding_class(first_settings);
    if (class && class == get_overriding_class(second_settings)) {
        const json_t *first_value = json_get_optional(first_settings, "add_prefix_space");
        const json_t *second_value = json_get_optional(second_settings, "add_prefix_space");
        bool differs = first_value && second_value && !json_equal(first_value, second_value);
        return differs ? "add_prefix_space" : nullptr;
    }
    static const char *const steps[] = {"normalizer", "pre_tokenizer"};
    for (int i = 0; i < COUNT_OF(steps); i++)
        if (!has_same_rule(first, second, steps[i]))
            return steps[i];
    static const char *const options[] = {"unk_token",
                                          "byte_fallback",
                                          "ignore_merges",
                                          "fuse_unk",
                                          "continuing_subword_prefix",
                                          "end_of_word_suffix"};
    for (int i = 0; i < COUNT_OF(options); i++)
        if (!has_same_rule(json_get_optional(first, "model"), json_get_optional(second, "model"),
                           options[i]))
            return options[i];
    return nullptr;
}

/* Jinja reads \r\n as \n, and drops one newline at the end. */
static void put_template(json_t *templates, const char *name, const char *source) {
    char *text = duplicate_string(source), *end = text;
    for (const char *cursor = source; *cursor; cursor++)
        if (cursor[0] != '\r' || cursor[1] != '\n')
            *end++ = *cursor;
    size_t length = (size_t)(end - text) - (end > text && end[-1] == '\n');
    REQUIRE(json_object_set_new_nocheck(templates, name, json_stringn_nocheck(text, length)) == 0);
    free(text);
}

json_t *get_chat_templates(const FileSet *files) {
    json_t *templates = json_object();
    for (int i = 0; i < files->count; i++) {
        const NamedFile *file = &files->items[i];
        if (get_file_role(file->name) != ROLE_TEMPLATE)
            continue;
        const char *slash = strchr(file->name, '/');
        char *name = slash
                         ? format_string("%.*s", (int)(strrchr(slash, '.') - slash - 1), slash + 1)
                         : duplicate_string("default");
        put_template(templates, name, file->content.data);
        free(name);
    }
    /* Any template file takes priority over all the templates in the config. */
    if (json_object_size(templates) > 0)
        return templates;
    json_t *settings = parse_settings(files, TOKENIZER_CONFIG_FILE), *entry = nullptr;
    json_t *configured = json_get_optional(settings, "chat_template");
    if (json_is_string(configured))
        put_template(templates, "default", json_string_value(configured));
    size_t index = 0;
    json_array_foreach(configured, index, entry)
        put_template(templates, json_get_string(json_get_optional(entry, "name")),
                     json_get_string(json_get_optional(entry, "template")));
    json_decref(settings);
    return templates;
}

static void add_stop_token(TokenizerRecord *record, const json_t *id) {
    if (json_is_number(id) && json_number_value(id) >= 0 && json_number_value(id) <= INT32_MAX)
        tokenizer_record_add_stop_token(record, (int64_t)json_number_value(id));
}

void add_configured_stop_tokens(TokenizerRecord *destination, const TokenizerRecord *record) {
    static const char *const names[] = {MODEL_CONFIG_FILE, GENERATION_CONFIG_FILE};
    for (int i = 0; i < COUNT_OF(names); i++) {
        json_t *config = parse_settings(&record->files, names[i]);
        json_t *ids = json_get_optional(config, "eos_token_id");
        add_stop_token(destination, ids);
        for (size_t index = 0; index < json_array_size(ids); index++)
            add_stop_token(destination, json_array_get(ids, index));
        json_decref(config);
    }
}

void add_special_stop_tokens(TokenizerRecord *record, const int32_t *candidates, int64_t count) {
    json_t *tokenizer = count > 0 ? parse_settings(&record->files, TOKENIZER_FILE) : nullptr;
    json_t *added = json_get_optional(tokenizer, "added_tokens");
    for (size_t index = 0; index < json_array_size(added); index++) {
        json_t *token = json_array_get(added, index);
        for (int64_t i = 0; json_is_true(json_get_optional(token, "special")) && i < count; i++)
            if (json_number_value(json_get_optional(token, "id")) == candidates[i])
                tokenizer_record_add_stop_token(record, candidates[i]);
    }
    json_decref(tokenizer);
}
