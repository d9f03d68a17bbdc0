#include "checkpoints/hugging_face/tokenizer_merge.h"

#include "base/strings.h"
#include "checkpoints/hugging_face/tokenizer_settings.h"

static bool has_chat_template(const TokenizerRecord *record) {
    json_t *templates = get_chat_templates(&record->files);
    bool has_template = json_object_size(templates) > 0;
    json_decref(templates);
    return has_template;
}

static void copy_vocabulary(FileSet *destination, const FileSet *source) {
    for (const KnownFile *file = KNOWN_FILES; file->name; file++)
        if (file->role == ROLE_VOCABULARY)
            file_set_copy_file(destination, source, file->name);
    json_t *settings = parse_settings(source, TOKENIZER_CONFIG_FILE);
    json_t *added = json_get_optional(settings, "added_tokens_decoder");
    if (added)
        set_setting(destination, TOKENIZER_CONFIG_FILE, "added_tokens_decoder", json_incref(added));
    json_decref(settings);
}

static void copy_templates(FileSet *destination, const FileSet *source) {
    for (int i = destination->count - 1; i >= 0; i--)
        if (get_file_role(destination->items[i].name) == ROLE_TEMPLATE)
            file_set_put(destination, destination->items[i].name, (FileBuffer){});
    for (int i = 0; i < source->count; i++)
        if (get_file_role(source->items[i].name) == ROLE_TEMPLATE)
            file_set_copy_file(destination, source, source->items[i].name);
}

/* A template refers to tokens that the settings define, so both come from the same record. */
static FileSet merge_files(const TokenizerRecord *record, const TokenizerRecord *later,
                           TokenizerRelation relation, bool *is_from_later) {
    bool is_known = has_tokenizer_files(&record->files) || is_bytes_tokenizer(record->label);
    bool has_later_files = has_tokenizer_files(&later->files);
    bool is_extended = relation == TOKENIZER_SUPERSET || (has_later_files && !is_known);
    *is_from_later = (later->has_conversations &&
                      (has_later_files || !is_known || is_bytes_tokenizer(later->label))) ||
                     (is_extended && !has_chat_template(record));
    FileSet files = file_set_copy(*is_from_later ? &later->files : &record->files);
    if (*is_from_later ? relation == TOKENIZER_SUBSET : is_extended)
        copy_vocabulary(&files, *is_from_later ? &record->files : &later->files);
    /* A model keeps its generation settings. */
    if (file_set_get(&record->files, GENERATION_CONFIG_FILE).data)
        file_set_copy_file(&files, &record->files, GENERATION_CONFIG_FILE);
    if (!file_set_get(&files, MODEL_CONFIG_FILE).data)
        file_set_copy_file(&files, &record->files, MODEL_CONFIG_FILE);
    return files;
}

static bool has_same_files(const FileSet *first, const FileSet *second) {
    bool is_same = first->count == second->count;
    for (int i = 0; is_same && i < first->count; i++)
        is_same =
            is_same_buffer(first->items[i].content, file_set_get(second, first->items[i].name));
    return is_same;
}

void tokenizer_record_merge(TokenizerRecord *record, const TokenizerRecord *later,
                            TokenizerRelation relation) {
    REQUIRE(relation != TOKENIZER_DIFFERENT);
    bool is_from_later = false;
    FileSet files = merge_files(record, later, relation, &is_from_later);
    if (is_from_later)
        add_configured_stop_tokens(record, record);
    tokenizer_record_add_stop_tokens(record, later);

    const char *digest = later->digest && has_same_files(&files, &later->files) ? later->digest
                         : has_same_files(&files, &record->files)               ? record->digest
                                                                                : nullptr;
    char *digest_copy = duplicate_string(digest);
    free(record->digest);
    record->digest = digest_copy;
    file_set_free(&record->files);
    record->files = files;
    record->has_conversations |= later->has_conversations;
    if (!record->label)
        record->label = duplicate_string(later->label);
}

void tokenizer_record_override(TokenizerRecord *record, const TokenizerRecord *requested,
                               TokenizerRelation relation) {
    if (record->has_conversations && has_tokenizer_files(&record->files)) {
        tokenizer_record_merge(record, requested, relation);
        return;
    }
    TokenizerRecord later = tokenizer_record_copy(requested);
    if (record->has_conversations)
        copy_templates(&later.files, &record->files);
    free(record->label);
    record->label = nullptr;
    later.has_conversations = true; /* so that its template and settings apply */
    tokenizer_record_merge(record, &later, relation);
    tokenizer_record_free(&later);
}
