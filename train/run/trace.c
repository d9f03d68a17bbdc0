#include "train/run/trace.h"

#include "base/clock.h"
#include "base/strings.h"
#include "io/files.h"
#include "kernels/spans.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

/* A job's first step warms caches and loads kernels. Its trace is written in case the job stops
 * there, and is then replaced by that of the next TRACED_STEP_COUNT steps. */
constexpr int TRACED_STEP_COUNT = 3;
constexpr int MAX_SPAN_COUNT = 1000000;
constexpr int CLOCK_SYNC_ROUND_COUNT = 16;

/* A rank's tracks. Spans must nest on each, and different axes' exchanges overlap. */
enum {
    TRACK_HOST = 1,
    TRACK_COMPUTE,
    TRACK_WAITS,
    TRACK_EXCHANGES,
    TRACK_COUNT = TRACK_EXCHANGES + AXIS_COUNT
};

bool trace_includes_step(const Trace *trace, const Config *config) {
    return config->run.trace && trace->step_count <= TRACED_STEP_COUNT;
}

/* Returns rank 0's clock minus this rank's. Rank 0 reads its clock while every rank is between two
 * readings, so each round bounds the offset. Ranks on rank 0's node get exactly 0. */
static double measure_clock_offset(World *world) {
    double lower_bound = -INFINITY, upper_bound = INFINITY;
    for (int round = 0; round < CLOCK_SYNC_ROUND_COUNT; round++) {
        double before = get_monotonic_seconds();
        world_barrier(world);
        double root_seconds = get_monotonic_seconds();
        world_broadcast(world, &root_seconds, sizeof root_seconds);
        lower_bound = fmax(lower_bound, root_seconds - get_monotonic_seconds());
        upper_bound = fmin(upper_bound, root_seconds - before);
    }
    return lower_bound <= 0 && upper_bound >= 0 ? 0 : (lower_bound + upper_bound) / 2;
}

static bool has_common_factor(int a, int b) { return b == 0 ? a > 1 : has_common_factor(b, a % b); }

/* Only ranks that are multiples of the stride are written. A stride that is coprime to the world
 * size selects ranks that differ along every mesh axis. */
static int choose_rank_stride(World *world, int64_t local_span_count) {
    double max_span_count = (double)max64(local_span_count, 1);
    world_max(world, &max_span_count, 1);
    int stride = cast_to_int(ceil_div(world->size, MAX_SPAN_COUNT / (int64_t)max_span_count));
    while (has_common_factor(stride, world->size))
        stride++;
    return stride;
}

static int get_track(SpanInfo info) {
    return info.kind == SPAN_HOST      ? TRACK_HOST
           : info.kind == SPAN_COMPUTE ? TRACK_COMPUTE
           : info.kind == SPAN_WAIT    ? TRACK_WAITS
                                       : TRACK_EXCHANGES + info.axis;
}

/* Viewers treat id 0 as the system's, and take a thread's id to be unique among all processes. */
static void open_event(FILE *out, const char *phase, const char *name, int rank, int track) {
    fprintf(out, ",\n{\"ph\":\"%s\",\"name\":\"%s\",\"pid\":%d,\"tid\":%d", phase, name, rank + 1,
            (rank + 1) * TRACK_COUNT + track);
}

static void write_track_name(FILE *out, int rank, int track) {
    static const char *const names[] = {nullptr, "host", "compute", "waits"};
    open_event(out, "M", "thread_name", rank, track);
    if (track < TRACK_EXCHANGES)
        fprintf(out, ",\"args\":{\"name\":\"%s\"}}", names[track]);
    else
        fprintf(out, ",\"args\":{\"name\":\"exchanges: %s\"}}",
                get_axis_name(track - TRACK_EXCHANGES));
}

/* Both ends are rounded to the nanosecond before the length is taken, so nested spans stay so. */
static void write_span(FILE *out, int rank, Span span, double origin_seconds) {
    double begin = round(1e9 * (span.begin - origin_seconds)),
           end = round(1e9 * (span.end - origin_seconds));
    open_event(out, "X", span.info.name, rank, get_track(span.info));
    fprintf(out, ",\"ts\":%.3f,\"dur\":%.3f,\"args\":{", begin / 1e3, (end - begin) / 1e3);
    for (int i = 0; i < COUNT_OF(span.info.details) && span.info.details[i].key; i++)
        fprintf(out, "%s\"%s\":%" PRId64, i ? "," : "", span.info.details[i].key,
                span.info.details[i].value);
    fputs("}}", out);
}

