/* The corpus record in index.h5. Every list is optional, as HDF5 cannot chunk an empty one. */
#include "base/strings.h"
#include "checkpoints/index_layout.h"

#include <string.h>

#define FILES "manifest/data_files"
#define FILE_DIGESTS "manifest/file_digests"
#define TRAINED "manifest/trained_documents"
#define HELD_OUT "manifest/held_out_documents"
#define RELEASE_1_0_FILES "manifest/release_1_0_files"
#define CONSUMED "manifest/consumed_pairs"
/* This attribute is absent from release 1.0's checkpoints, which have at most FILES. */
#define RULES "corpus_rules"

static hid_t create_consumed_type(const Hdf5File *file) {
    hid_t type = check_hdf5_status(file, H5Tcreate(H5T_COMPOUND, sizeof(ConsumedRange)));
    check_hdf5_status(file,
                      H5Tinsert(type, "source", offsetof(ConsumedRange, source), H5T_NATIVE_INT32));
    check_hdf5_status(file,
                      H5Tinsert(type, "epoch", offsetof(ConsumedRange, epoch), H5T_NATIVE_INT32));
    check_hdf5_status(file, H5Tinsert(type, "document", offsetof(ConsumedRange, document_hash),
                                      H5T_NATIVE_UINT64));
    check_hdf5_status(
        file, H5Tinsert(type, "first", offsetof(ConsumedRange, pairs.first), H5T_NATIVE_INT64));
    check_hdf5_status(
        file, H5Tinsert(type, "count", offsetof(ConsumedRange, pairs.count), H5T_NATIVE_INT64));
    return type;
}

static void write_optional_list(const Hdf5File *file, const char *name, hid_t type,
                                const void *records, int64_t count) {
    if (count > 0)
        index_write_list(file, name, type, records, count);
}

static void write_optional_text(const Hdf5File *file, const char *name, const char *text) {
    write_optional_list(file, name, H5T_NATIVE_UINT8, text, text ? (int64_t)strlen(text) : 0);
}

void index_write_corpus(const Hdf5File *file, const CorpusRecord *record) {
    attribute_write(file, RULES, H5T_NATIVE_UINT, &record->rules);
    write_optional_text(file, FILES, record->files);
    write_optional_text(file, RELEASE_1_0_FILES, record->release_1_0_files);
    write_optional_list(file, FILE_DIGESTS, H5T_NATIVE_UINT64, record->file_digests,
                        record->file_count);
    write_optional_list(file, TRAINED, H5T_NATIVE_UINT64, record->trained.hashes,
                        record->trained.count);
    write_optional_list(file, HELD_OUT, H5T_NATIVE_UINT64, record->held_out.hashes,
                        record->held_out.count);
    hid_t type = create_consumed_type(file);
    write_optional_list(file, CONSUMED, type, record->consumed, record->consumed_count);
    check_hdf5_status(file, H5Tclose(type));
}

static void *read_optional_list(const Hdf5File *file, const char *name, hid_t type,
                                int64_t *count) {
    return index_has(file, name) ? index_read_list(file, name, type, MAX_COUNT, count) : nullptr;
}

static char *read_optional_text(const Hdf5File *file, const char *name) {
    return index_has(file, name) ? index_read_text(file, name) : nullptr;
}

static DocumentSet read_document_set(const Hdf5File *file, const char *name) {
    DocumentSet set = {};
    set.hashes = read_optional_list(file, name, H5T_NATIVE_UINT64, &set.count);
    set.capacity = set.count;
    for (int64_t i = 1; i < set.count; i++)
        if (set.hashes[i] <= set.hashes[i - 1])
            reject_corrupt_file(file, format_string("%s is not ascending", name));
    return set;
}

static void read_consumed(const Hdf5File *file, CorpusRecord *record) {
    hid_t type = create_consumed_type(file);
    record->consumed = read_optional_list(file, CONSUMED, type, &record->consumed_count);
    check_hdf5_status(file, H5Tclose(type));
    for (int64_t i = 0; i < record->consumed_count; i++) {
        const ConsumedRange *range = &record->consumed[i];
        if (!is_within_bounds(range->source, 0, MAX_SOURCES - 1) || range->epoch < 0 ||
            !is_within_bounds(range->pairs.first, 0, MAX_COUNT) ||
            !is_within_bounds(range->pairs.count, 1, MAX_COUNT) ||
            (i > 0 && compare_consumed_ranges(range - 1, range) > 0))
            reject_corrupt_file(file, "an entry of " CONSUMED " is out of range or out of order");
    }
}

CorpusRecord checkpoint_read_corpus(const char *directory, bool reads_documents) {
    Hdf5File file = index_open_file(directory, false);
    CorpusRecord record = {};
    if (!attribute_try_read(&file, RULES, H5T_NATIVE_UINT, &record.rules)) {
        record.rules = RULE_READS_EVERY_FILE | RULE_1_0_ROWS;
        record.is_incomplete = true;
    }
    record.files = read_optional_text(&file, FILES);
    record.file_digests =
        read_optional_list(&file, FILE_DIGESTS, H5T_NATIVE_UINT64, &record.file_count);
    if (reads_documents) {
        record.trained = read_document_set(&file, TRAINED);
        record.held_out = read_document_set(&file, HELD_OUT);
        record.release_1_0_files =
            read_optional_text(&file, record.is_incomplete ? FILES : RELEASE_1_0_FILES);
        read_consumed(&file, &record);
    }
    hdf5_file_close(&file);
    return record;
}
