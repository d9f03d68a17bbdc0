/* A transfer list costs a latency plus its bytes divided by the link rate. On a GPU each axis runs
 * its lists serially, overlapped with kernels and other axes. On a CPU the rank's cores do the
 * copying, so nothing overlaps. */
#include "base/heap.h"
#include "planner/simulated_rank.h"

#include <math.h>

/* A ring that visits each node once can use the network links of all of that node's ranks. */
static double estimate_collective_seconds(const SimulatedRank *simulated, const ProcessGroup *group,
                                          Transfer transfer) {
    int node_count = simulated->node_counts[group->axis];
    double rate = hardware_get_link_rate(simulated->hardware, false), rank_count = group->size;
    if (node_count > 1)
        rate =
            fmin(rate, hardware_get_link_rate(simulated->hardware, true) * rank_count / node_count);
    double pass_count = transfer.operation == ALL_REDUCE ? 2 : 1;
    return pass_count * (double)get_tensor_bytes(transfer.tensor) * (rank_count - 1) / rank_count /
           rate;
}

static double estimate_list_seconds(const SimulatedRank *simulated, const ProcessGroup *group,
                                    const Transfer *transfers, int count) {
    const Hardware *hardware = simulated->hardware;
    int node = hardware_get_node(hardware, group->ranks[group->index]);
    double seconds = 0, link_seconds[2][2] = {{0}}; /* [is_inter_node][is_send]; concurrent */
    bool is_collective = transfers->operation != SEND && transfers->operation != RECEIVE;
    for (const Transfer *transfer = transfers; transfer < transfers + count; transfer++) {
        if (is_collective) {
            seconds += estimate_collective_seconds(simulated, group, *transfer);
        } else if (transfer->peer != group->index) {
            bool is_inter_node = hardware_get_node(hardware, group->ranks[transfer->peer]) != node;
            double *lane_seconds = &link_seconds[is_inter_node][transfer->operation == SEND];
            *lane_seconds += (double)get_tensor_bytes(transfer->tensor) /
                             hardware_get_link_rate(hardware, is_inter_node);
            seconds = fmax(seconds, *lane_seconds);
        }
    }
    double latency_count = is_collective ? log2(group->size) : 1;
    return seconds / hardware->link_share + latency_count * hardware->link_microseconds / 1e6;
}

static int64_t start_transfers(Transport *transport, const ProcessGroup *group,
                               const Transfer *transfers, int count) {
    SimulatedRank *simulated = (SimulatedRank *)transport;
    Axis axis = group->axis;
    if (axis == AXIS_PIPELINE)
        simulated->exchange_times[simulated->exchange_count++] = simulated->clock;
    double seconds = estimate_list_seconds(simulated, group, transfers, count);
    simulated->axis_end_time[axis] =
        fmax(simulated->axis_end_time[axis], simulated->clock) + seconds;
    simulated->network_seconds[axis] += simulated->node_counts[axis] > 1 ? seconds : 0;
    if (simulated->device.kind == DEVICE_CPU)
        wait_until_simulated_time(simulated, (TimePart)(TIME_AXES + axis),
                                  simulated->axis_end_time[axis]);
    if (simulated->completion_count == simulated->completion_capacity) {
        simulated->completion_capacity = 2 * simulated->completion_capacity + 64;
        simulated->completions = heap_resize(simulated->completions, simulated->completion_capacity,
                                             sizeof(TransferCompletion));
    }
    simulated->completions[simulated->completion_count++] =
        (TransferCompletion){simulated->axis_end_time[axis], axis};
    return simulated->completion_count;
}

static void wait_for_transfers(Transport *transport, int64_t ticket) {
    SimulatedRank *simulated = (SimulatedRank *)transport;
    TransferCompletion completion = simulated->completions[ticket - 1];
    wait_until_simulated_time(simulated, (TimePart)(TIME_AXES + completion.axis), completion.time);
}

Transport make_simulated_transport(Device *device) {
    return (Transport){.name = "a dry run",
                       .device = device,
                       .start = start_transfers,
                       .wait = wait_for_transfers};
}

void simulate_network_contention(SimulatedRank *simulated) {
    double total_seconds = 0;
    int busiest_axis = 0;
    for (int axis = 0; axis < AXIS_COUNT; axis++) {
        total_seconds += simulated->network_seconds[axis];
        if (simulated->network_seconds[axis] > simulated->network_seconds[busiest_axis])
            busiest_axis = axis;
    }
    wait_until_simulated_time(simulated, (TimePart)(TIME_AXES + busiest_axis), total_seconds);
}

void simulate_routing(const SimulatedRank *simulated, int32_t *offsets) {
    const ModelOptions *options = &simulated->engine->model->options;
    const SimulatedWork *work = get_simulated_work(simulated);
    Range local_tokens = {0, profile_get_load(work->profile, work->ring_rank, 0).key_count};
    int64_t tokens =
        intersect_ranges(local_tokens, (Range){options->batch.first, options->batch.tokens}).count;
    int64_t assignment_count = tokens * options->config.moe.top_k,
            expert_count = options->config.moe.expert_count;
    int rank_count = simulated->engine->groups[AXIS_EXPERT].size;
    /* Each rank rounds differently, so that a small assignment_count is spread over all experts. */
    for (int member = 0; member < rank_count; member++)
        for (int64_t expert = 0; expert <= expert_count; expert++)
            *offsets++ = cast_to_int(
                (assignment_count * expert + member * expert_count / rank_count) / expert_count);
}
