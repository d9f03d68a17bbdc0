#include "planner/plan_json.h"

#include "base/heap.h"
#include "io/json_build.h"
#include "model/flops.h"
#include "options/options.h"

#include <math.h>

/* See job.h: about a second for the profiles, and another for the simulations. */
static const double PLAN_SEARCH_BUDGET = 2e7;

constexpr int MAX_REPORTED_CANDIDATES = 12;

static void put_count(json_t *object, const char *key, int64_t count) {
    json_put(object, key, json_integer(count));
}

/* Stores a JSON integer if `number` is integral and exactly representable. */
static void put_number(json_t *object, const char *key, double number) {
    bool is_integer = number == floor(number) && fabs(number) < 0x1p53;
    json_put(object, key, is_integer ? json_integer((int64_t)number) : json_make_number(number));
}

static json_t *put_object(json_t *object, const char *key) {
    json_t *child = json_object();
    json_put(object, key, child);
    return child;
}

static void put_setting(json_t *object, const char *name, const char *key, const PlanJob *job) {
    char *value = format_option_value(option_find(key), &job->config);
    json_put(object, name, json_make_string(value));
    free(value);
}

static void put_mesh(json_t *plan, const PlanJob *job) {
    json_t *object = put_object(plan, "mesh");
    Mesh mesh = job_get_mesh(job);
    put_count(object, "tp", mesh.tp);
    put_count(object, "cp", mesh.cp);
    put_count(object, "pp", mesh.pp);
    put_count(object, "dp", mesh.dp);
    put_count(object, "ep", mesh.ep);
    put_count(object, "ulysses_ranks", mesh.ulysses);
    put_count(object, "micro_batches", job_count_micro_batches(job));
    int64_t rows = job->config.train.rows, micro_rows = min64(job->config.train.micro_rows, rows);
    put_count(object, "empty_rows", job_count_micro_batches(job) * micro_rows * mesh.dp - rows);
    put_setting(object, "cp_method", "parallel.cp_method", job);
    put_setting(object, "recompute", "memory.recompute", job);
    json_put(object, "offload", json_boolean(job->config.memory.offload));
}

static double count_step_flops(const PlanJob *job, const StepSample *sample) {
    const ModelConfig *shape = &job->config.model.shape;
    return sample->tokens * count_model_flops(shape, 1, 0) +
           sample->pairs * count_model_flops(shape, 0, 1);
}

static double get_rank_peak_flops(const PlanJob *job) {
    return hardware_get_peak_flops(job->hardware, job_get_dtype(job)) *
           job_count_compute_units(job);
}

static json_t *create_plan_object(const PlanJob *job, const StepSample *sample,
                                  int64_t total_steps) {
    json_t *plan = json_object();
    json_put(plan, "hardware", json_make_string(job->hardware->name));
    json_put(plan, "device", json_make_string(job->hardware->kind == DEVICE_CUDA ? "cuda" : "cpu"));
    put_count(plan, "ranks", job->rank_count);
    put_count(plan, "nodes", ceil_div(job->rank_count, job_count_ranks_per_node(job)));
    put_setting(plan, "precision", "train.precision", job);
    put_count(plan, "rows", job->config.train.rows);
    put_count(plan, "seq_len", job->config.data.seq_len);
    put_number(plan, "steps", total_steps > 0 ? (double)total_steps : NAN);
    put_number(plan, "tokens", sample->tokens);
    put_number(plan, "attended_pairs", sample->pairs);
    put_number(plan, "model_flops", count_step_flops(job, sample));
    put_count(put_object(plan, "sampled"), "steps", sample->has_data ? sample->step_count : 0);
    return plan;
}

static void put_speed(json_t *object, const PlanJob *job, const StepSample *sample, double seconds,
                      int64_t total_steps) {
    put_number(object, "step_seconds", seconds);
    put_number(object, "tokens_per_second", sample->tokens / seconds);
    put_number(object, "utilisation",
               count_step_flops(job, sample) /
                   (seconds * job->rank_count * get_rank_peak_flops(job)));
    put_number(object, "run_seconds", total_steps > 0 ? seconds * (double)total_steps : NAN);
}

static json_t *make_candidate_object(const PlanJob *job, const Candidate *candidate) {
    json_t *object = json_object();
    char *overrides = format_overrides_between(job, &candidate->job);
    json_put(object, "overrides", json_make_string(overrides));
    put_count(object, "ranks", candidate->job.rank_count);
    put_count(object, "peak_bytes", candidate->peak_bytes);
    put_mesh(object, &candidate->job);
    free(overrides);
    return object;
}

static void put_fit_result(json_t *plan, const PlanJob *job, bool fits) {
    json_put(plan, "fits", json_boolean(fits));
    if (fits)
        return;
    Candidate fitting = find_fitting_candidate(job);
    json_put(plan, "would_fit",
             fitting.job.rank_count ? make_candidate_object(job, &fitting) : json_null());
}

