#include "data/extra_files.h"

#include "base/heap.h"
#include "base/heartbeat.h"
#include "data/file_format.h"
#include "io/hdf5_reader.h"

#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>

/* A README, a license, a dataset card, metadata or a script. */
static bool is_documentation(const char *path) {
    static const char pattern[] =
        "@(@(readme|license|licence|copying|notice|citation|changelog|authors|*sums)?([-_.]*)|"
        "*.@(md|rst|json|yaml|yml|toml|cff|log|py|sh|md5|sha256))";
    const char *separator = strrchr(path, '/');
    return fnmatch(pattern, separator ? separator + 1 : path, FNM_EXTMATCH | FNM_CASEFOLD) == 0 &&
           !detect_token_file_format(path) && !path_has_sibling(path, ".idx", ".bin");
}

static bool is_validation_file(const char *path) {
    Hdf5Reader file = hdf5_reader_open(path);
    char *split = hdf5_read_string_attribute(&file, "split");
    hdf5_reader_close(&file);
    /* Release 1.0 wrote no attribute, but named the file after the training file. */
    bool is_validation =
        split ? strcmp(split, "valid") == 0 : path_has_sibling(path, ".valid.h5", ".h5");
    free(split);
    return is_validation;
}

/* Removes the null items. */
static void compact_path_list(StringList *files) {
    int64_t kept_count = 0;
    for (int64_t i = 0; i < files->count; i++)
        if (files->items[i])
            files->items[kept_count++] = files->items[i];
    files->count = kept_count;
}

static void remove_item(StringList *files, int64_t index) {
    free(files->items[index]);
    files->items[index] = nullptr;
}

void remove_extra_files(StringList *files, const char *key, const char *path, PathFilter filter) {
    bool has_token_files = false, has_other_data = false;
    bool *is_validation = NEW(bool, files->count);
    for (int64_t i = 0; i < files->count; i++) {
        const FileFormat *format = detect_token_file_format(files->items[i]);
        has_token_files |= format != nullptr;
        is_validation[i] = filter != FILTER_DOCUMENTATION && format == &TOKEN_FILE_FORMAT &&
                           is_validation_file(files->items[i]);
        record_heartbeat();
    }
    for (int64_t i = 0; has_token_files && i < files->count; i++) {
        if (is_documentation(files->items[i]))
            remove_item(files, i);
        else
            has_other_data |= !is_validation[i];
    }
    for (int64_t i = 0; i < files->count; i++)
        if (is_validation[i] && (has_other_data || filter == FILTER_VALIDATION_FILES))
            remove_item(files, i);
    free(is_validation);
    compact_path_list(files);
    if (files->count == 0)
        raise_input_error(
            "%s: %s is validation data from `longship prepare`, which is not trained on: name "
            "it in data.valid, or set data.valid_overlap=keep",
            key, path);
}

typedef struct {
    dev_t device;
    ino_t inode;
    int64_t index;
} FileIdentity;

static int compare_identities(const void *left, const void *right) {
    const FileIdentity *a = left, *b = right;
    if (a->device != b->device)
        return a->device < b->device ? -1 : 1;
    if (a->inode != b->inode)
        return a->inode < b->inode ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

void remove_repeated_files(StringList *files) {
    FileIdentity *identities = NEW(FileIdentity, files->count);
    int64_t count = 0;
    for (int64_t i = 0; i < files->count; i++) {
        struct stat status;
        if (stat(files->items[i], &status) == 0)
            identities[count++] = (FileIdentity){status.st_dev, status.st_ino, i};
        record_heartbeat();
    }
    qsort(identities, (size_t)count, sizeof *identities, compare_identities);
    for (int64_t i = 1; i < count; i++)
        if (identities[i].device == identities[i - 1].device &&
            identities[i].inode == identities[i - 1].inode)
            remove_item(files, identities[i].index);
    free(identities);
    compact_path_list(files);
}
