/* Measures the fraction of the ring's transfer time that overlaps attention, on a simulated link
 * on which a ring step's keys take half as long to transfer as to attend to. Each of the two ranks
 * needs a dedicated core.
 *
 *   mpirun --bind-to none -np 2 build/bench/slow_link TOKENS REPEATS */
#include "base/clock.h"
#include "base/heap.h"
#include "parallel/context/ring.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>

static const char USAGE[] = "usage: mpirun --bind-to none -np 2 slow_link TOKENS REPEATS";

constexpr int RANK_COUNT = 2;
constexpr int HEAD_COUNT = 8;
constexpr int KV_HEAD_COUNT = 2;
constexpr int HEAD_DIM = 64;

/* Forwards each transfer list to MPI, and delays its completion. A ring of two has one list in
 * flight. */
typedef struct {
    Transport transport, *mpi;
    double seconds_per_byte; /* 0 skips the transfers */
    double total_delay_seconds;
    pthread_t thread;
    int64_t ticket; /* MPI's; 0 when nothing is in flight */
    double delay_seconds;
} SlowLink;

/* The delay starts when both ends have posted and MPI has moved the bytes, so it is never too
 * short. */
static void *run_delay_thread(void *context) {
    SlowLink *link = context;
    link->mpi->wait(link->mpi, link->ticket);
    sleep_seconds(link->delay_seconds);
    return nullptr;
}

static int64_t start_delayed_transfers(Transport *transport, const ProcessGroup *group,
                                       const Transfer *transfers, int count) {
    SlowLink *link = (SlowLink *)transport;
    REQUIRE(link->ticket == 0);
    if (link->seconds_per_byte == 0)
        return 1;
    link->delay_seconds = 0;
    for (int i = 0; i < count; i++)
        link->delay_seconds =
            fmax(link->delay_seconds,
                 link->seconds_per_byte * (double)get_tensor_bytes(transfers[i].tensor));
    link->total_delay_seconds += link->delay_seconds;
    link->ticket = link->mpi->start(link->mpi, group, transfers, count);
    if (pthread_create(&link->thread, nullptr, run_delay_thread, link) != 0)
        raise_runtime_error("cannot start the link's thread");
    return link->ticket;
}

static void wait_for_delayed_transfers(Transport *transport, int64_t ticket) {
    SlowLink *link = (SlowLink *)transport;
    if (link->ticket == ticket && pthread_join(link->thread, nullptr) != 0)
        raise_runtime_error("cannot join the link's thread");
    link->ticket = 0;
}

typedef struct {
    Ring ring;
    LocalAttentionShard queries;
    DeviceBatch batch;
} Layer;

static void allocate_buffers(Layer *layer, Arena *arena, BatchShape shape) {
    LocalAttentionShard *queries = &layer->queries;
    Device *device = queries->device;
    int64_t rows = shape.block, q_cols = HEAD_COUNT * queries->head_dim,
            kv_cols = queries->head_dim * 2 * KV_HEAD_COUNT;
    device->workspace = arena_allocate_tensor(arena, MEMORY_WORKSPACE, FP32,
                                              ceil_div(device->workspace_bytes, 4), 1)
                            .data;
    queries->q = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, rows, q_cols);
    queries->out = queries->partial =
        arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, rows, q_cols);
    queries->dout = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, rows, q_cols);
    queries->dq = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, rows, q_cols);
    queries->kv = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, rows, kv_cols);
    queries->dkv = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, rows, kv_cols);
    queries->lse = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, rows, HEAD_COUNT);
    queries->softmax_delta = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, rows, HEAD_COUNT);
    layer->ring = ring_allocate_buffers(arena, RANK_COUNT, queries->kv, true);
    layer->batch = batch_allocate_buffers(arena, shape);
    queries->batch = &layer->batch;
}

/* Returns the memory, for the caller to release. */
static void *allocate_layer(Layer *layer, BatchShape shape) {
    Device *device = layer->queries.device;
    Arena counting_arena = {};
    allocate_buffers(layer, &counting_arena, shape);
    Arena arena = {.block = device_allocate(device, counting_arena.used_bytes),
                   .capacity_bytes = counting_arena.used_bytes};
    if (!arena.block)
        raise_input_error("out of memory: use fewer tokens");
    fill_tensor(device, make_tensor_view(arena.block, FP32, counting_arena.used_bytes / 4, 1),
                0.125F);
    allocate_buffers(layer, &arena, shape);
    return arena.block;
}

