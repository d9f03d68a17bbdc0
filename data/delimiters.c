#include "data/delimiters.h"

#include "base/heap.h"
#include "data/file_format.h"

#include <inttypes.h>
#include <string.h>

/* Tokens that a rank scans between two gathers, at most. Bounds the time that ranks wait. */
constexpr int ROUND_TOKENS = 1 << 25;

constexpr int OFFSET_BYTES = sizeof(int64_t);

void store_delimiters(const Delimiters *delimiters, const char *run_directory) {
    scan_cache_store(delimiters->cache_key, run_directory, delimiters->offsets, delimiters->count);
}

static void append_offsets(Delimiters *delimiters, const int64_t *offsets, int64_t count) {
    delimiters->offsets =
        heap_resize(delimiters->offsets, delimiters->count + count + 1, OFFSET_BYTES);
    memcpy(delimiters->offsets + delimiters->count, offsets, OFFSET_BYTES * (size_t)count);
    delimiters->count += count;
}

/* `first_token` is the shard's offset. Like `part`, it counts over all shards. */
static void scan_shard(Delimiters *delimiters, const LlmCShard *shard, int64_t first_token,
                       Range part) {
    void *reader = LLM_C_FORMAT.open(shard->path);
    int64_t *values = NEW(int64_t, READ_TOKENS), delimiter = shard->delimiter;
    for (int64_t offset = part.first; offset < part.first + part.count; offset += READ_TOKENS) {
        Range tokens = {offset - first_token, min64(READ_TOKENS, part.first + part.count - offset)};
        if (!LLM_C_FORMAT.read_tokens(reader, tokens, values))
            raise_input_error("%s: cannot read tokens from offset %" PRId64
                              ": the file or its disk is corrupt",
                              shard->path, tokens.first);
        int64_t count = 0; /* offsets overwrite ids that were already compared */
        for (int64_t i = 0; i < tokens.count; i++)
            if (values[i] == delimiter)
                values[count++] = offset + i;
        append_offsets(delimiters, values, count);
    }
    free(values);
    LLM_C_FORMAT.close(reader);
}

static Delimiters scan_part(const LlmCShard *shards, int64_t count, Range part) {
    Delimiters delimiters = {};
    for (int64_t i = 0, first = 0; i < count; first += shards[i++].token_count) {
        Range overlap = intersect_ranges(part, (Range){first, shards[i].token_count});
        if (overlap.count > 0)
            scan_shard(&delimiters, &shards[i], first, overlap);
    }
    return delimiters;
}

/* Gathers the offsets on rank 0. */
static void scan_all_shards(Delimiters *delimiters, World *world, const LlmCShard *shards,
                            int64_t count) {
    int64_t token_count = 0;
    for (int64_t i = 0; i < count; i++)
        token_count += shards[i].token_count;
    int64_t part_count = round_up(ceil_div(token_count, ROUND_TOKENS), world->size);
    delimiters->count = 0;
    for (int64_t part = world->rank; part < part_count; part += world->size) {
        Delimiters local = scan_part(shards, count, partition_range(token_count, part_count, part));
        int64_t bytes = 0,
                *gathered = world_gather(world, local.offsets, OFFSET_BYTES * local.count, &bytes);
        if (gathered)
            append_offsets(delimiters, gathered, bytes / OFFSET_BYTES);
        free(gathered);
        free(local.offsets);
    }
}

Delimiters find_delimiters_in_shards(World *world, const char *run_directory,
                                     const LlmCShard *shards, int64_t count) {
    Delimiters delimiters = {.cache_key.kind = "shards"};
    if (world->rank == 0) {
        for (int64_t i = 0; i < count; i++)
            scan_cache_add_file(&delimiters.cache_key, shards[i].path);
        delimiters.offsets =
            run_directory ? scan_cache_load(delimiters.cache_key, run_directory, &delimiters.count)
                          : nullptr;
        delimiters.was_scanned = !delimiters.offsets;
    }
    world_broadcast(world, &delimiters.was_scanned, sizeof delimiters.was_scanned);
    if (delimiters.was_scanned)
        scan_all_shards(&delimiters, world, shards, count);
    world_broadcast(world, &delimiters.count, sizeof delimiters.count);
    delimiters.offsets = heap_resize(delimiters.offsets, delimiters.count + 1, OFFSET_BYTES);
    world_broadcast(world, delimiters.offsets, OFFSET_BYTES * delimiters.count);
    return delimiters;
}
