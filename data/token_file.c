/* A token file is HDF5: /tokens, /offsets, an optional /loss_mask, vocab_size, and the tokenizer
 * record. docs/data.md defines it, and `longship prepare` writes it. */
#include "base/heap.h"
#include "base/strings.h"
#include "data/file_format.h"
#include "io/hdf5_reader.h"

#include <inttypes.h>
#include <string.h>

/* Unwritten chunks use no storage, so a tiny file can declare any count. Real offsets increase, and
 * compress by far less than this ratio. */
constexpr int MAX_OFFSETS_PER_BYTE = 1 << 10;

typedef struct {
    Hdf5Reader hdf5;
    Hdf5Vector tokens, offsets, mask;
} TokenFile;

static Hdf5Vector open_vector(const TokenFile *file, const char *name,
                              Hdf5ElementClass element_class) {
    Hdf5Vector vector = hdf5_vector_open(&file->hdf5, name, element_class);
    if (!vector.id)
        raise_input_error(
            "%s has no dataset /%s: a token file holds /tokens and /offsets (see docs/data.md)",
            file->hdf5.path, name);
    return vector;
}

static void check_counts(const TokenFile *file) {
    const char *path = file->hdf5.path;
    if (file->offsets.count == 0)
        raise_input_error("%s: /offsets is empty, but must run from 0 to the count of tokens",
                          path);
    check_file_counts(path, file->offsets.count - 1, file->tokens.count);
    int64_t bytes = hdf5_reader_get_bytes(&file->hdf5);
    if (file->offsets.count / MAX_OFFSETS_PER_BYTE > bytes)
        raise_input_error("%s is incomplete: its %s cannot hold the %" PRId64
                          " entries of /offsets",
                          path, format_bytes(bytes).text, file->offsets.count);
    if (file->mask.id && file->mask.count != file->tokens.count)
        raise_input_error("%s: /loss_mask has %" PRId64
                          " entries, but needs one for each of the %" PRId64 " tokens",
                          path, file->mask.count, file->tokens.count);
}

static void *token_file_open(const char *path) {
    TokenFile *file = NEW(TokenFile, 1);
    file->hdf5 = hdf5_reader_open(path);
    file->tokens = open_vector(file, "tokens", ELEMENTS_INTEGER);
    file->offsets = open_vector(file, "offsets", ELEMENTS_INTEGER);
    if (hdf5_reader_has(&file->hdf5, "loss_mask"))
        file->mask = open_vector(file, "loss_mask", ELEMENTS_NUMERIC);
    check_counts(file);
    return file;
}

static void token_file_close(void *reader) {
    TokenFile *file = reader;
    hdf5_vector_close(&file->hdf5, file->mask);
    hdf5_vector_close(&file->hdf5, file->offsets);
    hdf5_vector_close(&file->hdf5, file->tokens);
    hdf5_reader_close(&file->hdf5);
    free(file);
}

static TokenizerRecord read_tokenizer_attributes(const Hdf5Reader *file) {
    TokenizerRecord record = {.label = hdf5_read_string_attribute(file, "tokenizer"),
                              .digest = hdf5_read_string_attribute(file, "tokenizer_digest")};
    int64_t values[MAX_STOP_TOKENS];
    int64_t count = hdf5_read_ids_attribute(file, "stop_token_ids", values, MAX_STOP_TOKENS);
    for (int64_t i = 0; i < count; i++)
        tokenizer_record_add_stop_token(&record, values[i]);
    record.has_conversations =
        hdf5_read_ids_attribute(file, "has_conversations", values, 1) && values[0];
    return record;
}

static FileSet token_file_read_tokenizer_files(void *reader) {
    const Hdf5Reader *file = &((const TokenFile *)reader)->hdf5;
    FileSet files = {};
    int64_t total_bytes = 0;
    char *names = hdf5_reader_list(file, TOKENIZER_GROUP);
    for (const char *name = names; *name; name += strlen(name) + 1) {
        if (get_file_role(name) == ROLE_NONE)
            continue;
        char *path = format_string(TOKENIZER_GROUP "/%s", name);
        Hdf5Vector vector = open_vector(reader, path, ELEMENTS_INTEGER);
        if (vector.count > MAX_SMALL_FILE_BYTES - total_bytes)
            raise_input_error("%s: the files in /" TOKENIZER_GROUP " must take at most %s",
                              file->path, format_bytes(MAX_SMALL_FILE_BYTES).text);
        total_bytes += vector.count;
        FileBuffer content = {NEW(char, vector.count + 1), vector.count};
        if (vector.count && !hdf5_vector_read(file, vector, (Range){0, vector.count},
                                              H5T_NATIVE_UINT8, content.data))
            raise_input_error("%s: cannot read /%s: the file or its disk is corrupt", file->path,
                              path);
        file_set_put(&files, name, content);
        hdf5_vector_close(file, vector);
        free(path);
    }
    free(names);
    return files;
}

static FileMetadata token_file_describe(void *reader) {
    const TokenFile *file = reader;
    return (FileMetadata){.document_count = file->offsets.count - 1,
                          .token_count = file->tokens.count,
                          .vocab_size = hdf5_read_size_attribute(&file->hdf5, "vocab_size"),
                          .tokenizer = read_tokenizer_attributes(&file->hdf5),
                          .has_loss_mask = file->mask.id != 0};
}

/* Reads in parts, because HDF5 allocates a record for every chunk that one read touches. */
static bool token_file_read_offsets(void *reader, int64_t *offsets) {
    const TokenFile *file = reader;
    for (int64_t first = 0; first < file->offsets.count; first += READ_TOKENS) {
        Range part = {first, min64(READ_TOKENS, file->offsets.count - first)};
        if (!hdf5_vector_read(&file->hdf5, file->offsets, part, H5T_NATIVE_INT64, offsets + first))
            return false;
    }
    return true;
}

static bool token_file_read_tokens(void *reader, Range tokens, int64_t *ids) {
    const TokenFile *file = reader;
    return hdf5_vector_read(&file->hdf5, file->tokens, tokens, H5T_NATIVE_INT64, ids);
}

static bool token_file_read_mask(void *reader, Range tokens, double *mask) {
    const TokenFile *file = reader;
    return hdf5_vector_read(&file->hdf5, file->mask, tokens, H5T_NATIVE_DOUBLE, mask);
}

const FileFormat TOKEN_FILE_FORMAT = {.name = "HDF5",
                                      .open = token_file_open,
                                      .close = token_file_close,
                                      .describe = token_file_describe,
                                      .read_offsets = token_file_read_offsets,
                                      .read_tokens = token_file_read_tokens,
                                      .read_mask = token_file_read_mask,
                                      .read_tokenizer_files = token_file_read_tokenizer_files};
