/* An event file is a series of checksummed records, each a protocol buffer of the type Event. */
#include "train/run/tensorboard.h"

#include "base/heap.h"
#include "base/integers.h"
#include "base/strings.h"
#include "io/files.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define FILE_PREFIX "events.out.tfevents."
#define FILE_NAME_FORMAT FILE_PREFIX "%010" PRId64 ".longship-metrics"
#define WRITER_NAME "longship"

/* Field numbers, from TensorBoard's event.proto and summary.proto. */
constexpr int EVENT_TIME = 1;
constexpr int EVENT_STEP = 2;
constexpr int EVENT_VERSION = 3;
constexpr int EVENT_SUMMARY = 5;
constexpr int EVENT_SESSION = 7;
constexpr int EVENT_SOURCE = 10;
constexpr int SOURCE_WRITER = 1;
constexpr int SESSION_STATUS = 1;
constexpr int SUMMARY_VALUE = 1;
constexpr int VALUE_TAG = 1;
constexpr int VALUE_FLOAT = 2;
constexpr int STATUS_START = 1;

typedef enum { WIRE_VARINT = 0, WIRE_64_BITS = 1, WIRE_BYTES = 2, WIRE_32_BITS = 5 } WireType;

typedef struct {
    uint8_t *bytes;
    int64_t count, capacity;
} Message;

static void put_bytes(Message *message, const void *bytes, int64_t count) {
    if (count == 0)
        return;
    if (!message->bytes || message->count + count > message->capacity) {
        message->capacity = 2 * (message->count + count) + 64;
        message->bytes = heap_resize(message->bytes, message->capacity, 1);
    }
    memcpy(message->bytes + message->count, bytes, (size_t)count);
    message->count += count;
}

static void put_varint(Message *message, uint64_t value) {
    for (; value > 127; value >>= 7)
        put_bytes(message, &(uint8_t){(uint8_t)(value | 128)}, 1);
    put_bytes(message, &(uint8_t){(uint8_t)value}, 1);
}

static void put_integer(Message *message, int field, int64_t value) {
    put_varint(message, field << 3 | WIRE_VARINT);
    put_varint(message, (uint64_t)value);
}

/* Numbers are copied in host byte order, which must be little-endian. */
static void put_field(Message *message, int field, WireType wire_type, const void *bytes,
                      int64_t count) {
    put_varint(message, field << 3 | wire_type);
    if (wire_type == WIRE_BYTES)
        put_varint(message, (uint64_t)count);
    put_bytes(message, bytes, count);
}

static void put_text(Message *message, int field, const char *text) {
    put_field(message, field, WIRE_BYTES, text, (int64_t)strlen(text));
}

/* Takes ownership of `child`. */
static void put_message(Message *message, int field, Message child) {
    put_field(message, field, WIRE_BYTES, child.bytes, child.count);
    free(child.bytes);
}

static Message make_event(double time, int64_t step) {
    Message event = {};
    put_field(&event, EVENT_TIME, WIRE_64_BITS, &time, sizeof time);
    put_integer(&event, EVENT_STEP, step);
    return event;
}

/* CRC-32C, masked as the TFRecord format requires. */
static uint32_t compute_masked_crc(const void *data, int64_t count) {
    uint32_t sum = UINT32_MAX;
    for (int64_t i = 0; i < count; i++) {
        sum ^= ((const uint8_t *)data)[i];
        for (int bit = 0; bit < 8; bit++)
            sum = sum >> 1 ^ (sum & 1) * 0x82f63b78U;
    }
    sum = ~sum;
    return (sum >> 15 | sum << 17) + 0xa282ead8U;
}

static void write_with_checksum(EventFile events, const void *data, int64_t count) {
    uint32_t sum = compute_masked_crc(data, count);
    if (fwrite(data, (size_t)count, 1, events.file) != 1 ||
        fwrite(&sum, sizeof sum, 1, events.file) != 1)
        raise_runtime_error("cannot write %s: %s", events.path, strerror(errno));
}

/* Takes ownership of `event`. */
static void write_record(EventFile events, Message event) {
    write_with_checksum(events, &event.count, sizeof event.count);
    write_with_checksum(events, event.bytes, event.count);
    free(event.bytes);
}

/* A TensorBoard that has read an earlier file must drop it. Its Python loader does so at a START of
 * step 0; its Rust loader ignores that, but drops a tag's points from any step that comes again. */
