#include "planner/simulated_rank.h"

#include "base/heap.h"
#include "engine/step.h"

#include <math.h>
#include <string.h>

/* A Stream points to the time at which its work ends, and an Event to the time at which it
 * fires. */
static double *get_handle_time(void *handle) { return handle; }

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"

/* Host code never dereferences a device address, so any non-null value works. */
/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
static void *allocate_placeholder(Device *device, int64_t bytes) { return (void *)ARENA_ALIGNMENT; }
static void release_placeholder(Device *device, void *memory) {}

static void simulate_host_copy(Device *device, Stream stream, int64_t bytes) {
    SimulatedRank *simulated = device->state;
    double seconds = (double)bytes /
                     (1e9 * simulated->hardware->host_gb_per_s * simulated->hardware->link_share);
    if (stream == device->compute)
        add_simulated_time(simulated, TIME_OTHER, seconds);
    else if (device->kind == DEVICE_CPU)
        add_simulated_time(simulated, TIME_OFFLOAD, seconds);
    else
        *get_handle_time(stream) += seconds;
}

static void simulate_upload(Device *device, Stream stream, void *destination, const void *source,
                            int64_t bytes) {
    simulate_host_copy(device, stream, bytes);
}

/* Downloads on the compute stream are read by the host: expert offsets, or sums, which may be 0. */
static void simulate_download(Device *device, Stream stream, void *destination, const void *source,
                              int64_t bytes) {
    SimulatedRank *simulated = device->state;
    simulate_host_copy(device, stream, bytes);
    if (stream != device->compute)
        return;
    if (destination == simulated->engine->model->workspace.dispatcher.offsets) {
        simulate_routing(simulated, destination);
        simulated->routing_count++;
    } else {
        memset(destination, 0, (size_t)bytes);
    }
}

static void wait_for_event(Device *device, Stream stream, Event event) {
    if (stream == device->compute)
        wait_until_simulated_time(device->state, TIME_OFFLOAD, *get_handle_time(event));
    else
        *get_handle_time(stream) = fmax(*get_handle_time(stream), *get_handle_time(event));
}

static Stream create_stream(Device *device) { return (Stream)NEW(double, 1); }
static void destroy_stream(Device *device, Stream stream) { free(stream); }
static void synchronize_stream(Device *device, Stream stream) {}
static Event create_event(Device *device, bool is_timed) { return (Event)NEW(double, 1); }
static void destroy_event(Device *device, Event event) { free(event); }
static void record_event(Device *device, Event event, Stream stream) {
    *get_handle_time(event) = *get_handle_time(stream);
}
#pragma GCC diagnostic pop

/* Only the functions that a step calls. */
static const Runtime SIMULATED_RUNTIME = {.allocate = allocate_placeholder,
                                          .release = release_placeholder,
                                          .allocate_pinned = allocate_placeholder,
                                          .release_pinned = release_placeholder,
                                          .upload = simulate_upload,
                                          .download = simulate_download,
                                          .stream_create = create_stream,
                                          .stream_destroy = destroy_stream,
                                          .stream_wait = wait_for_event,
                                          .stream_synchronize = synchronize_stream,
                                          .event_create = create_event,
                                          .event_destroy = destroy_event,
                                          .event_record = record_event};

static void make_batches(SimulatedRank *simulated) {
    const Engine *engine = simulated->engine;
    BatchShape shape = engine->model->options.batch;
    simulated->work = NEW(SimulatedWork, engine->micro_batch_count);
    simulated->batches = NEW(Batch, engine->micro_batch_count);
    for (int i = 0; i < engine->micro_batch_count; i++)
        simulated->batches[i] = (Batch){.shape = shape,
                                        .host = batch_allocate_buffers(&(Arena){}, shape).arrays,
                                        .ring_plans = ring_plans_create(&shape)};
}

SimulatedRank *simulated_rank_open(const PlanJob *job, int rank) {
    SimulatedRank *simulated = NEW(SimulatedRank, 1);
    *simulated = (SimulatedRank){.transport = make_simulated_transport(&simulated->device),
                                 .device = job->device,
                                 .world = {.rank = rank, .size = 1, .local_size = 1},
                                 .hardware = job->hardware,
                                 .compute_units = job_count_compute_units(job)};
    Device *device = &simulated->device;
    device->runtime = &SIMULATED_RUNTIME;
    device->kernels = &SIMULATED_KERNELS;
    device->state = simulated;
    device->compute = (Stream)&simulated->clock;

    Engine *engine = simulated->engine =
        engine_plan(&job->config, device, rank, job->rank_count, true);
    engine->world = &simulated->world;
    for (int axis = 0; axis < AXIS_COUNT; axis++) {
        engine->groups[axis].transport = &simulated->transport;
        simulated->node_counts[axis] = hardware_count_nodes(job->hardware, &engine->groups[axis]);
    }
    engine_bind_memory(engine, device_allocate(device, engine->arena.used_bytes));
    model_prepare(engine->model);
    for (int i = 0; i < engine->slot_count; i++)
        allocate_host_activations(&engine->slots[i], engine->model);
    make_batches(simulated);
    simulated->exchange_times = NEW(double, engine->training.count);
    return simulated;
}

void simulated_rank_close(SimulatedRank *simulated) {
    for (int i = 0; i < simulated->engine->micro_batch_count; i++)
        ring_plans_free(simulated->batches[i].ring_plans, &simulated->batches[i].shape);
    engine_free(simulated->engine);
    free(simulated->batches);
    free(simulated->work);
    free(simulated->completions);
    free(simulated->exchange_times);
    free(simulated);
}

/* The profile is that of the widest attention window, and is used for every window. */
static void fill_ring_plans(const Batch *batch, const SimulatedWork *work) {
    BatchShape shape = batch->shape;
    for (int i = 0; i < get_ring_plan_count(&shape); i++) {
        profile_count_ring_steps(batch->ring_plans[i].steps, work->profile, work->ring_rank, shape);
        batch->ring_plans[i].query_split_index =
            shape.ring_size > 1 ? shape.block / 2 : shape.block;
    }
}

void simulate_step(SimulatedRank *simulated) {
    Engine *engine = simulated->engine;
    for (int i = 0; i < engine->micro_batch_count; i++)
        fill_ring_plans(&simulated->batches[i], &simulated->work[i]);
    simulated->clock = 0;
    compute_step_gradients(engine, simulated->batches, (BatchCounts){.tokens = 1, .targets = 1});
    simulate_network_contention(simulated);
    simulated->update_start = simulated->clock;
    run_optimizer_step(engine, (OptimizerStep){.number = 1});
}
