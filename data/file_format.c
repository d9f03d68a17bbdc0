#include "data/file_format.h"

#include "data/paths.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* The format is detected from this many bytes at the start of a file. */
constexpr int HEAD_BYTES = 1 << 16;

/* A file may hold 2^DOCUMENT_BITS documents and 2^TOKEN_BITS tokens. */
constexpr int DOCUMENT_BITS = 32;
constexpr int TOKEN_BITS = 44;

typedef struct {
    const char *bytes;
    int64_t count;
} Bytes;

/* clang-format off */
#define BYTES(literal) {literal, sizeof(literal) - 1}
/* clang-format on */

static const char PREPARE_ADVICE[] =
    "`longship prepare INPUT --tokenizer NAME|bytes --out FILE.h5` turns text, JSON Lines, CSV, "
    "Parquet and Arrow into a token file";
static const char ENCODING_ADVICE[] = "Text is read as its bytes, so save it as UTF-8 (iconv -t "
                                      "UTF-8), or pass it to `longship prepare`";

/* Formats that are recognized but not supported. The first match is used. */
static const struct {
    Bytes magic;
    const char *name, *advice;
} UNSUPPORTED_FORMATS[] = {
    {BYTES("\x1f\x8b"), "compressed with gzip", PREPARE_ADVICE},
    {BYTES("\x28\xb5\x2f\xfd"), "compressed with zstd", PREPARE_ADVICE},
    {BYTES("\3757zXZ"), "compressed with xz", PREPARE_ADVICE},
    {BYTES("BZh91AY"), "compressed with bzip2", PREPARE_ADVICE},
    {BYTES("\x04\x22\x4d\x18"), "compressed with LZ4", PREPARE_ADVICE},
    {BYTES("PK\3\4"), "a zip archive", PREPARE_ADVICE},
    {BYTES("PAR1\x15"), "a Parquet file", PREPARE_ADVICE},
    {BYTES("ARROW1\0"), "an Arrow file", PREPARE_ADVICE},
    {BYTES("\x93NUMPY"), "a NumPy array", PREPARE_ADVICE},
    {BYTES("%PDF-"), "a PDF file", PREPARE_ADVICE},
    {BYTES(MEGATRON_MAGIC), "a Megatron index",
     "It must be NAME.idx, beside its tokens in NAME.bin"},
    {BYTES("\xff\xfe\0\0"), "UTF-32 text", ENCODING_ADVICE},
    {BYTES("\0\0\xfe\xff"), "UTF-32 text", ENCODING_ADVICE},
    {BYTES("\xff\xfe"), "UTF-16 text", ENCODING_ADVICE},
    {BYTES("\xfe\xff"), "UTF-16 text", ENCODING_ADVICE},
    {BYTES("version https://git-lfs."), "a Git LFS pointer", "Fetch the data with `git lfs pull`"},
};

/* If the file cannot be read, the result's count is negative and errno is set. */
static Bytes read_head(const char *path, char *buffer, size_t capacity) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        return (Bytes){buffer, -1};
    int64_t count = (int64_t)fread(buffer, 1, capacity, file);
    bool has_failed = ferror(file);
    return (Bytes){buffer, fclose(file) != 0 || has_failed ? -1 : count};
}

static bool has_magic_at(Bytes head, int64_t offset, Bytes magic) {
    return offset + magic.count <= head.count &&
           memcmp(head.bytes + offset, magic.bytes, (size_t)magic.count) == 0;
}

/* The signature may follow a user block of 512 bytes times a power of two. */
static bool is_hdf5(Bytes head) {
    for (int64_t offset = 0; offset < head.count; offset = max64(512, 2 * offset))
        if (has_magic_at(head, offset, (Bytes)BYTES("\x89HDF\r\n\x1a\n")))
            return true;
    return false;
}

