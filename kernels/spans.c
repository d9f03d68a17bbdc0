/* A GPU reports only the time between two events. So spans_synchronize_compute records an anchor
 * event, waits for it and reads the host's clock; earlier events are timed relative to that
 * anchor. */
#include "kernels/spans.h"

#include "base/clock.h"
#include "base/heap.h"
#include "kernels/runtime.h"

#include <math.h>
#include <pthread.h>

constexpr int MAX_DEPTH = 16;

/* A span that has not been read. */
typedef struct Timer {
    Span span;
    bool on_stream;
    Event begin_event, end_event; /* null until it is first used on a stream */
    int64_t anchor_count;         /* Spans.anchor_count when it ended */
    struct Timer *next;
} Timer;

typedef struct Spans {
    _Atomic SpanTiming timing;
    struct {
        SpanKind kind;
        Timer *timer; /* null if it is not timed */
    } open[MAX_DEPTH];
    int depth;

    Event anchor;
    double anchor_seconds,
        previous_anchor_seconds; /* the host's time at the latest anchor, and the one before */
    int64_t anchor_count;        /* so far */

    /* A host callback would stall the compute stream, so heartbeats have their own stream, which
     * waits for heartbeat_event. */
    Stream heartbeat_stream;
    Event heartbeat_event;

    Span *read;
    int64_t count, capacity;

    pthread_mutex_t lock; /* guards the two lists */
    Timer *ended, *free_list;
} Spans;

void spans_open(Device *device) {
    Spans *spans = device->spans = NEW(Spans, 1);
    REQUIRE(pthread_mutex_init(&spans->lock, nullptr) == 0);
    spans->anchor = device->runtime->event_create(device, true);
    spans->heartbeat_event = event_create(device);
}

static void free_timers(Device *device, Timer *timer) {
    for (Timer *next = nullptr; timer; timer = next) {
        next = timer->next;
        if (timer->begin_event) {
            event_destroy(device, timer->begin_event);
            event_destroy(device, timer->end_event);
        }
        free(timer);
    }
}

void spans_close(Device *device) {
    Spans *spans = device->spans;
    if (spans->heartbeat_stream) {
        stream_synchronize(device, spans->heartbeat_stream);
        stream_destroy(device, spans->heartbeat_stream);
    }
    free_timers(device, spans->ended);
    free_timers(device, spans->free_list);
    event_destroy(device, spans->anchor);
    event_destroy(device, spans->heartbeat_event);
    REQUIRE(pthread_mutex_destroy(&spans->lock) == 0);
    free(spans->read);
    free(spans);
}

void spans_set_timing(Device *device, SpanTiming timing) { device->spans->timing = timing; }

static void push_timer(Spans *spans, Timer **list, Timer *timer) {
    REQUIRE(pthread_mutex_lock(&spans->lock) == 0);
    timer->next = *list;
    *list = timer;
    REQUIRE(pthread_mutex_unlock(&spans->lock) == 0);
}

static Timer *pop_timer(Spans *spans, Timer **list) {
    REQUIRE(pthread_mutex_lock(&spans->lock) == 0);
    Timer *timer = *list;
    *list = timer ? timer->next : nullptr;
    REQUIRE(pthread_mutex_unlock(&spans->lock) == 0);
    return timer;
}

/* Null if such a span is not being timed. */
static Timer *acquire_timer(Spans *spans, SpanInfo info) {
    if (spans->timing < (info.kind == SPAN_WAIT ? TIME_WAITS : TIME_EVERYTHING))
        return nullptr;
    Timer *timer = pop_timer(spans, &spans->free_list);
    timer = timer ? timer : NEW(Timer, 1);
    timer->span = (Span){.info = info, .begin = get_monotonic_seconds()};
    timer->on_stream = false;
    return timer;
}

static void record_timer_event(Device *device, const Timer *timer, Event event) {
    Stream stream = timer->span.info.stream;
    event_record(device, event, stream ? stream : device->compute);
}

