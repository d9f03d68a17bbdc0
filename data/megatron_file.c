/* A Megatron indexed dataset, identified by NAME.bin, which has only tokens. NAME.idx has a header,
 * each sequence's length, each sequence's byte offset, and each document's first sequence. */
#include "base/heap.h"
#include "base/strings.h"
#include "data/file_format.h"
#include "io/raw_file.h"

#include <inttypes.h>
#include <stdckdint.h>
#include <string.h>

/* Byte offsets of the header fields. */
constexpr int VERSION_OFFSET = 9;
constexpr int TYPE_OFFSET = 17;
constexpr int COUNTS_OFFSET = 18;
constexpr int HEADER_BYTES = 34;

constexpr int BUFFER_LENGTH = 1 << 12;

typedef struct {
    const char *path;
    char *index_path;
    RawFile raw;
    RawType type;
    int64_t sequence_count, document_count;
} MegatronFile;

[[noreturn]] static void reject_index(const MegatronFile *file, const char *reason) {
    raise_input_error("%s is a corrupt or incomplete Megatron index (%s): write or copy it again",
                      file->index_path, reason);
}

static RawType get_token_type(const MegatronFile *file, int64_t code) {
    static const struct {
        int code;
        RawType type;
    } types[] = {{1, RAW_U8}, {2, RAW_I8}, {3, RAW_I16}, {4, RAW_I32}, {5, RAW_I64}, {8, RAW_U16}};
    for (int i = 0; i < COUNT_OF(types); i++)
        if (types[i].code == code)
            return types[i].type;
    raise_input_error("%s declares the token type %" PRId64
                      "%s, but tokens must be integers: 1 to 5, or 8",
                      file->index_path, code, code == 6 || code == 7 ? " (floats)" : "");
}

static void read_header(MegatronFile *file, RawFile index) {
    int64_t magic[VERSION_OFFSET], version = 0, code = 0, counts[2];
    if (!raw_read(index, 0, RAW_U8, VERSION_OFFSET, magic) ||
        !raw_read(index, VERSION_OFFSET, RAW_I64, 1, &version) ||
        !raw_read(index, TYPE_OFFSET, RAW_U8, 1, &code) ||
        !raw_read(index, COUNTS_OFFSET, RAW_I64, 2, counts))
        reject_index(file, index.bytes ? "it ends within its header" : "it is empty");
    for (int i = 0; i < VERSION_OFFSET; i++)
        if (magic[i] != MEGATRON_MAGIC[i])
            raise_input_error("%s is beside %s, but is not a Megatron index, which starts with %s",
                              file->index_path, file->path, MEGATRON_MAGIC);
    if (version != 1)
        raise_input_error("%s is a Megatron index of version %" PRId64 ", and only 1 is known",
                          file->index_path, version);
    file->type = get_token_type(file, code);

    int64_t sequence_count = counts[0], entry_count = counts[1];
    if (sequence_count < 0 || sequence_count > index.bytes || entry_count < 1 ||
        entry_count > index.bytes ||
        index.bytes != HEADER_BYTES + 12 * sequence_count + 8 * entry_count)
        reject_index(file, format_string("%" PRId64 " bytes do not fit its counts, %" PRId64
                                         " and %" PRId64,
                                         index.bytes, sequence_count, entry_count));
    file->sequence_count = sequence_count;
    file->document_count = entry_count - 1;
}

static void *megatron_open(const char *path) {
    MegatronFile *file = NEW(MegatronFile, 1);
    file->path = path;
    file->index_path = format_string("%.*s.idx", (int)(strlen(path) - strlen(".bin")), path);
    RawFile index = raw_open(file->index_path);
    read_header(file, index);
    raw_close(index);
    file->raw = raw_open(path);
    check_file_counts(path, file->document_count, file->raw.bytes / get_raw_type_bytes(file->type));
    return file;
}

static void megatron_close(void *reader) {
    MegatronFile *file = reader;
    raw_close(file->raw);
    free(file->index_path);
    free(file);
}

static FileMetadata megatron_describe(void *reader) {
    const MegatronFile *file = reader;
    return (FileMetadata){.document_count = file->document_count,
                          .token_count = file->raw.bytes / get_raw_type_bytes(file->type)};
}

/* A buffered sequential reader of one array of the index. */
typedef struct {
    RawFile index;
    int64_t offset, count;
    RawType type;
    int64_t read_count, values[BUFFER_LENGTH];
} ArrayReader;

static int64_t read_next_value(const MegatronFile *file, ArrayReader *array) {
    int64_t next = array->read_count++;
    if (next % BUFFER_LENGTH == 0 &&
        !raw_read(array->index, array->offset + next * get_raw_type_bytes(array->type), array->type,
                  min64(BUFFER_LENGTH, array->count - next), array->values))
        reject_index(file, "it cannot be read");
    return array->values[next % BUFFER_LENGTH];
}

static bool megatron_read_offsets(void *reader, int64_t *offsets) {
    const MegatronFile *file = reader;
    RawFile index = raw_open(file->index_path);
    int64_t sequence_count = file->sequence_count, token_bytes = get_raw_type_bytes(file->type),
            bytes = 0;
    ArrayReader lengths = {index, HEADER_BYTES, sequence_count, .type = RAW_I32};
    ArrayReader byte_offsets = {index, HEADER_BYTES + 4 * sequence_count, sequence_count,
                                .type = RAW_I64};
    ArrayReader first_sequences = {index, HEADER_BYTES + 12 * sequence_count,
                                   file->document_count + 1, .type = RAW_I64};
    for (int64_t document = 0; document <= file->document_count; document++) {
        int64_t first = read_next_value(file, &first_sequences);
        int64_t min_first = document == file->document_count ? sequence_count : lengths.read_count;
        int64_t max_first = document == 0 ? 0 : sequence_count;
        if (first < min_first || first > max_first)
            reject_index(file, format_string("document %" PRId64 " starts at sequence %" PRId64
                                             ", but they must run in order from 0 to %" PRId64,
                                             document, first, sequence_count));
        while (lengths.read_count < first) {
            int64_t length = read_next_value(file, &lengths);
            if (read_next_value(file, &byte_offsets) != bytes || length < 0)
                reject_index(file, format_string("sequence %" PRId64 " has a negative length, or "
                                                 "does not start where the one before ends",
                                                 lengths.read_count - 1));
            if (ckd_add(&bytes, bytes, length * token_bytes))
                reject_index(file, "its lengths add up to more than a file can hold");
        }
        offsets[document] = bytes / token_bytes;
    }
    if (bytes != file->raw.bytes)
        raise_input_error("%s has %" PRId64 " bytes, but %s lists %" PRId64
                          ": it is truncated, or they are not a pair",
                          file->path, file->raw.bytes, file->index_path, bytes);
    raw_close(index);
    return true;
}

static bool megatron_read_tokens(void *reader, Range tokens, int64_t *ids) {
    const MegatronFile *file = reader;
    return raw_read(file->raw, tokens.first * get_raw_type_bytes(file->type), file->type,
                    tokens.count, ids);
}

const FileFormat MEGATRON_FORMAT = {.name = "Megatron",
                                    .open = megatron_open,
                                    .close = megatron_close,
                                    .describe = megatron_describe,
                                    .read_offsets = megatron_read_offsets,
                                    .read_tokens = megatron_read_tokens};