/* The magic numbers 20240520 and 20240801. */
static bool is_llm_c(Bytes head) {
    return has_magic_at(head, 0, (Bytes)BYTES("\x88\xd8\x34\x01")) ||
           has_magic_at(head, 0, (Bytes)BYTES("\xa1\xd9\x34\x01"));
}

static const char *skip_spaces(const char *text, const char *end) {
    while (text < end && isspace((unsigned char)*text))
        text++;
    return text;
}

/* Whether most non-blank lines have the form {"...}. `head` may truncate the last line. */
static bool is_json_lines(Bytes head) {
    const char *line = head.bytes, *end = head.bytes + head.count;
    if (has_magic_at(head, 0, (Bytes)BYTES("\xef\xbb\xbf")))
        line += 3;
    int64_t majority = 0; /* matching lines minus other lines */
    while ((line = skip_spaces(line, end)) < end) {
        const char *newline = memchr(line, '\n', (size_t)(end - line));
        const char *line_end = newline ? newline : end, *last = line_end - 1;
        while (isspace((unsigned char)*last))
            last--;
        const char *second = skip_spaces(line + 1, line_end);
        bool has_object_start = *line == '{' && second < line_end && *second == '"';
        bool has_object_end = *last == '}' || (!newline && head.count == HEAD_BYTES);
        majority += has_object_start && has_object_end ? 1 : -1;
        line = line_end;
    }
    return majority > 0;
}

static void require_text(const char *key, const char *path, Bytes head) {
    for (int i = 0; i < COUNT_OF(UNSUPPORTED_FORMATS); i++)
        if (has_magic_at(head, 0, UNSUPPORTED_FORMATS[i].magic))
            raise_input_error("%s: %s is %s. %s", key, path, UNSUPPORTED_FORMATS[i].name,
                              UNSUPPORTED_FORMATS[i].advice);
    const char *zero_byte = memchr(head.bytes, 0, (size_t)head.count);
    if (zero_byte && path_has_suffix(path, ".bin"))
        raise_input_error(
            "%s: %s is binary, but has neither an llm.c header nor a Megatron .idx beside it", key,
            path);
    if (zero_byte)
        raise_input_error(
            "%s: %s has a zero byte at offset %td, so it is binary, or UTF-16 text that should "
            "be saved as UTF-8. %s",
            key, path, zero_byte - head.bytes, PREPARE_ADVICE);
    if (is_json_lines(head))
        raise_input_error("%s: %s is JSON Lines. %s", key, path, PREPARE_ADVICE);
}

void check_file_counts(const char *path, int64_t document_count, int64_t token_count) {
    if (document_count > INT64_C(1) << DOCUMENT_BITS || token_count > INT64_C(1) << TOKEN_BITS)
        raise_input_error("%s states %" PRId64 " documents and %" PRId64
                          " tokens, and one file may hold at "
                          "most 2^%d and 2^%d",
                          path, document_count, token_count, DOCUMENT_BITS, TOKEN_BITS);
}

/* Returns null for text and for unsupported formats. */
static const FileFormat *match_token_file_format(const char *path, Bytes head) {
    if (is_hdf5(head))
        return &TOKEN_FILE_FORMAT;
    if (is_llm_c(head))
        return &LLM_C_FORMAT;
    /* A Megatron .bin has no header, so only its .idx identifies it. */
    return path_has_sibling(path, ".bin", ".idx") ? &MEGATRON_FORMAT : nullptr;
}

const FileFormat *detect_token_file_format(const char *path) {
    char buffer[HEAD_BYTES];
    return match_token_file_format(path, read_head(path, buffer, sizeof buffer));
}

const FileFormat *detect_file_format(const char *key, const char *path) {
    char buffer[HEAD_BYTES];
    Bytes head = read_head(path, buffer, sizeof buffer);
    if (head.count < 0)
        raise_input_error("%s: cannot read %s: %s", key, path, strerror(errno));
    const FileFormat *format = match_token_file_format(path, head);
    if (format)
        return format;
    require_text(key, path, head);
    return &TEXT_FORMAT;
}
