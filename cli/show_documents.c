#include "cli/show_documents.h"

#include "base/escape.h"
#include "base/strings.h"
#include "checkpoints/hugging_face/tokenizer_settings.h"
#include "cli/prepare.h"
#include "io/json_build.h"

#include <stdio.h>
#include <string.h>

#define TARGET_OPEN "⟦"
#define TARGET_CLOSE "⟧"

/* Returns the byte count of the UTF-8 character at the start of `ids`, or 0 if it is invalid. */
static int get_character_length(const int32_t *ids, int64_t count) {
    char character[5] = "";
    for (int i = 0; i < min64(4, count) && ids[i] < BYTES_BEGIN; i++) {
        character[i] = (char)ids[i];
        if (is_utf8(character))
            return i + 1;
    }
    return 0;
}

static json_t *decode_bytes(const int32_t *ids, int64_t count) {
    char *text = nullptr;
    size_t bytes = 0;
    FILE *stream = open_memstream(&text, &bytes);
    for (int64_t i = 0; stream && i < count;) {
        int length = get_character_length(ids + i, count - i);
        for (int offset = 0; offset < length; offset++)
            fputc(ids[i + offset], stream);
        if (ids[i] == BYTES_BEGIN || ids[i] == BYTES_END)
            fputs(ids[i] == BYTES_BEGIN ? "<begin>" : "<end>", stream);
        else if (length == 0)
            fprintf(stream, ids[i] < BYTES_BEGIN ? "\\x%02x" : "<id %d>", ids[i]);
        i += max64(1, length);
    }
    if (!stream || ferror(stream) || fclose(stream) != 0)
        raise_runtime_error("out of host memory");
    json_t *value = json_stringn(text, bytes);
    free(text);
    return value;
}

static json_t *make_segment(const int32_t *ids, int64_t count, bool is_target, bool is_bytes,
                            bool needs_ids) {
    json_t *segment = json_object();
    json_put(segment, "is_target", json_boolean(is_target));
    if (is_bytes)
        json_put(segment, "text", decode_bytes(ids, count));
    if (is_bytes && !needs_ids)
        return segment;
    json_t *list = json_array();
    for (int64_t i = 0; i < count; i++)
        json_push(list, json_integer(ids[i]));
    json_put(segment, "ids", list);
    return segment;
}

static json_t *read_document(Dataset *dataset, int64_t index, bool is_bytes, bool needs_ids) {
    int64_t length = dataset_get_document_length(dataset, index);
    int32_t *ids = NEW(int32_t, length);
    bool *is_target = NEW(bool, length);
    dataset_read_document(dataset, index, ids, is_target);
    json_t *segments = json_array(), *document = json_object();
    for (int64_t first = 0, end = 0; first < length; first = end) {
        while (end < length && is_target[end] == is_target[first])
            end++;
        json_push(segments,
                  make_segment(ids + first, end - first, is_target[first], is_bytes, needs_ids));
    }
    json_put(document, "tokens", json_integer(length));
    json_put(document, "segments", segments);
    free(is_target);
    free(ids);
    return document;
}

/* prepare/longship_prepare/decode.py describes the request and the reply. */
static json_t *make_request(const json_t *documents, const TokenizerRecord *tokenizer) {
    json_t *request = json_object(), *added = json_object(), *all_ids = json_array();
    char *text = json_decode_text(file_set_get(&tokenizer->files, TOKENIZER_FILE));
    json_put(request, "tokenizer", json_make_string(text));
    free(text);
    json_t *settings = parse_settings(&tokenizer->files, TOKENIZER_CONFIG_FILE), *value = nullptr;
    json_t *configured = json_get_optional(settings, "added_tokens_decoder");
    const char *id = nullptr;
    json_object_foreach (configured, id, value)
        json_put(added, id, json_make_string(json_get_string(json_get_optional(value, "content"))));
    json_decref(settings);
    for (size_t i = 0; i < json_array_size(documents); i++) {
        json_t *segments = json_get_optional(json_array_get(documents, i), "segments");
        json_t *ids = json_array();
        for (size_t index = 0; index < json_array_size(segments); index++)
            json_push(ids, json_incref(json_get_optional(json_array_get(segments, index), "ids")));
        json_push(all_ids, ids);
    }
    json_put(request, "added_tokens", added);
    json_put(request, "documents", all_ids);
    return request;
}

static void add_decoded_texts(json_t *documents, const TokenizerRecord *tokenizer) {
    json_t *reply = call_python_package("--decode", make_request(documents, tokenizer));
    if (!reply)
        warn("showing token ids: decoding them needs the Python package that `longship prepare` "
             "runs, of this release");
    for (size_t i = 0; i < json_array_size(reply); i++) {
        json_t *segments = json_get_optional(json_array_get(documents, i), "segments");
        json_t *texts = json_array_get(reply, i);
        for (size_t index = 0; index < json_array_size(segments); index++)
            if (json_is_string(json_array_get(texts, index)))
                json_put(json_array_get(segments, index), "text",
                         json_incref(json_array_get(texts, index)));
    }
    json_decref(reply);
}

json_t *decode_documents(Dataset *dataset, const TokenizerRecord *tokenizer, int64_t count,
                         bool needs_ids) {
    bool is_bytes = is_bytes_tokenizer(tokenizer->label);
    json_t *documents = json_array();
    for (int64_t i = 0; i < min64(count, dataset_get_summary(dataset).document_count); i++)
        json_push(documents, read_document(dataset, i, is_bytes, needs_ids));
    if (!is_bytes && file_set_get(&tokenizer->files, TOKENIZER_FILE).data)
        add_decoded_texts(documents, tokenizer);
    return documents;
}

/* Keeps line breaks, and escapes every other control character. `text` is UTF-8, and may contain
 * U+0000. It is passed to `escape_string` in chunks that fit its buffer. */
static void print_text(const char *text, size_t bytes) {
    for (const char *end = text + bytes; text < end;) {
        char chunk[512];
        size_t length = 0;
        while (text[length] && text[length] != '\n' && length < sizeof chunk - 1)
            length++;
        while (length > 0 && (text[length] & 0xc0) == 0x80)
            length--;
        memcpy(chunk, text, length);
        chunk[length] = '\0';
        fputs(length ? escape_string(chunk).text : *text ? "\n" : "\\x00", stdout);
        text += length ? length : 1;
    }
}

static void print_segment(const json_t *segment, bool is_first) {
    const json_t *text = json_get_optional(segment, "text"),
                 *ids = json_get_optional(segment, "ids");
    bool is_target = json_is_true(json_get_optional(segment, "is_target"));
    printf("%s%s", text || is_first ? "" : " ", is_target ? TARGET_OPEN : "");
    if (text)
        print_text(json_string_value(text), json_string_length(text));
    for (size_t i = 0; !text && i < json_array_size(ids); i++)
        printf("%s%" JSON_INTEGER_FORMAT, i ? " " : "", json_integer_value(json_array_get(ids, i)));
    fputs(is_target ? TARGET_CLOSE : "", stdout);
}

void print_documents(const json_t *documents) {
    for (size_t i = 0; i < json_array_size(documents); i++) {
        const json_t *document = json_array_get(documents, i);
        const json_t *segments = json_get_optional(document, "segments");
        printf("\ndocument %zu: %" JSON_INTEGER_FORMAT " tokens, with targets in " TARGET_OPEN
               " " TARGET_CLOSE "\n",
               i + 1, json_integer_value(json_get_optional(document, "tokens")));
        for (size_t index = 0; index < json_array_size(segments); index++)
            print_segment(json_array_get(segments, index), index == 0);
        printf("\n");
    }
}
