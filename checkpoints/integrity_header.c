#include "checkpoints/integrity_header.h"

#include "base/heap.h"
#include "checkpoints/checksum.h"
#include "checkpoints/format.h"
#include "io/raw_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC "longship"
#define HDF5_MAGIC "\211HDF\r\n\032\n"

constexpr int MAGIC_BYTES = 8;
constexpr int MIN_USER_BLOCK_BYTES = 512;
constexpr int CHUNK_BYTES = 1 << 20;

/* The skipped ranges follow it. */
typedef struct {
    char magic[MAGIC_BYTES];
    uint64_t checksum; /* of the bytes after it, except the skipped ranges */
    int64_t file_bytes, skipped_count;
} IntegrityHeader;

static int64_t get_range_list_bytes(int64_t count) { return count * (int64_t)sizeof(Range); }

int64_t get_integrity_header_bytes(int64_t skipped_count) {
    int64_t header_bytes = MIN_USER_BLOCK_BYTES;
    while (header_bytes < (int64_t)sizeof(IntegrityHeader) + get_range_list_bytes(skipped_count))
        header_bytes *= 2;
    return header_bytes;
}

/* Computes `*sum` over the bytes between the `skipped` ranges. Returns false if a read fails. */
static bool compute_metadata_checksum(RawFile file, const IntegrityHeader *header,
                                      const Range *skipped, uint64_t *sum) {
    char *chunk = heap_resize(nullptr, CHUNK_BYTES, 1);
    bool is_read = true;
    *sum = 0;
    for (int64_t i = 0; i <= header->skipped_count; i++) {
        int64_t offset = i ? skipped[i - 1].first + skipped[i - 1].count
                           : (int64_t)offsetof(IntegrityHeader, file_bytes);
        int64_t end = i < header->skipped_count ? skipped[i].first : header->file_bytes;
        for (; is_read && offset < end; offset += CHUNK_BYTES) {
            Range part = {offset, min64(CHUNK_BYTES, end - offset)};
            is_read = raw_read_bytes(file, part, chunk);
            uint64_t pair[] = {*sum, is_read ? compute_checksum(chunk, part.count) : 0};
            *sum = compute_checksum(pair, sizeof pair);
        }
    }
    free(chunk);
    return is_read;
}

void write_integrity_header(OutputFile *file, Range *skipped, int64_t count) {
    RawFile written = {file->descriptor, lseek(file->descriptor, 0, SEEK_END)};
    IntegrityHeader header = {.file_bytes = written.bytes, .skipped_count = count};
    memcpy(header.magic, MAGIC, MAGIC_BYTES);
    if (count > 0)
        qsort(skipped, (size_t)count, sizeof *skipped, compare_range_starts);
    output_file_write(file, &header, (Range){0, sizeof header});
    output_file_write(file, skipped, (Range){sizeof header, get_range_list_bytes(count)});
    if (header.file_bytes < 0 ||
        !compute_metadata_checksum(written, &header, skipped, &header.checksum))
        raise_runtime_error("cannot read back %s: %s", file->path,
                            errno ? strerror(errno) : "it is truncated");
    output_file_write(file, &header, (Range){0, sizeof header});
}

static ReadError make_error(const char *text, bool is_system_error) {
    ReadError error = {.is_system_error = is_system_error};
    snprintf(error.text, sizeof error.text, "%s", text);
    return error;
}

ReadError make_read_error(void) {
    return make_error(errno ? strerror(errno) : "it is truncated", errno != 0);
}

static bool are_ranges_ascending(const IntegrityHeader *header, const Range *skipped) {
    int64_t end = (int64_t)sizeof *header + get_range_list_bytes(header->skipped_count);
    for (const Range *range = skipped; range < skipped + header->skipped_count; range++) {
        if (range->first < end || range->count < 0 ||
            range->count > header->file_bytes - range->first)
            return false;
        end = range->first + range->count;
    }
    return true;
}

static ReadError verify_checksum(RawFile file, const IntegrityHeader *header,
                                 const Range *skipped) {
    uint64_t sum = 0;
    bool is_ascending = are_ranges_ascending(header, skipped);
    if (is_ascending && !compute_metadata_checksum(file, header, skipped, &sum))
        return make_read_error();
    if (!is_ascending || sum != header->checksum)
        return make_error("its metadata does not match its checksum", false);
    return (ReadError){};
}

static ReadError check_content(RawFile file) {
    IntegrityHeader header;
    if (!raw_read_bytes(file, (Range){0, sizeof header}, &header))
        return make_read_error();
    if (memcmp(header.magic, HDF5_MAGIC, MAGIC_BYTES) == 0)
        return (ReadError){};
    if (memcmp(header.magic, MAGIC, MAGIC_BYTES) != 0 ||
        !is_within_bounds(header.skipped_count, 0, MAX_TENSORS))
        return make_error("its integrity header is invalid", false);
    if (header.file_bytes != file.bytes)
        return make_error(header.file_bytes > file.bytes ? "it is truncated"
                                                         : "it is longer than its header states",
                          false);

    Range *skipped = NEW(Range, header.skipped_count);
    Range list = {sizeof header, get_range_list_bytes(header.skipped_count)};
    ReadError error = raw_read_bytes(file, list, skipped) ? verify_checksum(file, &header, skipped)
                                                          : make_read_error();
    free(skipped);
    return error;
}

ReadError check_integrity_header(const char *path) {
    /* Without O_NONBLOCK, opening a named pipe would block indefinitely. */
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return errno == ENOENT || errno == ENOTDIR ? make_error("it is missing", false)
                                                   : make_read_error();
    struct stat status;
    ReadError error = fstat(descriptor, &status) != 0 ? make_read_error()
                      : S_ISREG(status.st_mode)
                          ? check_content((RawFile){descriptor, status.st_size})
                          : make_error("it is not a file", false);
    return close(descriptor) == 0 ? error : make_read_error();
}
