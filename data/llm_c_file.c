/* An llm.c shard: a header of 256 int32 (magic, version, token count), then the tokens. It has no
 * offsets: a delimiter precedes each document. */
#include "base/heap.h"
#include "data/file_format.h"
#include "io/raw_file.h"

#include <inttypes.h>

enum { MAGIC, VERSION, TOKEN_COUNT, HEADER_FIELD_COUNT };
constexpr int HEADER_BYTES = 1024;

typedef struct {
    int64_t magic, version;
    RawType type;
    int64_t delimiter, vocab_size;
} ShardVariant;

static const ShardVariant GPT_2 = {20240520, 1, RAW_U16, 50256, 50257};
static const ShardVariant LLAMA_3 = {20240801, 7, RAW_U32, 128000, 128256};

typedef struct {
    RawFile raw;
    const ShardVariant *variant;
    int64_t token_count;
} ShardFile;

static void *shard_open(const char *path) {
    RawFile raw = raw_open(path);
    int64_t header[HEADER_FIELD_COUNT];
    if (raw.bytes < HEADER_BYTES || !raw_read(raw, 0, RAW_U32, HEADER_FIELD_COUNT, header))
        raise_input_error("%s is an llm.c shard with a truncated header: write or copy it again",
                          path);
    const ShardVariant *variant = header[MAGIC] == GPT_2.magic ? &GPT_2 : &LLAMA_3;
    if (header[VERSION] != variant->version)
        raise_input_error("%s is an llm.c shard of version %" PRId64 ", but only version %" PRId64
                          " is valid for its magic number",
                          path, header[VERSION], variant->version);
    int64_t bytes = HEADER_BYTES + header[TOKEN_COUNT] * get_raw_type_bytes(variant->type);
    if (raw.bytes != bytes)
        raise_input_error("%s is an llm.c shard of %" PRId64 " tokens, which take %" PRId64
                          " bytes, but it has %" PRId64 ": write or copy it again",
                          path, header[TOKEN_COUNT], bytes, raw.bytes);
    ShardFile *file = NEW(ShardFile, 1);
    *file = (ShardFile){raw, variant, header[TOKEN_COUNT]};
    return file;
}

static void shard_close(void *reader) {
    raw_close(((ShardFile *)reader)->raw);
    free(reader);
}

static FileMetadata shard_describe(void *reader) {
    const ShardFile *file = reader;
    FileMetadata metadata = {.token_count = file->token_count,
                             .vocab_size = file->variant->vocab_size,
                             .delimiter = file->variant->delimiter};
    tokenizer_record_add_stop_token(&metadata.tokenizer, metadata.delimiter);
    return metadata;
}

static bool shard_read_tokens(void *reader, Range tokens, int64_t *ids) {
    const ShardFile *file = reader;
    RawType type = file->variant->type;
    return raw_read(file->raw, HEADER_BYTES + tokens.first * get_raw_type_bytes(type), type,
                    tokens.count, ids);
}

const FileFormat LLM_C_FORMAT = {.name = "llm.c",
                                 .open = shard_open,
                                 .close = shard_close,
                                 .describe = shard_describe,
                                 .read_tokens = shard_read_tokens};
