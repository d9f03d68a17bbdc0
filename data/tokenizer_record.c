#include "data/tokenizer_record.h"

#include "base/strings.h"

#include <fnmatch.h>
#include <string.h>

const KnownFile KNOWN_FILES[] = {
    {MODEL_CONFIG_FILE, ROLE_MODEL},
    {GENERATION_CONFIG_FILE, ROLE_MODEL},
    {TOKENIZER_FILE, ROLE_VOCABULARY},
    {"tokenizer.model", ROLE_VOCABULARY},
    {"tekken.json", ROLE_VOCABULARY},
    {"vocab.json", ROLE_VOCABULARY},
    {"merges.txt", ROLE_VOCABULARY},
    {"added_tokens.json", ROLE_VOCABULARY},
    {TOKENIZER_CONFIG_FILE, ROLE_SETTINGS},
    {"special_tokens_map.json", ROLE_SETTINGS},
    {TOKENIZER_MODULE ".py", ROLE_SETTINGS},
    {CHAT_TEMPLATE_FILE, ROLE_TEMPLATE},
    {},
};

FileRole get_file_role(const char *name) {
    for (const KnownFile *file = KNOWN_FILES; file->name; file++)
        if (strcmp(name, file->name) == 0)
            return file->role;
    bool is_template = fnmatch(NAMED_TEMPLATE_DIRECTORY "/*.jinja", name, FNM_PATHNAME) == 0;
    return is_template ? ROLE_TEMPLATE : ROLE_NONE;
}

bool has_tokenizer_files(const FileSet *files) {
    for (int i = 0; i < files->count; i++) {
        FileRole role = get_file_role(files->items[i].name);
        if (role == ROLE_VOCABULARY || role == ROLE_SETTINGS)
            return true;
    }
    return false;
}

bool is_bytes_tokenizer(const char *label) { return label && strcmp(label, BYTES_TOKENIZER) == 0; }

void tokenizer_record_add_stop_token(TokenizerRecord *record, int64_t id) {
    int64_t index = 0, count = record->stop_token_count;
    while (index < count && record->stop_token_ids[index] < id)
        index++;
    if (index < count && record->stop_token_ids[index] == id)
        return;
    if (count == MAX_STOP_TOKENS)
        raise_input_error("the model and its data have more than %d stop tokens", MAX_STOP_TOKENS);
    int64_t *ids = heap_resize(record->stop_token_ids, count + 1, sizeof *ids);
    memmove(ids + index + 1, ids + index, (size_t)(count - index) * sizeof *ids);
    ids[index] = id;
    record->stop_token_ids = ids;
    record->stop_token_count++;
}

void tokenizer_record_add_stop_tokens(TokenizerRecord *record, const TokenizerRecord *source) {
    for (int64_t i = 0; i < source->stop_token_count; i++)
        tokenizer_record_add_stop_token(record, source->stop_token_ids[i]);
}

TokenizerRecord tokenizer_record_copy(const TokenizerRecord *record) {
    TokenizerRecord copy = {.label = duplicate_string(record->label),
                            .digest = duplicate_string(record->digest),
                            .files = file_set_copy(&record->files),
                            .has_conversations = record->has_conversations};
    tokenizer_record_add_stop_tokens(&copy, record);
    return copy;
}

void tokenizer_record_free(TokenizerRecord *record) {
    free(record->label);
    free(record->digest);
    file_set_free(&record->files);
    free(record->stop_token_ids);
    *record = (TokenizerRecord){};
}
