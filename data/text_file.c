/* A text file is one document: BYTES_BEGIN, its bytes, BYTES_END. */
#include "base/heap.h"
#include "base/strings.h"
#include "data/dataset.h"
#include "data/file_format.h"
#include "io/raw_file.h"

typedef struct {
    RawFile raw;
    int64_t token_count;
} TextFile;

static void *text_open(const char *path) {
    TextFile *file = NEW(TextFile, 1);
    file->raw = raw_open(path);
    file->token_count = file->raw.bytes + 2;
    return file;
}

static void text_close(void *reader) {
    raw_close(((TextFile *)reader)->raw);
    free(reader);
}

static FileMetadata text_describe(void *reader) {
    const TextFile *file = reader;
    return (FileMetadata){.document_count = 1,
                          .token_count = file->token_count,
                          .vocab_size = BYTES_VOCAB,
                          .tokenizer.label = duplicate_string(BYTES_TOKENIZER)};
}

static bool text_read_offsets(void *reader, int64_t *offsets) {
    const TextFile *file = reader;
    offsets[0] = 0;
    offsets[1] = file->token_count;
    return true;
}

static bool text_read_tokens(void *reader, Range tokens, int64_t *ids) {
    const TextFile *file = reader;
    Range content = intersect_ranges(tokens, (Range){1, file->token_count - 2});
    if (tokens.first == 0)
        *ids++ = BYTES_BEGIN;
    if (tokens.first + tokens.count == file->token_count)
        ids[content.count] = BYTES_END;
    return raw_read(file->raw, content.first - 1, RAW_U8, content.count, ids);
}

const FileFormat TEXT_FORMAT = {.name = "text",
                                .open = text_open,
                                .close = text_close,
                                .describe = text_describe,
                                .read_offsets = text_read_offsets,
                                .read_tokens = text_read_tokens};
