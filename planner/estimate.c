#include "planner/estimate.h"

#include "base/heap.h"

#include <math.h>

/* The subset of a step that is simulated. A rank's micro-batches are split into `group_count`
 * consecutive groups. The middle one of each group runs `repeat_count` times, with its attention
 * scaled to the group's mean. One group per micro-batch and one repeat is the full step. */
typedef struct {
    int64_t group_count, repeat_count;
} StepSubset;

typedef struct {
    PlanJob job; /* with train.rows reduced to the subset's */
    Mesh mesh;
    StepSubset subset;
    int64_t micro_batch_count; /* of the whole step */
    const MicroBatchAssignment *assignment;
} Simulation;

/* With `as_busiest`, the rank computes the attention of each micro-batch's busiest ring rank
 * instead of its own. Sequences are assigned by descending work, so data-parallel rank 0 is the
 * slowest. */
static SimulatedRank *simulate_rank(const Simulation *simulation, int rank, bool as_busiest) {
    SimulatedRank *simulated = simulated_rank_open(&simulation->job, rank);
    StepSubset subset = simulation->subset;
    for (int i = 0; i < simulated->engine->micro_batch_count; i++) {
        Range group = partition_range(simulation->micro_batch_count, subset.group_count,
                                      i / subset.repeat_count);
        int64_t dp = simulation->mesh.dp,
                first = group.first * dp + simulated->engine->coordinates.dp;
        double pairs = 0;
        for (int64_t j = 0; j < group.count; j++)
            pairs += assignment_count_pairs(simulation->assignment, first + j * dp);
        SimulatedWork *work = &simulated->work[i];
        work->profile =
            assignment_get_profile(simulation->assignment, first + group.count / 2 * dp);
        work->scale = profile_get_scale(work->profile, pairs / (double)group.count);
        work->ring_rank =
            as_busiest ? work->profile->busiest_rank : simulated->batches->shape.ring_rank;
    }
    simulate_step(simulated);
    return simulated;
}

/* A stage on the common clock. */
typedef struct {
    SimulatedRank *simulated;
    const PipelineAction *next_exchange; /* null after the last */
    int exchange_index;                  /* of `next_exchange` */
    double bubble_seconds;               /* total wait for other stages so far */
    double ready_time;                   /* when it reaches `next_exchange` */
} StageTimeline;

static void find_next_exchange(StageTimeline *stage, const PipelineAction *action) {
    const PipelineSchedule *schedule = &stage->simulated->engine->training;
    while (action < schedule->actions + schedule->count && action->kind != ACTION_EXCHANGE)
        action++;
    stage->next_exchange = action < schedule->actions + schedule->count ? action : nullptr;
}

/* Both ends of a message are posted at the same tick, and the transfer starts at the later
 * ready_time. Returns false once no stage has an exchange left. */
static bool run_tick(StageTimeline *stages, int stage_count, int tick) {
    bool has_exchange_left = false;
    for (StageTimeline *stage = stages; stage < stages + stage_count; stage++)
        if (stage->next_exchange)
            stage->ready_time =
                stage->simulated->exchange_times[stage->exchange_index] + stage->bubble_seconds;
    for (StageTimeline *stage = stages; stage < stages + stage_count; stage++) {
        const PipelineAction *exchange = stage->next_exchange;
        has_exchange_left |= exchange != nullptr;
        if (!exchange || exchange->tick != tick)
            continue;
        double start = stage->ready_time;
        for (int i = 0; i < exchange->message_count; i++)
            start = fmax(start, stages[exchange->messages[i].peer].ready_time);
        stage->bubble_seconds += start - stage->ready_time;
        stage->exchange_index++;
        find_next_exchange(stage, exchange + 1);
    }
    return has_exchange_left;
}

static void update_max_received_bytes(StepCost *cost, const SimulatedRank *simulated) {
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        cost->received[axis] =
            fmax(cost->received[axis], (double)simulated->transport.received[axis]);
}

static StepCost simulate_stages(const Simulation *simulation) {
    int stage_count = simulation->mesh.pp;
    StageTimeline *stages = NEW(StageTimeline, stage_count);
    for (int i = 0; i < stage_count; i++) {
        stages[i].simulated =
            simulate_rank(simulation, get_stage_first_rank(simulation->mesh, i), true);
        find_next_exchange(&stages[i], stages[i].simulated->engine->training.actions);
    }
    for (int tick = 0; run_tick(stages, stage_count, tick);)
        tick++;
    double gradients_end_time = 0, update_seconds = 0;
    for (const StageTimeline *stage = stages; stage < stages + stage_count; stage++) {
        gradients_end_time =
            fmax(gradients_end_time, stage->simulated->update_start + stage->bubble_seconds);
        update_seconds =
            fmax(update_seconds, stage->simulated->clock - stage->simulated->update_start);
    }
    StepCost cost = {};
    for (const StageTimeline *stage = stages; stage < stages + stage_count; stage++) {
        if (stage_count > 1)
            wait_until_simulated_time(stage->simulated, TIME_BUBBLE,
                                      gradients_end_time + update_seconds);
        for (int part = 0; part < TIME_PART_COUNT; part++)
            cost.seconds[part] += stage->simulated->seconds[part] / stage_count;
        update_max_received_bytes(&cost, stage->simulated);
        simulated_rank_close(stage->simulated);
    }
    free(stages);
    return cost;
}

