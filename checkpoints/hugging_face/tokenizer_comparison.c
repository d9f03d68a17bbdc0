#include "checkpoints/hugging_face/tokenizer_comparison.h"

#include "base/heartbeat.h"
#include "base/integers.h"
#include "base/strings.h"
#include "checkpoints/hugging_face/tokenizer_settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* The table of tokens is indexed by id. */
constexpr int64_t MAX_TOKEN_ID = 1 << 26;

typedef struct {
    const char *label;
    json_t *root, *settings; /* tokenizer.json and tokenizer_config.json */
    const char **tokens;     /* (id_count): null for an unused id; the JSON owns the text */
    int64_t id_count, capacity, base_count;
} ParsedTokenizer;

static void set_token(ParsedTokenizer *tokenizer, double id, const char *token) {
    if (!(id >= 0 && id <= MAX_TOKEN_ID))
        raise_input_error(
            "the tokenizer \"%s\" has the id %.0f, but ids must be from 0 to %" PRId64,
            tokenizer->label, id, MAX_TOKEN_ID);
    int64_t index = (int64_t)id;
    if (index >= tokenizer->capacity) {
        tokenizer->capacity = max64(index + 1, 2 * tokenizer->capacity);
        tokenizer->tokens = (const char **)heap_resize((void *)tokenizer->tokens,
                                                       tokenizer->capacity, sizeof(char *));
    }
    while (tokenizer->id_count <= index)
        tokenizer->tokens[tokenizer->id_count++] = nullptr;
    tokenizer->tokens[index] = token;
}

static const char *get_token(const ParsedTokenizer *tokenizer, int64_t id) {
    return id < tokenizer->id_count ? tokenizer->tokens[id] : nullptr;
}

static ParsedTokenizer parse_tokenizer(const TokenizerRecord *record) {
    ParsedTokenizer tokenizer = {.label = record->label ? record->label : "of the model"};
    FileBuffer file = file_set_get(&record->files, TOKENIZER_FILE);
    if (!file.data)
        return tokenizer;
    char *source = format_string(TOKENIZER_FILE " of %s", tokenizer.label);
    tokenizer.root = json_parse_with_null_keys(file, source);
    tokenizer.settings = parse_settings(&record->files, TOKENIZER_CONFIG_FILE);
    free(source);
    record_heartbeat();

    /* An object of ids, or for Unigram a list of [token, score]. */
    json_t *vocabulary = json_get_optional(json_get_optional(tokenizer.root, "model"), "vocab"),
           *value = nullptr;
    tokenizer.base_count = (int64_t)(json_object_size(vocabulary) + json_array_size(vocabulary));
    const char *key = nullptr;
    size_t index = 0;
    json_object_foreach (vocabulary, key, value)
        set_token(&tokenizer, json_number_value(value), key);
    json_array_foreach(vocabulary, index, value)
        set_token(&tokenizer, (double)index, json_get_string(json_array_get(value, 0)));
    json_t *added = json_get_optional(tokenizer.root, "added_tokens");
    json_array_foreach(added, index, value)
        set_token(&tokenizer, json_number_value(json_get_optional(value, "id")),
                  json_get_string(json_get_optional(value, "content")));
    json_t *configured = json_get_optional(tokenizer.settings, "added_tokens_decoder");
    json_object_foreach (configured, key, value) {
        double id = strtod(key, nullptr);
        if (!(id >= 0 && id <= MAX_TOKEN_ID) || !get_token(&tokenizer, (int64_t)id))
            set_token(&tokenizer, id, json_get_string(json_get_optional(value, "content")));
    }
    return tokenizer;
}

static void free_tokenizer(ParsedTokenizer *tokenizer) {
    json_decref(tokenizer->root);
    json_decref(tokenizer->settings);
    free((void *)tokenizer->tokens);
}

PRINTF_LIKE(2, 3)
static TokenizerComparison make_comparison(TokenizerRelation relation, const char *format, ...) {
    TokenizerComparison comparison = {.relation = relation};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(comparison.difference, sizeof comparison.difference, format, arguments);
    va_end(arguments);
    return comparison;
}

static TokenizerComparison compare_ids(const ParsedTokenizer *first,
                                       const ParsedTokenizer *second) {
    TokenizerComparison result = {};
    for (int64_t id = 0; id < max64(first->id_count, second->id_count); id++) {
        const char *first_token = get_token(first, id), *second_token = get_token(second, id);
        if (first_token && second_token && strcmp(first_token, second_token) != 0)
            return make_comparison(TOKENIZER_DIFFERENT,
                                   "id %" PRId64 " is \"%.80s\" in the first and \"%.80s\" in the "
                                   "second",
                                   id, first_token, second_token);
        TokenizerRelation relation = first_token ? TOKENIZER_SUBSET : TOKENIZER_SUPERSET;
        if (!first_token == !second_token || relation == result.relation)
            continue;
        bool is_mutual = result.relation != TOKENIZER_SAME;
        result = make_comparison(is_mutual ? TOKENIZER_DIFFERENT : relation,
                                 "%s%sonly the %s has id %" PRId64 ", \"%.80s\"", result.difference,
                                 is_mutual ? ", and " : "", first_token ? "first" : "second", id,
                                 first_token ? first_token : second_token);
        if (is_mutual)
            break;
    }
    return result;
}