void span_begin(Device *device, SpanInfo info) {
    Spans *spans = device->spans;
    if (!spans)
        return;
    REQUIRE(spans->depth < MAX_DEPTH);
    device->runtime->range_begin(device, info.name);
    Timer *timer = acquire_timer(spans, info);
    spans->open[spans->depth].kind = info.kind;
    spans->open[spans->depth++].timer = timer;
    if (!timer || device->has_host_memory || info.kind == SPAN_HOST)
        return;
    if (!timer->begin_event) {
        timer->begin_event = device->runtime->event_create(device, true);
        timer->end_event = device->runtime->event_create(device, true);
    }
    timer->on_stream = true;
    record_timer_event(device, timer, timer->begin_event);
}

/* A launch returns even if the device hangs, so the heartbeat is recorded only on completion. */
static void queue_heartbeat(Device *device) {
    Spans *spans = device->spans;
    if (!spans->heartbeat_stream)
        spans->heartbeat_stream = stream_create(device);
    event_record(device, spans->heartbeat_event, device->compute);
    stream_wait(device, spans->heartbeat_stream, spans->heartbeat_event);
    device->runtime->stream_record_heartbeat(device, spans->heartbeat_stream);
}

void span_end(Device *device) {
    Spans *spans = device->spans;
    if (!spans)
        return;
    REQUIRE(spans->depth > 0);
    Timer *timer = spans->open[--spans->depth].timer;
    if (timer) {
        if (timer->on_stream)
            record_timer_event(device, timer, timer->end_event);
        timer->span.end = get_monotonic_seconds();
        timer->anchor_count = spans->anchor_count;
        push_timer(spans, &spans->ended, timer);
    }
    if (spans->open[spans->depth].kind == SPAN_COMPUTE)
        queue_heartbeat(device);
    device->runtime->range_end(device);
}

void span_add(Device *device, SpanInfo info, double begin) {
    Spans *spans = device->spans;
    Timer *timer = acquire_timer(spans, info);
    if (!timer)
        return;
    timer->span = (Span){info, begin, get_monotonic_seconds()};
    push_timer(spans, &spans->ended, timer);
}

void spans_synchronize_compute(Device *device) {
    Spans *spans = device->spans;
    if (spans)
        event_record(device, spans->anchor, device->compute);
    stream_synchronize(device, device->compute);
    if (!spans)
        return;
    spans->previous_anchor_seconds = spans->anchor_seconds;
    spans->anchor_seconds = get_monotonic_seconds();
    spans->anchor_count++;
}

/* The two clocks drift, so an event's time is clamped to the previous anchor; otherwise it could
 * overlap spans that were already read. */
static double get_host_seconds(Device *device, Event event) {
    const Spans *spans = device->spans;
    double seconds_before_anchor =
        device->runtime->get_elapsed_seconds(device, event, spans->anchor);
    return fmax(spans->anchor_seconds - seconds_before_anchor, spans->previous_anchor_seconds);
}

/* Converts the span to host time. Returns false if its events have not completed. */
static bool resolve_timer(Device *device, Timer *timer) {
    if (!timer->on_stream)
        return true;
    if (timer->anchor_count == device->spans->anchor_count ||
        !event_is_done(device, timer->end_event))
        return false;
    timer->span.begin = get_host_seconds(device, timer->begin_event);
    timer->span.end = get_host_seconds(device, timer->end_event);
    return true;
}

SpanList spans_read(Device *device) {
    Spans *spans = device->spans;
    int64_t old_count = spans->count;
    Timer *unresolved = nullptr, *timer = nullptr;
    while ((timer = pop_timer(spans, &spans->ended))) {
        if (!resolve_timer(device, timer)) {
            push_timer(spans, &unresolved, timer);
            continue;
        }
        if (spans->count == spans->capacity) {
            spans->capacity = 2 * spans->capacity + 64;
            spans->read = heap_resize(spans->read, spans->capacity, sizeof(Span));
        }
        spans->read[spans->count++] = timer->span;
        push_timer(spans, &spans->free_list, timer);
    }
    while ((timer = pop_timer(spans, &unresolved)))
        push_timer(spans, &spans->ended, timer);
    return (SpanList){spans->read, spans->count, spans->count - old_count};
}

void spans_clear(Device *device) { device->spans->count = 0; }