static void put_memory(json_t *plan, const PlanJob *job, const MemoryFootprint *footprint) {
    put_count(plan, "peak_bytes", footprint->arena.used_bytes);
    json_t *memory = put_object(plan, "memory"), *kinds = put_object(memory, "by_kind");
    for (MemoryKind kind = 0; kind < MEMORY_KIND_COUNT; kind++)
        put_count(kinds, get_memory_kind_name(kind), footprint->arena.bytes_by_kind[kind]);
    put_count(memory, "rank", footprint->rank);
    put_count(memory, "room_bytes", footprint->available_bytes);
    put_count(memory, "offload_bytes", footprint->offloaded_bytes);
    put_count(memory, "batch_bytes", footprint->batch_bytes);
    put_count(memory, "checkpoint_bytes", footprint->checkpoint_bytes);
    put_count(memory, "host_room_bytes", footprint->available_host_bytes);
    /* The standard approximation, for comparison: a layer saves 34 x dim bytes per token. */
    const ModelConfig *shape = &job->config.model.shape;
    double layer_bytes =
        34 * (double)footprint->batch.tokens * (double)shape->dim / job_get_mesh(job).tp;
    put_number(memory, "textbook_layer_bytes", layer_bytes);
    put_number(memory, "textbook_bytes", layer_bytes * (double)shape->layer_count);
}

/* Whether any group of `axis` spans nodes. If one does, so does the group of some rank in [0,
 * ranks_per_node]. */
static bool crosses_nodes(const PlanJob *job, Axis axis) {
    int ranks_per_node = job_count_ranks_per_node(job);
    if (job->rank_count == ranks_per_node)
        return false;
    bool crosses = false;
    Mesh mesh = job_get_mesh(job);
    for (int rank = 0; rank <= ranks_per_node && !crosses; rank++) {
        ProcessGroup group = mesh_create_group(mesh, rank, axis);
        crosses = hardware_count_nodes(job->hardware, &group) > 1;
        process_group_free(&group);
    }
    return crosses;
}

/* Closed-form estimates for one layer's forward pass on single-document sequences, at the
 * hardware's peak rates. */
static void put_analytic_exchange(json_t *cp, const PlanJob *job, BatchShape batch) {
    const ModelConfig *shape = &job->config.model.shape;
    Mesh mesh = job_get_mesh(job);
    int64_t head_shard_count = (int64_t)mesh.tp * mesh.ulysses,
            element_bytes = get_dtype_bytes(job_get_dtype(job));
    double heads = (double)shape->head_count / (double)head_shard_count;
    double kv_heads = (double)ceil_div(shape->kv_head_count, head_shard_count);
    double head_bytes = (double)(2 * element_bytes * shape->head_dim);
    double ring_bytes = (double)batch.block * (batch.ring_size - 1) * kv_heads * head_bytes;
    double ulysses_bytes =
        (double)batch.tokens * (mesh.ulysses - 1) * (heads + kv_heads) * head_bytes;
    double ring_rate = hardware_get_link_rate(job->hardware, crosses_nodes(job, AXIS_CONTEXT));
    double ulysses_rate = hardware_get_link_rate(job->hardware, crosses_nodes(job, AXIS_ULYSSES));
    put_number(cp, "full_exchange_bytes", ring_bytes + ulysses_bytes);
    put_number(cp, "full_exchange_seconds", ring_bytes / ring_rate + ulysses_bytes / ulysses_rate);

    /* A sequence's FLOP, excluding the LM head's; a third of them are in the forward pass. */
    double lm_head_flops =
        6 * (double)shape->vocab_size * (double)shape->dim * (double)batch.seq_len;
    double sequence_flops =
        count_model_flops(shape, batch.seq_len, count_document_pairs(batch.seq_len, shape->window));
    double layer_flops = (double)batch.sequence_count * (sequence_flops - lm_head_flops) / 3 /
                         (double)shape->layer_count;
    put_number(cp, "layer_forward_seconds",
               layer_flops / (mesh.tp * mesh.cp) / get_rank_peak_flops(job));

    /* An unmasked ring step of n tokens computes 4 n^2 heads head_dim FLOP, and transfers n
     * kv_heads head_bytes. overlap_tokens is the n at which both take equal time. */
    double overlap_tokens =
        get_rank_peak_flops(job) / ring_rate * kv_heads / heads * (double)element_bytes / 2;
    put_count(cp, "tokens_per_rank", batch.block);
    put_number(cp, "hides_from_tokens", overlap_tokens);
    int64_t kv_heads_per_tp_rank = ceil_div(shape->kv_head_count, mesh.tp);
    put_number(cp, "ulysses_break_even_ranks",
               1 + heads * mesh.ulysses / (double)kv_heads_per_tp_rank);
    put_count(cp, "ulysses_copies_past_ranks", kv_heads_per_tp_rank);
}

