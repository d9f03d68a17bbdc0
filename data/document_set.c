#include "data/document_set.h"

#include "base/heap.h"
#include "base/heartbeat.h"

void document_set_add(DocumentSet *set, uint64_t hash) {
    if (set->count >= set->capacity) {
        set->capacity = set->count + set->count / 2 + 64;
        set->hashes = heap_resize(set->hashes, set->capacity, sizeof hash);
    }
    set->hashes[set->count++] = hash;
}

/* One stable pass of a radix sort, by the byte at `shift`. */
static void sort_by_byte(uint64_t *output, const uint64_t *input, int64_t count, int shift) {
    int64_t offsets[UINT8_MAX + 2] = {};
    for (int64_t i = 0; i < count; i++)
        offsets[(uint8_t)(input[i] >> shift) + 1]++;
    for (int digit = 0; digit < UINT8_MAX; digit++)
        offsets[digit + 1] += offsets[digit];
    for (int64_t i = 0; i < count; i++)
        output[offsets[(uint8_t)(input[i] >> shift)]++] = input[i];
    record_heartbeat();
}

/* Not qsort, which is several times slower and records no heartbeat on 10^9 documents. */
void document_set_sort(DocumentSet *set) {
    uint64_t *scratch = NEW(uint64_t, set->count);
    for (int shift = 0; shift < UINT64_WIDTH; shift += 2 * UINT8_WIDTH) {
        sort_by_byte(scratch, set->hashes, set->count, shift);
        sort_by_byte(set->hashes, scratch, set->count, shift + UINT8_WIDTH);
    }
    free(scratch);
    int64_t distinct_count = 0;
    for (int64_t i = 0; i < set->count; i++)
        if (i == 0 || set->hashes[i] != set->hashes[distinct_count - 1])
            set->hashes[distinct_count++] = set->hashes[i];
    set->count = distinct_count;
}

bool document_set_has(const DocumentSet *set, uint64_t hash) {
    int64_t low = 0, high = set->count;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (set->hashes[middle] < hash)
            low = middle + 1;
        else
            high = middle;
    }
    return low < set->count && set->hashes[low] == hash;
}

void document_set_subtract(DocumentSet *set, const DocumentSet *other) {
    int64_t kept_count = 0;
    for (int64_t i = 0; i < set->count; i++)
        if (!document_set_has(other, set->hashes[i]))
            set->hashes[kept_count++] = set->hashes[i];
    set->count = kept_count;
}

void document_set_free(DocumentSet *set) {
    free(set->hashes);
    *set = (DocumentSet){};
}
