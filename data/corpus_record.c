#include "data/corpus_record.h"

#include <stdlib.h>
#include <string.h>

int compare_consumed_ranges(const void *left, const void *right) {
    const ConsumedRange *a = left, *b = right;
    if (a->source != b->source)
        return a->source - b->source;
    if (a->document_hash != b->document_hash)
        return a->document_hash < b->document_hash ? -1 : 1;
    return (a->pairs.first > b->pairs.first) - (a->pairs.first < b->pairs.first);
}

int64_t corpus_record_count_bytes(const CorpusRecord *record) {
    int64_t hash_count = record->file_count + record->trained.count + record->held_out.count;
    return (record->files ? (int64_t)strlen(record->files) : 0) +
           (record->release_1_0_files ? (int64_t)strlen(record->release_1_0_files) : 0) +
           hash_count * (int64_t)sizeof(uint64_t) +
           record->consumed_count * (int64_t)sizeof(ConsumedRange);
}

void corpus_record_free_documents(CorpusRecord *record) {
    document_set_free(&record->trained);
    document_set_free(&record->held_out);
    free(record->release_1_0_files);
    record->release_1_0_files = nullptr;
    free(record->consumed);
    record->consumed = nullptr;
    record->consumed_count = 0;
}

void corpus_record_free(CorpusRecord *record) {
    corpus_record_free_documents(record);
    free(record->files);
    free(record->file_digests);
    *record = (CorpusRecord){};
}
