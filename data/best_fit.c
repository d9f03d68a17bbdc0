#include "data/best_fit.h"

#include "base/heap.h"

/* Candidates are sorted by descending length, and end with a sentinel of length 0 that is never
 * packed. `next_unpacked` links them as in union-find, so that a search skips packed ones: it is
 * the candidate's index until it is packed, and a larger index afterwards. */
typedef struct {
    int64_t length;
    int32_t segment, next_unpacked;
} Candidate;

static int compare_lengths_descending(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    if (a->length != b->length)
        return a->length > b->length ? -1 : 1;
    return a->segment - b->segment;
}

/* Returns the index of the longest unpacked candidate within `capacity`, or `count`. */
static int32_t find_best_fit(Candidate *candidates, int32_t count, int64_t capacity) {
    int32_t low = 0, high = count;
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (candidates[middle].length > capacity)
            low = middle + 1;
        else
            high = middle;
    }
    /* Path halving keeps later searches short. */
    while (candidates[low].next_unpacked != low)
        low = candidates[low].next_unpacked =
            candidates[candidates[low].next_unpacked].next_unpacked;
    return low;
}

/* Returns the sequence index of each segment. The caller frees the result. */
static int32_t *assign_sequences(const Range *segments, int32_t count, int64_t seq_len) {
    Candidate *candidates = NEW(Candidate, count + 1);
    for (int32_t i = 0; i < count; i++) {
        REQUIRE(segments[i].count >= 1 && segments[i].count <= seq_len);
        candidates[i] = (Candidate){.length = segments[i].count, .segment = i};
    }
    qsort(candidates, (size_t)count, sizeof(Candidate), compare_lengths_descending);
    for (int32_t i = 0; i <= count; i++)
        candidates[i].next_unpacked = i;

    int32_t *sequence_indices = NEW(int32_t, count);
    for (int32_t sequence = 0, packed_count = 0; packed_count < count; sequence++) {
        int64_t capacity = seq_len;
        for (int32_t i; (i = find_best_fit(candidates, count, capacity)) < count; packed_count++) {
            sequence_indices[candidates[i].segment] = sequence;
            capacity -= candidates[i].length;
            candidates[i].next_unpacked = i + 1;
        }
    }
    free(candidates);
    return sequence_indices;
}

BestFitPacking pack_best_fit(const Range *segments, int32_t count, int64_t seq_len) {
    BestFitPacking packing = {.first = NEW(int32_t, count), .next = NEW(int32_t, count)};
    int32_t *sequence_indices = assign_sequences(segments, count, seq_len);
    int32_t **tails = NEW(int32_t *, count); /* the tail of each sequence's list */
    for (int32_t segment = 0; segment < count; segment++) {
        int32_t sequence = sequence_indices[segment];
        if (!tails[sequence])
            tails[sequence] = &packing.first[packing.sequence_count++];
        *tails[sequence] = segment;
        tails[sequence] = &packing.next[segment];
        packing.next[segment] = NO_SEGMENT;
    }
    free(tails);
    free(sequence_indices);
    return packing;
}

void best_fit_packing_free(BestFitPacking *packing) {
    free(packing->first);
    free(packing->next);
}
