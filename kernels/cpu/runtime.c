/* CPU calls are synchronous, so streams and events have no state. */
#include "base/heartbeat.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/memory.h"

#include <stdlib.h>
#include <string.h>

static void close_cpu(Device *device) { free(device->state); }

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
static void copy_bytes(Device *device, Stream stream, void *to, const void *from, int64_t bytes) {
    memcpy(to, from, (size_t)bytes);
}

/* A handle is the device's own address, so that callers may take null to mean "none". */
static Stream create_stream(Device *device) { return (Stream)device; }
static Event create_event(Device *device, bool timed) { return (Event)device; }
static bool is_event_done(Device *device, Event event) { return true; }
static void record_heartbeat_now(Device *device, Stream stream) { record_heartbeat(); }
static void ignore_stream(Device *device, Stream stream) {}
static void ignore_event(Device *device, Event event) {}
static void ignore_wait(Device *device, Stream stream, Event event) {}
static void ignore_record(Device *device, Event event, Stream stream) {}
static void ignore_range_begin(Device *device, const char *name) {}
static void ignore_range_end(Device *device) {}
#pragma GCC diagnostic pop

const Runtime cpu_runtime = {
    .close = close_cpu,
    .get_free_bytes = cpu_get_free_bytes,
    .allocate = cpu_allocate,
    .release = cpu_release,
    .allocate_pinned = cpu_allocate,
    .release_pinned = cpu_release,
    .upload = copy_bytes,
    .download = copy_bytes,
    .stream_create = create_stream,
    .stream_destroy = ignore_stream,
    .stream_wait = ignore_wait,
    .stream_synchronize = ignore_stream,
    .stream_record_heartbeat = record_heartbeat_now,
    .event_create = create_event,
    .event_destroy = ignore_event,
    .event_record = ignore_record,
    .event_is_done = is_event_done,
    .range_begin = ignore_range_begin,
    .range_end = ignore_range_end,
};
