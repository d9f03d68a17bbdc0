#include "data/document_scan.h"

#include "base/bitset.h"
#include "base/heartbeat.h"
#include "base/random.h"
#include "base/strings.h"
#include "data/dataset_internal.h"

#include <endian.h>
#include <string.h>

#define XXH_INLINE_ALL /* several times faster for short documents */
#include <xxhash.h>

/* Approximate tokens that a rank scans between two gathers. Bounds the time that ranks wait. */
constexpr int64_t ROUND_TOKENS = 1 << 25;

/* A smaller dataset is scanned again by every job. */
constexpr int64_t MIN_CACHED_TOKENS = 1 << 24;

/* Consecutive tokens of one file, in the form that is hashed. */
typedef struct {
    Range tokens; /* counted over all files */
    uint32_t ids[READ_TOKENS];
    uint8_t is_ignored[READ_TOKENS]; /* the token is not a target */
} TokenBuffer;

static int64_t count_hashes_per_document(const Dataset *dataset) {
    return dataset->summary.has_loss_mask ? 2 : 1;
}

static void fill_buffer(TokenBuffer *buffer, Dataset *dataset, int64_t first_token) {
    DataFile *file = dataset_find_file(dataset, first_token);
    int64_t offset = first_token - file->first_token;
    Range tokens = {offset, min64(READ_TOKENS, file->metadata.token_count - offset)};
    void *reader = data_file_get_reader(dataset, file);
    if (!file->format->read_tokens(reader, tokens, dataset->ids))
        memset(dataset->ids, 0, sizeof dataset->ids);
    for (int64_t i = 0; i < tokens.count; i++)
        buffer->ids[i] = htole32((uint32_t)dataset->ids[i]);
    memset(buffer->is_ignored, 0, (size_t)tokens.count);
    if (file->metadata.has_loss_mask && file->format->read_mask(reader, tokens, dataset->mask))
        for (int64_t i = 0; i < tokens.count; i++)
            buffer->is_ignored[i] = dataset->mask[i] != 1;
    buffer->tokens = (Range){first_token, tokens.count};
    record_heartbeat();
}

/* Writes count_hashes_per_document hashes. */
static void hash_document(uint64_t *hashes, TokenBuffer *buffer, Dataset *dataset,
                          int64_t document) {
    Range tokens = {dataset->starts[document], dataset_get_document_length(dataset, document)};
    bool has_mask = dataset->summary.has_loss_mask, is_masked = false;
    XXH3_state_t id_state, mask_state;
    XXH3_64bits_reset(&id_state);
    XXH3_64bits_reset(&mask_state);
    for (int64_t token = tokens.first; token < get_range_end(tokens);) {
        if (token < buffer->tokens.first || token >= get_range_end(buffer->tokens))
            fill_buffer(buffer, dataset, token);
        size_t offset = (size_t)(token - buffer->tokens.first);
        size_t count =
            (size_t)(min64(get_range_end(tokens), get_range_end(buffer->tokens)) - token);
        XXH3_64bits_update(&id_state, buffer->ids + offset, count * sizeof(uint32_t));
        if (has_mask) {
            size_t skipped = token == tokens.first; /* the first token is never a target */
            const uint8_t *is_ignored = buffer->is_ignored + offset + skipped;
            is_masked |= memchr(is_ignored, 1, count - skipped) != nullptr;
            XXH3_64bits_update(&mask_state, is_ignored, count - skipped);
        }
        token += (int64_t)count;
    }
    hashes[0] = XXH3_64bits_digest(&id_state);
    if (has_mask)
        hashes[1] = is_masked ? XXH3_64bits_digest(&mask_state) | 1 : 0;
}

/* The documents that start in part `index` of the tokens. The last part has any empty ones at the
 * end too. */
static Range get_part_documents(const Dataset *dataset, int64_t part_count, int64_t index) {
    Range tokens = partition_range(dataset->summary.token_count, part_count, index);
    int64_t first = dataset_find_document_after(dataset, tokens.first - 1);
    int64_t end = index == part_count - 1
                      ? dataset->summary.document_count
                      : dataset_find_document_after(dataset, get_range_end(tokens) - 1);
    return (Range){first, end - first};
}