static StepCost simulate_subset(const PlanJob *job, const MicroBatchAssignment *assignment,
                                StepSubset subset, bool covers_every_rank) {
    Simulation simulation = {*job, job_get_mesh(job), subset, job_count_micro_batches(job),
                             assignment};
    if (subset.group_count < simulation.micro_batch_count)
        simulation.job.config.train.rows = subset.group_count * subset.repeat_count *
                                           simulation.mesh.dp * job->config.train.micro_rows;
    StepCost cost = simulate_stages(&simulation);
    for (int axis = 0; covers_every_rank && axis < AXIS_COUNT; axis++)
        cost.received[axis] = 0;
    for (int rank = 0; covers_every_rank && rank < job->rank_count; rank++) {
        SimulatedRank *simulated = simulate_rank(&simulation, rank, false);
        update_max_received_bytes(&cost, simulated);
        simulated_rank_close(simulated);
    }
    return cost;
}

static void add_cost(StepCost *sum, double weight, StepCost cost) {
    for (int part = 0; part < TIME_PART_COUNT; part++)
        sum->seconds[part] += weight * cost.seconds[part];
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        sum->received[axis] += weight * cost.received[axis];
}

/* Once the pipeline is full, time and bytes are linear in the micro-batch count, so they are
 * extrapolated from the subset with repeat_count 1 and 2. */
static StepCost extrapolate_step_cost(const PlanJob *job, const MicroBatchAssignment *assignment,
                                      int64_t group_count) {
    double extrapolation_factor = (double)job_count_micro_batches(job) / (double)group_count - 1;
    StepCost cost = {};
    add_cost(&cost, 1 - extrapolation_factor,
             simulate_subset(job, assignment, (StepSubset){group_count, 1}, false));
    add_cost(&cost, extrapolation_factor,
             simulate_subset(job, assignment, (StepSubset){group_count, 2}, false));
    for (int part = 0; part < TIME_PART_COUNT; part++)
        cost.seconds[part] = fmax(cost.seconds[part], 0);
    return cost;
}

static MicroBatchAssignment assign_job_micro_batches(const PlanJob *job, StepSample *sample,
                                                     int step, BatchShape shape,
                                                     double search_budget) {
    return assign_micro_batches_of_step(sample, step, shape,
                                        job_count_micro_batches(job) * job_get_mesh(job).dp,
                                        search_budget / sample->step_count);
}

Estimate estimate_step(const PlanJob *job, const MemoryFootprint *footprint, StepSample *sample,
                       double search_budget, bool allows_every_rank) {
    Mesh mesh = job_get_mesh(job);
    int64_t micro_batch_count = job_count_micro_batches(job);
    double micro_batch_cost = sample->step_count * estimate_micro_batch_search_cost(job);
    double engine_cost = sample->step_count * mesh.pp * estimate_engine_search_cost(job);
    /* Extrapolation simulates 3 x group_count micro-batches, so a step with no more is run in
     * full. */
    int64_t group_count =
        round_up(max64(1, (int64_t)(search_budget / micro_batch_cost / 3)), mesh.pp);
    bool simulates_full_step = micro_batch_count <= 3 * group_count;
    Estimate estimate = {
        .micro_batch_count = simulates_full_step ? micro_batch_count : 2 * group_count,
        .search_cost = simulates_full_step
                           ? engine_cost + (double)micro_batch_count * micro_batch_cost
                           : 2 * engine_cost + 3 * (double)group_count * micro_batch_cost};
    estimate.covers_every_rank = allows_every_rank && simulates_full_step &&
                                 estimate.search_cost * job->rank_count / mesh.pp <= search_budget;

    BatchShape shape = footprint->batch;
    for (int step = 0; step < sample->step_count; step++) {
        MicroBatchAssignment assignment =
            assign_job_micro_batches(job, sample, step, shape, search_budget);
        estimate.covers_every_layout = assignment.stride == 1;
        estimate.steps[step] =
            simulates_full_step
                ? simulate_subset(job, &assignment, (StepSubset){micro_batch_count, 1},
                                  estimate.covers_every_rank)
                : extrapolate_step_cost(job, &assignment, group_count);
        add_cost(&estimate.mean, 1.0 / sample->step_count, estimate.steps[step]);
        assignment_free(&assignment);
    }
    for (int part = 0; part < TIME_PART_COUNT; part++)
        estimate.seconds += estimate.mean.seconds[part];
    return estimate;
}

ContextParallelRatios compute_context_parallel_ratios(const PlanJob *job,
                                                      const MemoryFootprint *footprint,
                                                      StepSample *sample, double search_budget) {
    BatchShape shape = footprint->batch;
    double pairs = 0, max_rank_pairs = 0, tokens = 0, sent_keys = 0;
    for (int step = 0; step < sample->step_count; step++) {
        MicroBatchAssignment assignment =
            assign_job_micro_batches(job, sample, step, shape, search_budget);
        for (int64_t i = 0; i < assignment.count; i++) {
            const MicroBatchProfile *profile = assignment_get_profile(&assignment, i);
            double scale = profile_get_scale(profile, assignment_count_pairs(&assignment, i));
            pairs += scale * (double)profile->totals.pairs;
            max_rank_pairs += scale * (double)profile->totals.max_rank_pairs;
            tokens += (double)profile->tokens;
            sent_keys += (double)profile->totals.sent_keys;
        }
        assignment_free(&assignment);
    }
    return (ContextParallelRatios){max_rank_pairs * shape.ring_size / pairs,
                                   sent_keys / (tokens * (shape.ring_size - 1))};
}
