#include "data/selection.h"

#include "base/bitset.h"
#include "base/heartbeat.h"
#include "base/random.h"
#include "base/strings.h"

#include <inttypes.h>
#include <string.h>

constexpr int BLOCK_ITEMS = 16;
constexpr int HEARTBEAT_ITEMS = 1 << 20;

Range selection_get_item_pairs(const PairSelection *selection, int64_t item) {
    if (item % HEARTBEAT_ITEMS == HEARTBEAT_ITEMS - 1)
        record_heartbeat(); /* every pass over all items calls this */
    if (selection->ranges)
        return selection->ranges[item];
    if (bitset_has(selection->excluded_documents, item))
        return (Range){};
    Range pairs = dataset_get_document_pairs(selection->dataset, item);
    if (bitset_has(selection->masked_documents, item))
        pairs.count = min64(pairs.count, selection->seq_len);
    return pairs;
}

static int64_t get_pairs_per_unit(const PairSelection *selection) {
    return selection->packing == PACKING_FIT ? selection->seq_len : 1;
}

static void number_units(PairSelection *selection) {
    selection->block_first_units = NEW(int64_t, ceil_div(selection->item_count, BLOCK_ITEMS));
    for (int64_t item = 0; item < selection->item_count; item++) {
        if (item % BLOCK_ITEMS == 0)
            selection->block_first_units[selection->block_count++] = selection->unit_count;
        int64_t pair_count = selection_get_item_pairs(selection, item).count;
        selection->pair_count += pair_count;
        selection->unit_count += ceil_div(pair_count, get_pairs_per_unit(selection));
    }
}

/* A masked document is never cut into segments, which would separate targets from their context. It
 * is truncated to one sequence, or dropped. */
static void select_masked_documents(PairSelection *selection, Dataset *dataset,
                                    OverlongPolicy policy) {
    OverlongDocuments *overlong = &selection->overlong;
    for (int64_t document = 0; document < selection->item_count; document++) {
        Range pairs = selection_get_item_pairs(selection, document);
        if (pairs.count == 0 || !bitset_has(selection->masked_documents, document))
            continue;
        selection->packing = PACKING_FIT;
        if (pairs.count == dataset_get_document_pairs(dataset, document).count)
            continue;
        overlong->max_tokens =
            max64(overlong->max_tokens, dataset_get_document_length(dataset, document));
        if (policy == OVERLONG_TRUNCATE && dataset_has_target(dataset, pairs)) {
            overlong->truncated_count++;
        } else {
            overlong->dropped_count++;
            bitset_add(selection->excluded_documents, document);
        }
    }
}

PairSelection selection_create(const LoaderSource *source, LoaderOptions options) {
    int64_t document_count = dataset_get_summary(source->dataset).document_count;
    PairSelection selection = {.dataset = source->dataset,
                               .packing = options.packing,
                               .seq_len = options.seq_len,
                               .masked_documents = source->masked_documents,
                               .excluded_documents = bitset_create(document_count),
                               .item_count = document_count};
    if (source->excluded_documents)
        memcpy(selection.excluded_documents, source->excluded_documents,
               (size_t)bitset_count_bytes(document_count));
    if (source->masked_documents)
        select_masked_documents(&selection, source->dataset, options.overlong);
    number_units(&selection);
    return selection;
}

PairSelection selection_create_remainder(const PairSelection *selection, RangeList consumed) {
    RangeList remaining = {.items = NEW(Range, 0)};
    int64_t next = 0; /* the first of `consumed` that does not end before this document */
    for (int64_t document = 0; document < selection->item_count; document++) {
        Range pairs = selection_get_item_pairs(selection, document);
        while (next < consumed.count && get_range_end(consumed.items[next]) <= pairs.first)
            next++;
        bool is_masked = bitset_has(selection->masked_documents, document);
        int64_t first = pairs.first, end = get_range_end(pairs);
        for (int64_t i = next; first < end && i < consumed.count; i++) {
            if (consumed.items[i].first >= end)
                break;
            if (!is_masked)
                range_list_append(&remaining, (Range){first, consumed.items[i].first - first});
            first = is_masked ? end : max64(first, get_range_end(consumed.items[i]));
        }
        range_list_append(&remaining, (Range){first, end - first});
    }
    PairSelection remainder = {.dataset = selection->dataset,
                               .packing = selection->packing,
                               .seq_len = selection->seq_len,
                               .ranges = remaining.items,
                               .item_count = remaining.count};
    number_units(&remainder);
    return remainder;
}

void selection_free(PairSelection *selection) {
    free(selection->excluded_documents);
    free(selection->ranges);
    free(selection->block_first_units);
}

/* Reads masks only as far as the first target. */
static bool has_target(const PairSelection *selection, Dataset *dataset) {
    for (int64_t item = 0; item < selection->item_count; item++)
        if (dataset_has_target(dataset, selection_get_item_pairs(selection, item)))
            return true;
    return false;
}

void selection_check(const PairSelection *selection, const LoaderSource *source,
                     LoaderOptions options) {
    OverlongDocuments overlong = selection->overlong;
    const char *subset = source->subset_description ? source->subset_description : "";
    if (overlong.dropped_count > 0 && options.overlong == OVERLONG_ERROR)
        raise_input_error("%s has %" PRId64 " masked document%s longer than data.seq_len (%" PRId64
                          ")%s; the longest has %" PRId64
                          " tokens. Cutting one would separate its targets "
                          "from their context: set data.seq_len=%" PRId64
                          ", or data.overlong to truncate or drop",
                          format_dataset_name(source->dataset), overlong.dropped_count,
                          overlong.dropped_count == 1 ? "" : "s", options.seq_len, subset,
                          overlong.max_tokens, overlong.max_tokens - 1);
    if (has_target(selection, source->dataset))
        return;
    if (overlong.dropped_count > 0)
        raise_input_error("%s has no target%s once data.overlong has dropped %" PRId64
                          " documents, the "
                          "longest of %" PRId64 " tokens: raise data.seq_len from %" PRId64,
                          format_dataset_name(source->dataset), subset, overlong.dropped_count,
                          overlong.max_tokens, options.seq_len);
    raise_input_error("%s has no target%s: %s", format_dataset_name(source->dataset), subset,
                      selection->pair_count
                          ? "/loss_mask must be 1 for some token that is not a document's first"
                          : "a document needs two tokens or more to have one");
}

Range selection_get_unit_pairs(const PairSelection *selection, int64_t unit) {
    REQUIRE(unit >= 0 && unit < selection->unit_count);
    int64_t block = 0, pairs_per_unit = get_pairs_per_unit(selection);
    for (int64_t step = selection->block_count; step > 1;) {
        step = ceil_div(step, 2);
        if (block + step < selection->block_count &&
            selection->block_first_units[block + step] <= unit)
            block += step;
    }
    unit -= selection->block_first_units[block];
    for (int64_t item = block * BLOCK_ITEMS;; item++) {
        Range pairs = selection_get_item_pairs(selection, item);
        int64_t skipped = unit * pairs_per_unit;
        if (skipped < pairs.count)
            return (Range){pairs.first + skipped, pairs.count - skipped};
        unit -= ceil_div(pairs.count, pairs_per_unit);
    }
}

uint64_t selection_hash_lengths(const PairSelection *selection, uint64_t hash) {
    for (int64_t item = 0; item < selection->item_count; item++) {
        int64_t pair_count = selection_get_item_pairs(selection, item).count;
        if (pair_count > 0)
            hash = random_bits(hash, (uint64_t)pair_count);
    }
    return hash;
}
