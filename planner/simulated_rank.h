/* A rank that runs the real step code with no device memory and no peers. Its kernels only advance
 * a clock, and its transport only counts bytes and models the links. */
#pragma once

#include "kernels/backend.h"
#include "planner/job.h"
#include "planner/step_sample.h"

/* Categories of a step's time. TIME_AXES + axis is the wait for that axis's transfers. */
typedef enum {
    TIME_MATMUL,
    TIME_ATTENTION,
    TIME_OTHER,
    TIME_OFFLOAD,
    TIME_BUBBLE,
    TIME_AXES,
    TIME_PART_COUNT = TIME_AXES + AXIS_COUNT
} TimePart;

/* The rank's attention work in one micro-batch. */
typedef struct {
    const MicroBatchProfile *profile;
    int ring_rank; /* the ring rank whose queries are simulated */
    double scale;  /* multiplies its attended pairs */
} SimulatedWork;

/* The completion time of a transfer list, on the rank's clock. */
typedef struct {
    double time;
    Axis axis;
} TransferCompletion;

/* Times are in seconds from the step's start. */
typedef struct {
    Transport transport; /* first, so that a Transport * casts to SimulatedRank * */
    Device device;
    World world;
    const Hardware *hardware;
    double compute_units; /* job_count_compute_units */
    Engine *engine;

    Batch *batches;
    SimulatedWork *work;   /* one per batch; the caller sets it before simulate_step */
    int64_t routing_count; /* downloads of expert offsets so far */

    double clock;        /* the compute stream's */
    double update_start; /* the clock when the gradients were summed */
    double seconds[TIME_PART_COUNT];

    int node_counts[AXIS_COUNT];        /* that the rank's group on each axis spans */
    double axis_end_time[AXIS_COUNT];   /* when the axis's last transfer list ends */
    double network_seconds[AXIS_COUNT]; /* total duration of the axis's inter-node lists */
    TransferCompletion *completions;    /* indexed by ticket - 1 */
    int64_t completion_count, completion_capacity;
    double *exchange_times; /* start of each pipeline exchange, excluding bubbles */
    int exchange_count;
} SimulatedRank;

/* `job` must outlive the result. */
SimulatedRank *simulated_rank_open(const PlanJob *job, int rank);
void simulated_rank_close(SimulatedRank *simulated);

/* Call at most once. Leaves the step's times in `simulated`, and its bytes in `transport`. */
void simulate_step(SimulatedRank *simulated);

/* Internal to simulated_rank.c, simulated_kernels.c and simulated_transport.c. */

static inline void add_simulated_time(SimulatedRank *simulated, TimePart part, double seconds) {
    simulated->clock += seconds;
    simulated->seconds[part] += seconds;
}

static inline void wait_until_simulated_time(SimulatedRank *simulated, TimePart part,
                                             double end_time) {
    if (end_time > simulated->clock)
        add_simulated_time(simulated, part, end_time - simulated->clock);
}

static inline const SimulatedWork *get_simulated_work(const SimulatedRank *simulated) {
    return &simulated->work[simulated->engine->current_micro_batch];
}

extern const Kernels SIMULATED_KERNELS;
Transport make_simulated_transport(Device *device);

/* Each axis is simulated with exclusive use of the network. Advances the clock to at least the sum
 * of network_seconds, to model their contention. */
void simulate_network_contention(SimulatedRank *simulated);

/* offsets (expert axis size, expert_count + 1) =. Assumes that every rank of the expert axis has
 * this rank's token count, and routes its tokens uniformly. */
void simulate_routing(const SimulatedRank *simulated, int32_t *offsets);
