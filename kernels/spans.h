/* Spans: named key ranges of a step, for the metrics of waiting, the trace and NVIDIA's profilers.
 * On a GPU a span is a pair of timed events on a stream, so timing it never blocks the host. All
 * calls are Local, and all but span_add belong to the thread that queues the kernels. */
#pragma once

#include "kernels/device.h"

typedef enum {
    SPAN_COMPUTE,  /* work on the compute stream; its end records a heartbeat */
    SPAN_WAIT,     /* the compute stream waits for an exchange */
    SPAN_EXCHANGE, /* a list of transfers runs */
    SPAN_HOST,     /* timed by the host's clock on any device */
} SpanKind;

/* Its strings must be literals. */
typedef struct {
    const char *name;
    struct {
        const char *key; /* null where there is no detail */
        int64_t value;
    } details[2];
    SpanKind kind;
    int axis;      /* the mesh's axis, for a wait or an exchange */
    Stream stream; /* null is the compute stream */
} SpanInfo;

typedef struct {
    SpanInfo info;
    double begin, end; /* as get_monotonic_seconds returns them */
} Span;

/* Which of the spans that begin from now on are timed. At first, none is. */
typedef enum { TIME_NOTHING, TIME_WAITS, TIME_EVERYTHING } SpanTiming;
void spans_set_timing(Device *device, SpanTiming timing);

/* Spans nest: span_end ends the innermost. */
void span_begin(Device *device, SpanInfo info);
void span_end(Device *device);

/* A span of host time that ends now. From any thread. */
void span_add(Device *device, SpanInfo info, double begin);

/* stream_synchronize on the compute stream, which also ties the device's clock to the host's. */
void spans_synchronize_compute(Device *device);

/* The spans that have been read since spans_clear; the last `new_count` of them were read by this
 * call. A span on a stream is read only if it ended before the latest spans_synchronize_compute.
 * The list is valid until the next call. */
typedef struct {
    const Span *items;
    int64_t count, new_count;
} SpanList;
SpanList spans_read(Device *device);
void spans_clear(Device *device);

/* For device_open and device_close. The planner's device calls neither, and then span_begin and
 * span_end do nothing. */
void spans_open(Device *device);
void spans_close(Device *device);