static void put_context_parallel(json_t *plan, const PlanJob *job, const MemoryFootprint *footprint,
                                 StepSample *sample, const StepCost *cost) {
    json_t *cp = put_object(plan, "cp");
    ContextParallelRatios ratios =
        compute_context_parallel_ratios(job, footprint, sample, PLAN_SEARCH_BUDGET);
    put_number(cp, "imbalance", ratios.imbalance);
    put_number(cp, "traffic", ratios.traffic);
    put_analytic_exchange(cp, job, footprint->batch);
    double wait_fraction = cost->seconds[TIME_AXES + AXIS_CONTEXT] / cost->seconds[TIME_ATTENTION];
    put_number(cp, "waiting", wait_fraction);
    json_put(cp, "hides",
             footprint->batch.ring_size > 1 ? json_boolean(wait_fraction < 0.05) : json_null());
}

static json_t *make_received_bytes_object(const StepCost *cost) {
    json_t *object = json_object();
    for (Axis axis = 0; axis < AXIS_COUNT; axis++)
        if (cost->received[axis] > 0)
            put_number(object, get_axis_name(axis), round(cost->received[axis]));
    return object;
}

static void put_costs(json_t *plan, const PlanJob *job, const Estimate *estimate, int step_count) {
    static const char *const names[TIME_AXES] = {"matmul", "attention", "other", "offload",
                                                 "bubble"};
    json_t *seconds = put_object(plan, "seconds"), *links = put_object(plan, "links");
    for (int part = 0; part < TIME_AXES; part++)
        put_number(seconds, names[part], estimate->mean.seconds[part]);
    for (Axis axis = 0; axis < AXIS_COUNT; axis++) {
        if (estimate->mean.received[axis] == 0 && estimate->mean.seconds[TIME_AXES + axis] == 0)
            continue;
        put_number(seconds, get_axis_name(axis), estimate->mean.seconds[TIME_AXES + axis]);
        json_put(links, get_axis_name(axis),
                 json_make_string(crosses_nodes(job, axis) ? "network" : "node"));
    }
    put_number(plan, "bubble", estimate->mean.seconds[TIME_BUBBLE] / estimate->seconds);
    json_put(plan, "received_bytes", make_received_bytes_object(&estimate->mean));
    json_t *by_step = json_array(), *sampled = json_object_get(plan, "sampled");
    for (int step = 0; step < step_count; step++)
        json_push(by_step, make_received_bytes_object(&estimate->steps[step]));
    json_put(plan, "received_bytes_by_step", by_step);
    json_put(sampled, "every_rank", json_boolean(estimate->covers_every_rank));
    json_put(sampled, "every_layout", json_boolean(estimate->covers_every_layout));
    put_count(sampled, "micro_batches", estimate->micro_batch_count);
}

json_t *build_plan_json(const PlanJob *job, StepSample *sample, int64_t total_steps) {
    MemoryFootprint footprint = job_compute_footprint(job, false);
    Estimate estimate = estimate_step(job, &footprint, sample, PLAN_SEARCH_BUDGET, true);
    json_t *plan = create_plan_object(job, sample, total_steps);
    put_count(plan, "parameters", footprint.parameter_count);
    put_count(plan, "active_weights", count_active_weights(&job->config.model.shape));
    put_mesh(plan, job);
    put_memory(plan, job, &footprint);
    put_fit_result(plan, job, footprint.fits);
    put_costs(plan, job, &estimate, sample->step_count);
    put_context_parallel(plan, job, &footprint, sample, &estimate.mean);
    put_speed(plan, job, sample, estimate.seconds, total_steps);
    return plan;
}

json_t *build_search_json(const PlanJob *job, StepSample *sample, int64_t total_steps) {
    Ranking ranking = search_meshes(job, sample);
    json_t *plan = create_plan_object(job, sample, total_steps), *candidates = json_array();
    for (int i = 0; i < ranking.count && i < MAX_REPORTED_CANDIDATES; i++) {
        json_t *object = make_candidate_object(job, &ranking.items[i]);
        put_speed(object, job, sample, ranking.items[i].seconds, total_steps);
        json_push(candidates, object);
    }
    json_put(plan, "candidates", candidates);
    json_t *sampled = json_object_get(plan, "sampled");
    put_count(sampled, "meshes", ranking.mesh_count);
    put_count(sampled, "meshes_tried", ranking.tried_mesh_count);
    put_count(sampled, "candidates", ranking.timed_candidate_count);
    put_fit_result(plan, job, ranking.count > 0);
    free(ranking.items);
    return plan;
}
