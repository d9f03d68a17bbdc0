#include "data/split.h"

#include "base/bitset.h"
#include "base/heartbeat.h"
#include "base/strings.h"

#include <inttypes.h>
#include <math.h>

typedef struct {
    const SplitRequest *request;
    Split split;
    DocumentSet forced_training;      /* one of each source that would have no other */
    const DocumentScan *overlap_scan; /* with overlap_document, the first overlap */
    int64_t overlap_document;
} Splitter;

static int64_t count_documents(const DocumentScan *scan) {
    return dataset_get_summary(scan->dataset).document_count;
}

/* A document of fewer than two tokens is in neither split. */
static bool has_pairs(const DocumentScan *scan, int64_t document) {
    if (document % (1 << 20) == 0)
        record_heartbeat(); /* every pass over all documents calls this */
    return dataset_get_document_pairs(scan->dataset, document).count > 0;
}

static bool was_trained(const SplitRequest *request, uint64_t hash) {
    return document_set_has(&request->prior->trained, hash);
}

static bool stays_held_out(const SplitRequest *request, uint64_t hash) {
    return request->keeps_prior_split && document_set_has(&request->prior->held_out, hash);
}

/* `longship prepare` applies the same threshold. */
static bool is_selected_by_fraction(const SplitRequest *request, uint64_t hash) {
    if (stays_held_out(request, hash))
        return true;
    return (double)(hash >> 11) * 0x1p-53 < request->fraction &&
           !(request->keeps_prior_split && was_trained(request, hash));
}

static void add_validation_document(Splitter *splitter, const DocumentScan *scan,
                                    int64_t document) {
    const SplitRequest *request = splitter->request;
    Split *split = &splitter->split;
    uint64_t hash = scan->hashes[document];
    bool is_overlap = was_trained(request, hash), keeps_overlap = request->overlap == OVERLAP_KEEP;
    if (is_overlap && split->overlap_count++ == 0) {
        splitter->overlap_scan = scan;
        splitter->overlap_document = document;
    }
    if (!is_overlap || keeps_overlap)
        document_set_add(&split->validation, hash);
    if (!is_overlap && !(keeps_overlap && request->valid_count > 0))
        document_set_add(&split->held_out, hash);
}

static void check_fraction(const DocumentScan *scan, double fraction) {
    int64_t count = count_documents(scan), expected_count = llround(fraction * (double)count);
    if (count < 2)
        raise_input_error(
            "data.valid_fraction holds out whole documents, and %s has only %" PRId64
            ". A text file is one document: cut it into several files (split -C 100k), or set "
            "data.valid_fraction=0",
            format_dataset_name(scan->dataset), count);
    if (expected_count <= 0 || expected_count >= count)
        raise_input_error("data.valid_fraction: %g of the %" PRId64
                          " documents of %s leaves none for %s: "
                          "change it (%.2g holds out one), or name validation files in data.valid",
                          fraction, count, format_dataset_name(scan->dataset),
                          expected_count <= 0 ? "validation" : "training", 1 / (double)count);
}

/* If every hash of a small source is below the threshold, the largest is trained on. */
static void ensure_training_document(Splitter *splitter, const DocumentScan *scan) {
    uint64_t max_hash = 0;
    for (int64_t document = 0; document < count_documents(scan); document++) {
        uint64_t hash = scan->hashes[document];
        if (!has_pairs(scan, document) || stays_held_out(splitter->request, hash))
            continue;
        if (!is_selected_by_fraction(splitter->request, hash))
            return;
        max_hash = hash > max_hash ? hash : max_hash;
    }
    document_set_add(&splitter->forced_training, max_hash);
}

/* If no hash of a small source is below the threshold, the smallest is held out, of the documents
 * that the weights were not trained on. */
static void ensure_validation_document(Splitter *splitter, const DocumentScan *scan) {
    int64_t best = -1, first = -1;
    bool has_distinct_documents = false;
    for (int64_t document = 0; document < count_documents(scan); document++) {
        uint64_t hash = scan->hashes[document];
        if (!has_pairs(scan, document))
            continue;
        first = first < 0 ? document : first;
        has_distinct_documents |= hash != scan->hashes[first];
        if ((best < 0 || hash < scan->hashes[best]) && !was_trained(splitter->request, hash) &&
            !document_set_has(&splitter->forced_training, hash))
            best = document;
    }
    if (best >= 0 && has_distinct_documents)
        add_validation_document(splitter, scan, best);
}

static void select_by_fraction(Splitter *splitter) {
    const SplitRequest *request = splitter->request;
    const DocumentScan *end = request->train + request->train_count;
    for (const DocumentScan *scan = request->train; scan < end; scan++) {
        if (!request->keeps_prior_split)
            check_fraction(scan, request->fraction);
        ensure_training_document(splitter, scan);
    }
    document_set_sort(&splitter->forced_training);
    for (const DocumentScan *scan = request->train; scan < end; scan++) {
        int64_t initial_count = splitter->split.validation.count;
        for (int64_t document = 0; document < count_documents(scan); document++)
            if (has_pairs(scan, document) &&
                is_selected_by_fraction(request, scan->hashes[document]) &&
                !document_set_has(&splitter->forced_training, scan->hashes[document]))
                add_validation_document(splitter, scan, document);
        if (splitter->split.validation.count == initial_count)
            ensure_validation_document(splitter, scan);
    }
    document_set_free(&splitter->forced_training);
}