/* Each event is preceded by a comma. Names are string literals that need no escaping. */
static void write_rank(FILE *out, const Engine *engine, SpanList spans, double origin_seconds) {
    int rank = engine->world->rank;
    Coordinates coordinates = engine->coordinates;
    open_event(out, "M", "process_name", rank, TRACK_HOST);
    fprintf(out, ",\"args\":{\"name\":\"rank %d (tp %d, cp %d, pp %d, dp %d)\"}}", rank,
            coordinates.tp, coordinates.cp, coordinates.pp, coordinates.dp);
    bool is_named[TRACK_COUNT] = {false};
    for (int64_t i = 0; i < spans.count; i++) {
        int track = get_track(spans.items[i].info);
        if (!is_named[track])
            write_track_name(out, rank, track);
        is_named[track] = true;
        write_span(out, rank, spans.items[i], origin_seconds);
    }
}

/* On rank 0, the chosen ranks' events, as `bytes` of text. Time starts with the earliest span. */
static char *gather_events(const Engine *engine, SpanList spans, int stride, int64_t *bytes) {
    World *world = engine->world;
    double offset = measure_clock_offset(world);
    double negated_min_time = -INFINITY; /* the earliest time, negated for world_max */
    for (int64_t i = 0; i < spans.count; i++)
        negated_min_time = fmax(negated_min_time, -(spans.items[i].begin + offset));
    world_max(world, &negated_min_time, 1);

    char *local_text = nullptr;
    size_t local_bytes = 0;
    FILE *out = open_memstream(&local_text, &local_bytes);
    if (out && world->rank % stride == 0)
        write_rank(out, engine, spans, -negated_min_time - offset - 1e-6);
    if (!out || ferror(out) || fclose(out) != 0)
        raise_runtime_error("out of host memory for the trace");
    char *gathered_text = world_gather(world, local_text, (int64_t)local_bytes, bytes);
    free(local_text);
    return gathered_text;
}

static char *make_trace_path(const char *run_directory, int number) {
    return number == 1 ? format_string("%s/trace.json", run_directory)
                       : format_string("%s/trace-%d.json", run_directory, number);
}

static int find_unused_file_number(const char *run_directory) {
    for (int number = 1;; number++) {
        char *path = make_trace_path(run_directory, number);
        bool is_unused = get_path_kind(path, nullptr) == PATH_ABSENT;
        free(path);
        if (is_unused)
            return number;
    }
}

typedef struct {
    Trace *trace;
    const char *directory, *text;
} TraceWrite;

static void write_trace_text(void *context) {
    TraceWrite *request = context;
    Trace *trace = request->trace;
    trace->file_number =
        trace->file_number ? trace->file_number : find_unused_file_number(request->directory);
    SCOPED_BUFFER(path, make_trace_path(request->directory, trace->file_number));
    replace_file(path, request->text);
}

static void write_file(Trace *trace, const Engine *engine, const char *run_directory,
                       Error *error) {
    error_set_operation("writing the trace");
    World *world = engine->world;
    spans_synchronize_compute(engine->device);
    SpanList spans = spans_read(engine->device);
    spans.count = min64(spans.count, MAX_SPAN_COUNT);
    int stride = choose_rank_stride(world, spans.count);
    int64_t bytes = 0;
    char *events = gather_events(engine, spans, stride, &bytes);
    if (world->rank == 0) {
        char *text = format_string("{\"traceEvents\":[%.*s\n],\"otherData\":{\"ranks\":%d,"
                                   "\"rank_stride\":%d}}\n",
                                   cast_to_int(bytes - 1), events + 1, world->size, stride);
        error_try(error, write_trace_text, &(TraceWrite){trace, run_directory, text});
        free(text);
    }
    free(events);
    /* Otherwise the next step's spans would include waiting for rank 0's write. */
    world_barrier(world);
}

void trace_end_step(Trace *trace, const Engine *engine, const Config *config, bool is_last,
                    Error *error) {
    bool is_traced = trace_includes_step(trace, config);
    bool is_due =
        is_traced && (trace->step_count == 0 || trace->step_count == TRACED_STEP_COUNT || is_last);
    trace->step_count++;
    if (is_due)
        write_file(trace, engine, config->run.dir, error);
    if (is_due || !is_traced)
        spans_clear(engine->device);
}