/* A merge is stored as "a b" or as ["a", "b"]. The caller frees the result. */
static char *format_merge(const json_t *merge) {
    if (json_is_string(merge))
        return duplicate_string(json_string_value(merge));
    return format_string("%s %s", json_get_string(json_array_get(merge, 0)),
                         json_get_string(json_array_get(merge, 1)));
}

static bool has_same_merges(const json_t *first, const json_t *second) {
    bool is_same = json_array_size(first) == json_array_size(second);
    for (size_t i = 0; is_same && i < json_array_size(first); i++) {
        char *first_merge = format_merge(json_array_get(first, i));
        char *second_merge = format_merge(json_array_get(second, i));
        is_same = strcmp(first_merge, second_merge) == 0;
        free(first_merge);
        free(second_merge);
    }
    return is_same;
}

/* Unigram's scores decide the segmentation. Writing a double as text may change its last digits. */
static bool has_same_scores(const json_t *first, const json_t *second) {
    for (size_t i = 0; i < json_array_size(first) && i < json_array_size(second); i++)
        if ((float)json_number_value(json_array_get(json_array_get(first, i), 1)) !=
            (float)json_number_value(json_array_get(json_array_get(second, i), 1)))
            return false;
    return true;
}

/* The part of tokenizer.json in which the segmentation of text differs, or null. */
static const char *find_different_rule(const ParsedTokenizer *first,
                                       const ParsedTokenizer *second) {
    const json_t *first_model = json_get_optional(first->root, "model");
    const json_t *second_model = json_get_optional(second->root, "model");
    if (!has_same_merges(json_get_optional(first_model, "merges"),
                         json_get_optional(second_model, "merges")))
        return "merges";
    if (!has_same_scores(json_get_optional(first_model, "vocab"),
                         json_get_optional(second_model, "vocab")))
        return "scores";
    return find_different_text_rule(first->root, first->settings, second->root, second->settings);
}

static TokenizerComparison compare_parsed(const TokenizerRecord *first_record,
                                          const TokenizerRecord *second_record) {
    ParsedTokenizer first = parse_tokenizer(first_record), second = parse_tokenizer(second_record);
    TokenizerComparison result = compare_ids(&first, &second);
    const char *rule =
        result.relation == TOKENIZER_DIFFERENT ? nullptr : find_different_rule(&first, &second);
    if (rule)
        result = make_comparison(TOKENIZER_DIFFERENT, "they differ in their %s", rule);
    free_tokenizer(&first);
    free_tokenizer(&second);
    return result;
}

static bool has_same_file(const TokenizerRecord *first, const TokenizerRecord *second,
                          const char *name) {
    return is_same_buffer(file_set_get(&first->files, name), file_set_get(&second->files, name));
}

TokenizerComparison compare_tokenizers(const TokenizerRecord *first,
                                       const TokenizerRecord *second) {
    if (is_bytes_tokenizer(first->label) != is_bytes_tokenizer(second->label))
        return make_comparison(TOKENIZER_DIFFERENT, "only the %s reads text as bytes",
                               is_bytes_tokenizer(first->label) ? "first" : "second");
    /* The first vocabulary file that both have decides, and tokenizer.json is listed first. */
    for (const KnownFile *file = KNOWN_FILES; file->name; file++) {
        if (file->role != ROLE_VOCABULARY || !file_set_get(&first->files, file->name).data ||
            !file_set_get(&second->files, file->name).data)
            continue;
        bool is_same = has_same_file(first, second, file->name);
        if (strcmp(file->name, TOKENIZER_FILE) == 0 &&
            !(is_same && has_same_file(first, second, TOKENIZER_CONFIG_FILE)))
            return compare_parsed(first, second);
        return is_same ? (TokenizerComparison){}
                       : make_comparison(TOKENIZER_DIFFERENT, "their %s differs", file->name);
    }
    if (first->label && second->label && strcmp(first->label, second->label) == 0)
        return (TokenizerComparison){};
    return make_comparison(TOKENIZER_UNKNOWN, "there is no " TOKENIZER_FILE " of both to compare");
}

VocabularySize get_vocabulary_size(const TokenizerRecord *record) {
    ParsedTokenizer tokenizer = parse_tokenizer(record);
    VocabularySize size = {tokenizer.base_count, tokenizer.id_count};
    free_tokenizer(&tokenizer);
    return size;
}

int64_t find_token_id(const TokenizerRecord *record, const char *token) {
    ParsedTokenizer tokenizer = parse_tokenizer(record);
    int64_t id = tokenizer.id_count - 1;
    while (id >= 0 && !(tokenizer.tokens[id] && strcmp(tokenizer.tokens[id], token) == 0))
        id--;
    free_tokenizer(&tokenizer);
    return id;
}

bool has_byte_ids(const TokenizerRecord *record) {
    ParsedTokenizer tokenizer = parse_tokenizer(record);
    bool has_all = true;
    for (int byte = '!'; has_all && byte <= '~'; byte++) {
        const char *token = get_token(&tokenizer, byte);
        char fallback[8];
        snprintf(fallback, sizeof fallback, "<0x%02X>", byte);
        has_all = token && ((token[0] == byte && !token[1]) || strcmp(token, fallback) == 0);
    }
    free_tokenizer(&tokenizer);
    return has_all;
}