static void write_header(EventFile events, double now) {
    Message version = make_event(now, 0), source = {};
    put_text(&version, EVENT_VERSION, "brain.Event:2");
    put_text(&source, SOURCE_WRITER, WRITER_NAME);
    put_message(&version, EVENT_SOURCE, source);
    write_record(events, version);

    Message start = make_event(now, 0), session = {};
    put_integer(&session, SESSION_STATUS, STATUS_START);
    put_message(&start, EVENT_SESSION, session);
    write_record(events, start);
}

static bool has_longship_header(const char *path) {
    char header[64];
    FILE *file = get_path_kind(path, nullptr) == PATH_FILE ? fopen(path, "re") : nullptr;
    size_t count = file ? fread(header, 1, sizeof header, file) : 0;
    if (file && fclose(file) != 0)
        raise_runtime_error("cannot read %s: %s", path, strerror(errno));
    return memmem(header, count, WRITER_NAME, strlen(WRITER_NAME)) != nullptr;
}

/* Returns 0 if `name` does not match FILE_NAME_FORMAT. */
static int64_t parse_file_number(const char *name) {
    if (strncmp(name, FILE_PREFIX, strlen(FILE_PREFIX)) != 0)
        return 0;
    int64_t number = strtoll(name + strlen(FILE_PREFIX), nullptr, 10);
    char expected_name[64];
    snprintf(expected_name, sizeof expected_name, FILE_NAME_FORMAT, number);
    return number > 0 && number < INT64_MAX && strcmp(name, expected_name) == 0 ? number : 0;
}

static int64_t find_max_file_number(StringList names) {
    int64_t max_number = 0;
    for (int i = 0; i < names.count; i++)
        max_number = max64(max_number, parse_file_number(names.items[i]));
    return max_number;
}

/* The files are not deleted, because the Python loader stalls on a file that disappears. */
static void truncate_event_files(const char *run_directory, StringList names) {
    for (int i = 0; i < names.count; i++) {
        char *path = format_string("%s/%s", run_directory, names.items[i]);
        if (parse_file_number(names.items[i]) && has_longship_header(path) &&
            truncate(path, 0) != 0)
            raise_runtime_error("cannot truncate %s: %s", path, strerror(errno));
        free(path);
    }
}

/* Takes ownership of `path`. */
static EventFile open_events(char *path, const char *mode) {
    EventFile events = {path, fopen(path, mode)};
    if (!events.file)
        raise_runtime_error("cannot write %s: %s", path, strerror(errno));
    return events;
}

EventFile events_begin(const char *run_directory) {
    StringList names = list_directory(run_directory);
    truncate_event_files(run_directory, names);
    /* TensorBoard reads files in name order, so the number must increase even if the clock does
     * not. */
    int64_t now = time(nullptr), number = max64(now, find_max_file_number(names) + 1);
    string_list_free(&names);
    EventFile events =
        open_events(format_string("%s/" FILE_NAME_FORMAT, run_directory, number), "wxe");
    write_header(events, (double)now);
    return events;
}

EventFile events_reopen(const char *run_directory) {
    StringList names = list_directory(run_directory);
    char *path = format_string("%s/" FILE_NAME_FORMAT, run_directory, find_max_file_number(names));
    string_list_free(&names);
    if (has_longship_header(path))
        return open_events(path, "ae");
    free(path);
    return (EventFile){};
}

/* The numbers in an object are tagged "object/key", which TensorBoard shows as one section. */
static void put_scalars(Message *summary, const char *tag, json_t *value) {
    if (json_is_number(value)) {
        Message scalar = {};
        float number = (float)json_number_value(value);
        put_text(&scalar, VALUE_TAG, tag);
        put_field(&scalar, VALUE_FLOAT, WIRE_32_BITS, &number, sizeof number);
        put_message(summary, SUMMARY_VALUE, scalar);
    }
    const char *key = nullptr;
    json_t *member = nullptr;
    json_object_foreach (value, key, member) {
        char *child = format_string("%s/%s", tag, key);
        put_scalars(summary, child, member);
        free(child);
    }
}

void events_write(EventFile events, json_t *line) {
    const json_t *timestamp = json_object_get(line, "time");
    Message event = make_event(timestamp ? json_number_value(timestamp) : (double)time(nullptr),
                               json_integer_value(json_object_get(line, "step")));
    Message summary = {};
    const char *key = nullptr;
    json_t *member = nullptr;
    json_object_foreach (line, key, member) {
        if (strcmp(key, "step") != 0 && strcmp(key, "time") != 0)
            put_scalars(&summary, key, member);
    }
    put_message(&event, EVENT_SUMMARY, summary);
    write_record(events, event);
}

void events_close(EventFile events) {
    if (fclose(events.file) != 0)
        raise_runtime_error("cannot write %s: %s", events.path, strerror(errno));
    free(events.path);
}