static Batch make_single_document_batch(Device *device, int rank, int64_t tokens) {
    Mesh mesh = {.tp = 1, .cp = RANK_COUNT, .pp = 1, .dp = 1, .ulysses = 1};
    BatchShape shape = {.sequence_count = 1, .seq_len = tokens, .layout = LAYOUT_ZIGZAG};
    Batch batch = batch_create(device, make_batch_shape(mesh, rank, shape));
    PackedSequence sequence = packed_sequence_create(tokens);
    sequence.length = sequence.segment_lengths[sequence.segment_count++] = cast_to_int(tokens);
    batch_build(&batch, &sequence);
    packed_sequence_free(&sequence);
    return batch;
}

enum { FORWARD, BACKWARD, PASS_COUNT };

/* Lowers min_seconds[pass] to the slower rank's time, if that is less. */
static void time_passes(double min_seconds[PASS_COUNT], World *world, const Layer *layer) {
    for (int pass = 0; pass < PASS_COUNT; pass++) {
        world_barrier(world);
        double start_seconds = get_monotonic_seconds();
        (pass == FORWARD ? ring_forward : ring_backward)(&layer->ring, &layer->queries);
        double seconds = get_monotonic_seconds() - start_seconds;
        world_max(world, &seconds, 1);
        min_seconds[pass] = fmin(min_seconds[pass], seconds);
    }
}

static void run_benchmark(World *world, SlowLink *link, const Layer *layer, int64_t repeat_count) {
    double baseline_seconds[PASS_COUNT] = {INFINITY, INFINITY},
           slow_seconds[PASS_COUNT] = {INFINITY, INFINITY};
    for (int64_t i = 0; i < repeat_count; i++)
        time_passes(baseline_seconds, world, layer);
    /* With the zigzag layout, the two ring steps have equal work. */
    double seconds_per_byte =
        baseline_seconds[FORWARD] / 2 / 2 / (double)get_tensor_bytes(layer->queries.kv);
    /* Interleaved, so that both are measured under the same machine load. */
    for (int64_t i = 0; i < 2 * repeat_count; i++) {
        link->seconds_per_byte = i % 2 ? 0 : seconds_per_byte;
        time_passes(i % 2 ? baseline_seconds : slow_seconds, world, layer);
    }
    double transfer_seconds = link->total_delay_seconds / (double)repeat_count;
    double exposed_seconds = slow_seconds[FORWARD] + slow_seconds[BACKWARD] -
                             baseline_seconds[FORWARD] - baseline_seconds[BACKWARD];
    if (world->rank > 0)
        return;
    printf("attention alone  %.4f s forward, %.4f s backward\n", baseline_seconds[FORWARD],
           baseline_seconds[BACKWARD]);
    printf("on the slow link %.4f s forward, %.4f s backward\n", slow_seconds[FORWARD],
           slow_seconds[BACKWARD]);
    printf("transfers        %.4f s, at %.1f MB/s\n", transfer_seconds, 1e-6 / seconds_per_byte);
    printf("hidden           %.1f%%\n", 100 * (1 - exposed_seconds / transfer_seconds));
}

int main(int argc, char **argv) {
    World *world = world_open();
    int64_t tokens = argc == 3 ? strtoll(argv[1], nullptr, 10) : 0;
    int64_t repeat_count = argc == 3 ? strtoll(argv[2], nullptr, 10) : 0;
    if (world->size != RANK_COUNT || tokens < 4 || tokens > INT32_MAX || repeat_count < 1 ||
        repeat_count > INT32_MAX)
        raise_input_error("%s", USAGE);

    Device *device = device_open((DeviceRequest){.kind = DEVICE_CPU,
                                                 .thread_count = 1,
                                                 .local_rank = world->local_rank,
                                                 .local_rank_count = world->local_size});
    SlowLink link = {.transport = {.name = "slow",
                                   .device = device,
                                   .start = start_delayed_transfers,
                                   .wait = wait_for_delayed_transfers},
                     .mpi = mpi_transport_open(world, device)};
    ProcessGroup group = {AXIS_CONTEXT, RANK_COUNT, world->rank, (int[]){0, 1}, &link.transport};
    Batch batch = make_single_document_batch(device, world->rank, tokens);
    Layer layer = {
        .queries = {
            .device = device, .group = &group, .head_dim = HEAD_DIM, .scale = 1 / sqrtf(HEAD_DIM)}};
    void *memory = allocate_layer(&layer, batch.shape);
    batch_upload(device, &layer.batch, &batch);

    run_benchmark(world, &link, &layer, repeat_count);

    transport_close(link.mpi);
    device_release(device, memory);
    batch_free(device, &batch);
    device_close(device);
    world_close(world);
    return 0;
}
