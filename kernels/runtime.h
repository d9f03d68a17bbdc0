/* The table of calls that a backend implements for device.h and spans.h. */
#pragma once

#include "kernels/device.h"

typedef struct Runtime {
    void (*close)(Device *); /* releases `state` and the compute stream, not the Device */
    int64_t (*get_free_bytes)(Device *);
    void *(*allocate)(Device *, int64_t bytes); /* null if out of memory */
    void (*release)(Device *, void *memory);
    void *(*allocate_pinned)(Device *, int64_t bytes); /* null if out of memory */
    void (*release_pinned)(Device *, void *memory);
    void (*upload)(Device *, Stream, void *to, const void *from, int64_t bytes);
    void (*download)(Device *, Stream, void *to, const void *from, int64_t bytes);
    Stream (*stream_create)(Device *);
    void (*stream_destroy)(Device *, Stream);
    void (*stream_wait)(Device *, Stream, Event);
    void (*stream_synchronize)(Device *, Stream);
    void (*stream_record_heartbeat)(Device *, Stream); /* queues record_heartbeat() */
    Event (*event_create)(Device *, bool timed);
    void (*event_destroy)(Device *, Event);
    void (*event_record)(Device *, Event, Stream);
    bool (*event_is_done)(Device *, Event);
    /* Both events are timed and done. Null on a device with `has_host_memory`. */
    double (*get_elapsed_seconds)(Device *, Event, Event later);
    /* A named range of the host's time, for an outside profiler. */
    void (*range_begin)(Device *, const char *name);
    void (*range_end)(Device *);
} Runtime;