static void select_validation_sets(Splitter *splitter) {
    const SplitRequest *request = splitter->request;
    for (int i = 0; i < request->valid_count; i++)
        for (int64_t document = 0; document < count_documents(&request->valid[i]); document++)
            if (has_pairs(&request->valid[i], document))
                add_validation_document(splitter, &request->valid[i], document);
    for (int64_t i = 0; request->keeps_prior_split && i < request->prior->held_out.count; i++)
        document_set_add(&splitter->split.held_out, request->prior->held_out.hashes[i]);
}

[[noreturn]] static void reject_overlap(const Splitter *splitter) {
    const SplitRequest *request = splitter->request;
    int64_t count = splitter->split.overlap_count;
    bool is_uncertain = request->prior->is_incomplete;
    raise_input_error(
        "%s %s trained on %" PRId64 " of the documents that %s, such as one in %s, so their "
        "loss is no validation loss%s. Name other documents in data.valid, or set "
        "data.valid_overlap to drop (leave them out) or keep (measure them too)",
        request->prior_name, is_uncertain ? "may have been" : "was", count,
        request->valid_count ? "are in data.valid" : "data.valid_fraction holds out",
        dataset_get_document_path(splitter->overlap_scan->dataset, splitter->overlap_document),
        is_uncertain ? " (release 1.0 held out documents by index, and its split is known only "
                       "while data.train has all of its files, unchanged and in their order)"
                     : "");
}

/* Whether `scan` has pairs, and every document with pairs has membership `is_member` in `set`. */
static bool has_uniform_membership(const DocumentScan *scan, const DocumentSet *set,
                                   bool is_member) {
    for (int64_t document = 0; document < count_documents(scan); document++)
        if (has_pairs(scan, document) && document_set_has(set, scan->hashes[document]) != is_member)
            return false;
    return dataset_get_summary(scan->dataset).pair_count > 0;
}

static void check_split(const SplitRequest *request, const Split *split) {
    for (int i = 0; request->is_training && i < request->train_count; i++)
        if (has_uniform_membership(&request->train[i], &split->held_out, true))
            raise_input_error(
                "every document of %s is held out for validation, so none is left to train on: "
                "name other documents in data.train or data.valid%s",
                format_dataset_name(request->train[i].dataset),
                request->valid_count ? ", or set data.valid_overlap=keep to measure the loss "
                                       "on training data"
                                     : "");
    for (int i = 0; i < request->valid_count; i++)
        if (has_uniform_membership(&request->valid[i], &split->validation, false))
            raise_input_error(
                "%s was trained on every document of %s, so data.valid_overlap=drop leaves "
                "none: name other documents",
                request->prior_name, format_dataset_name(request->valid[i].dataset));
    if (request->fraction > 0 && split->validation.count == 0)
        raise_input_error(
            "data.valid_fraction finds no document to hold out of %s: it needs two that differ, "
            "have two tokens or more, and one of which the weights were not trained on. Name "
            "other documents in data.valid, or set data.valid_fraction=0",
            format_dataset_name(request->train[0].dataset));
}

Split split_documents(const SplitRequest *request) {
    Splitter splitter = {.request = request};
    if (request->fraction > 0)
        select_by_fraction(&splitter);
    else
        select_validation_sets(&splitter);
    if (splitter.split.overlap_count > 0 && request->overlap == OVERLAP_ERROR)
        reject_overlap(&splitter);
    document_set_sort(&splitter.split.validation);
    document_set_sort(&splitter.split.held_out);
    check_split(request, &splitter.split);
    return splitter.split;
}

void split_free(Split *split) {
    document_set_free(&split->validation);
    document_set_free(&split->held_out);
}

uint8_t *mark_documents(const DocumentScan *scan, const DocumentSet *set, bool is_member) {
    uint8_t *marks = bitset_create(count_documents(scan));
    for (int64_t document = 0; document < count_documents(scan); document++)
        if (has_pairs(scan, document) && document_set_has(set, scan->hashes[document]) == is_member)
            bitset_add(marks, document);
    return marks;
}

void record_split(CorpusRecord *record, const DocumentScan *scans,
                  uint8_t *const *excluded_documents, int count) {
    DocumentSet *held_out = &record->held_out;
    for (int i = 0; i < count; i++)
        for (int64_t document = 0; document < count_documents(&scans[i]); document++)
            if (has_pairs(&scans[i], document))
                document_set_add(bitset_has(excluded_documents[i], document) ? held_out
                                                                             : &record->trained,
                                 scans[i].hashes[document]);
    document_set_sort(&record->trained);
    document_set_sort(held_out);
    document_set_subtract(held_out, &record->trained);
}