/* Returns the hashes on rank 0, and null on other ranks. */
static uint64_t *hash_all_documents(World *world, Dataset *dataset) {
    int64_t document_count = dataset->summary.document_count;
    int64_t stride = count_hashes_per_document(dataset), gathered_count = 0;
    int64_t part_count = round_up(dataset->summary.token_count / ROUND_TOKENS + 1, world->size);
    uint64_t *hashes = world->rank == 0 ? NEW(uint64_t, stride * document_count) : nullptr;
    TokenBuffer *buffer = NEW(TokenBuffer, 1);
    for (int64_t part = world->rank; part < part_count; part += world->size) {
        Range documents = get_part_documents(dataset, part_count, part);
        uint64_t *local = NEW(uint64_t, stride * documents.count);
        for (int64_t i = 0; i < documents.count; i++)
            hash_document(local + stride * i, buffer, dataset, documents.first + i);
        int64_t bytes = stride * documents.count * (int64_t)sizeof *local;
        uint64_t *gathered = world_gather(world, local, bytes, &bytes);
        for (int64_t i = 0; hashes && i < bytes / (int64_t)sizeof *local; i++, gathered_count++)
            hashes[i % stride * document_count + gathered_count / stride] = gathered[i];
        free(gathered);
        free(local);
    }
    free(buffer);
    return hashes;
}

static ScanCacheKey make_cache_key(const Dataset *dataset) {
    ScanCacheKey key = {.kind = "documents"};
    for (int64_t i = 0; i < dataset->summary.file_count; i++) {
        const char *path = dataset->files[i].path;
        scan_cache_add_file(&key, path);
        if (dataset->files[i].format == &MEGATRON_FORMAT) {
            char *index_path =
                format_string("%.*s.idx", (int)(strlen(path) - strlen(".bin")), path);
            scan_cache_add_file(&key, index_path);
            free(index_path);
        }
        record_heartbeat();
    }
    return key;
}

static int64_t count_hashes(const Dataset *dataset) {
    return count_hashes_per_document(dataset) * dataset->summary.document_count;
}

static void load_cache(DocumentScan *scan, const Dataset *dataset, const char *run_directory) {
    int64_t hash_count = 0;
    scan->cache_key = make_cache_key(dataset);
    scan->hashes = scan_cache_load(scan->cache_key, run_directory, &hash_count);
    scan->is_cache_stale = !scan->hashes || hash_count != count_hashes(dataset);
}

DocumentScan scan_documents(World *world, Dataset *dataset, const char *run_directory) {
    DocumentScan scan = {.dataset = dataset};
    if (world->rank == 0 && run_directory && dataset->summary.token_count > MIN_CACHED_TOKENS)
        load_cache(&scan, dataset, run_directory);
    bool is_cached = scan.hashes && !scan.is_cache_stale;
    world_broadcast(world, &is_cached, sizeof is_cached);
    if (!is_cached) {
        free(scan.hashes);
        scan.hashes = hash_all_documents(world, dataset);
    }
    if (!dataset->summary.has_loss_mask)
        return scan;
    int64_t document_count = dataset->summary.document_count;
    scan.masked_documents = bitset_create(document_count);
    for (int64_t document = 0; scan.hashes && document < document_count; document++)
        if (scan.hashes[document_count + document])
            bitset_add(scan.masked_documents, document);
    world_broadcast(world, scan.masked_documents, bitset_count_bytes(document_count));
    return scan;
}

void document_scan_store(const DocumentScan *scan, const char *run_directory) {
    if (scan->is_cache_stale)
        scan_cache_store(scan->cache_key, run_directory, scan->hashes, count_hashes(scan->dataset));
}

uint64_t document_scan_compute_file_digest(const DocumentScan *scan, int64_t file_index) {
    const Dataset *dataset = scan->dataset;
    Range documents = dataset_get_file_documents(dataset, file_index);
    uint64_t digest = 0;
    for (int64_t document = documents.first; document < get_range_end(documents); document++) {
        bool is_masked = bitset_has(scan->masked_documents, document);
        uint64_t mask_hash =
            is_masked ? scan->hashes[dataset->summary.document_count + document] : 0;
        digest = random_bits(random_bits(digest, scan->hashes[document]), mask_hash);
    }
    return digest;
}

void document_scan_free(DocumentScan *scan) {
    free(scan->hashes);
    free(scan->masked_documents);
    *scan = (DocumentScan){};
}
