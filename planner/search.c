/* Each mesh is first timed with the fastest memory settings that fit, in order of
 * estimate_relative_time. The best REFINED_MESH_COUNT are then refined one config key at a time. */
#include "planner/search.h"

#include "base/heap.h"
#include "base/strings.h"
#include "options/mesh_choice.h"
#include "options/options.h"

#include <math.h>
#include <string.h>

/* Search budgets (job.h): for the first pass over meshes, in total, and for one candidate. */
static const double MESH_SEARCH_BUDGET = 1.2e8, TOTAL_SEARCH_BUDGET = 2e8,
                    CANDIDATE_SEARCH_BUDGET = 1e6;

/* Scheduling a ring costs O(ring_size^3), so Ulysses is used to shorten longer rings. */
constexpr int MAX_RING_SIZE = 128;
constexpr int REFINED_MESH_COUNT = 6;
constexpr int MAX_ADVISED_RANKS = 1 << 15;

/* Ordered from the fastest to the lowest memory use. */
static const struct {
    Recompute recompute;
    bool offload;
} MEMORY_LEVELS[] = {{RECOMPUTE_NONE, false},
                     {RECOMPUTE_KEEP_ATTENTION, false},
                     {RECOMPUTE_KEEP_ATTENTION, true},
                     {RECOMPUTE_FULL, false},
                     {RECOMPUTE_FULL, true}};

static PlanJob apply_memory_level(PlanJob job, int level) {
    job.config.memory.recompute = MEMORY_LEVELS[level].recompute;
    job.config.memory.offload = MEMORY_LEVELS[level].offload;
    return job;
}

static bool has_valid_mesh(const PlanJob *job) {
    return is_mesh_valid(&job->config.parallel, job->config.model.shape, job->rank_count);
}

static bool fits_in_memory(const PlanJob *job, MemoryFootprint *footprint, double *search_cost) {
    *footprint = job_compute_footprint(job, true);
    *search_cost +=
        estimate_engine_search_cost(job) * (footprint->fits ? (double)job->config.parallel.pp : 1);
    return footprint->fits;
}

/* Applies the first of MEMORY_LEVELS that fits. At each level SHARD_FULL is tried second, because
 * it is slow in a pipeline. */
static bool choose_memory_settings(PlanJob *job, MemoryFootprint *footprint, double *search_cost) {
    for (int level = 0; level < COUNT_OF(MEMORY_LEVELS); level++) {
        PlanJob variant = apply_memory_level(*job, level);
        bool has_fit = fits_in_memory(&variant, footprint, search_cost);
        if (!has_fit && variant.config.parallel.shard != SHARD_FULL) {
            variant.config.parallel.shard = SHARD_FULL;
            has_fit = fits_in_memory(&variant, footprint, search_cost);
        }
        if (has_fit) {
            *job = variant;
            return true;
        }
    }
    return false;
}

/* Meshes */

static void set_ulysses(ParallelConfig *parallel, int64_t ulysses_ranks,
                        ContextParallelMethod outer_method) {
    parallel->ulysses_ranks = ulysses_ranks;
    parallel->cp_method =
        ulysses_ranks > 1 && ulysses_ranks == parallel->cp ? CP_ULYSSES : outer_method;
}

/* Sets the default settings for a mesh, with the largest possible ep. Returns whether it is
 * valid. */
static bool apply_default_mesh_settings(PlanJob *job, int64_t tp, int64_t cp, int64_t pp) {
    ParallelConfig *parallel = &job->config.parallel;
    *parallel = (ParallelConfig){.tp = tp,
                                 .cp = cp,
                                 .pp = pp,
                                 .ep = max64(1, job->config.model.shape.moe.expert_count),
                                 .replicas = 1,
                                 .virtual_stages = 1,
                                 .shard = pp > 1 ? SHARD_OPTIMIZER : SHARD_FULL,
                                 .cp_layout = parallel->cp_layout,
                                 .transport = parallel->transport};
    job->config.train.micro_rows = 1;
    int64_t expert_count = parallel->ep;
    while (expert_count % parallel->ep != 0 || job->rank_count / (tp * pp) % parallel->ep != 0)
        parallel->ep--;
    int64_t ulysses = ceil_div(cp, MAX_RING_SIZE);
    while (cp % ulysses != 0)
        ulysses++;
    set_ulysses(parallel, ulysses, CP_RING);
    return has_valid_mesh(job);
}

/* A heuristic that only orders the meshes. It accounts for idle ranks, the pipeline bubble, tp
 * across nodes, few tokens per rank, and a small cost for each tp and cp exchange. */
static double estimate_relative_time(const PlanJob *job) {
    Mesh mesh = job_get_mesh(job);
    double micro_batches = (double)job_count_micro_batches(job);
    double rows = (micro_batches + (mesh.pp - 1) / 2.0) * mesh.dp / (double)job->config.train.rows;
    double inter_node_penalty = mesh.tp > job->hardware->ranks_per_node ? 2 : 1;
    double short_shard_penalty = 1 + 1024.0 * mesh.cp / (double)job->config.data.seq_len;
    return rows * inter_node_penalty * short_shard_penalty *
           (1 + 0.05 * log2(mesh.tp) + 0.01 * log2(mesh.cp));
}

static void insert_candidate(Ranking *ranking, Candidate candidate) {
    ranking->items = heap_resize(ranking->items, ranking->count + 1, sizeof(Candidate));
    int index = ranking->count++;
    for (; index > 0 && ranking->items[index - 1].seconds > candidate.seconds; index--)
        ranking->items[index] = ranking->items[index - 1];
    ranking->items[index] = candidate;
}

/* The valid meshes, by ascending estimate_relative_time. */
static Ranking list_meshes(const PlanJob *job) {
    Ranking meshes = {};
    const Config *config = &job->config;
    for (int64_t tp = 1; tp <= config->model.shape.head_count; tp++)
        for (int64_t pp = 1; job->rank_count % tp == 0 && pp <= config->model.shape.layer_count;
             pp++)
            for (int64_t cp = 1;
                 job->rank_count % (tp * pp) == 0 && tp * pp * cp <= job->rank_count; cp++) {
                if (job->rank_count % (tp * pp * cp) != 0 || cp > config->data.seq_len)
                    continue;
                Candidate mesh = {.job = *job};
                if (!apply_default_mesh_settings(&mesh.job, tp, cp, pp))
                    continue;
                mesh.seconds = estimate_relative_time(&mesh.job);
                insert_candidate(&meshes, mesh);
            }
    return meshes;
}

/* Timing */

typedef struct {
    StepSample *sample;
    Ranking ranking;
    double search_cost;
} Search;

static bool exceeds_budget(const Search *search, double budget) {
    return search->search_cost + search->sample->search_cost > budget;
}

static bool is_same_mesh(const ParallelConfig *a, const ParallelConfig *b) {
    return a->tp == b->tp && a->cp == b->cp && a->pp == b->pp;
}

/* An override is suggested only if it saves more than 0.5%. */
static bool is_significantly_faster(double seconds, double baseline_seconds) {
    return seconds < 0.995 * baseline_seconds;
}

/* Also inserts the candidate in the ranking, unless one with the same mesh and CP method is as
 * fast. */
static Candidate time_candidate(Search *search, const PlanJob *job,
                                const MemoryFootprint *footprint) {
    Estimate estimate =
        estimate_step(job, footprint, search->sample, CANDIDATE_SEARCH_BUDGET, false);
    Candidate candidate = {*job, footprint->arena.used_bytes, estimate.seconds};
    Ranking *ranking = &search->ranking;
    search->search_cost += estimate.search_cost;
    ranking->timed_candidate_count++;
    for (Candidate *existing = ranking->items; existing < ranking->items + ranking->count;
         existing++) {
        const ParallelConfig *parallel = &job->config.parallel,
                             *existing_parallel = &existing->job.config.parallel;
        if (!is_same_mesh(parallel, existing_parallel) ||
            parallel->cp_method != existing_parallel->cp_method)
            continue;
        if (!is_significantly_faster(candidate.seconds, existing->seconds))
            return candidate;
        ranking->count--;
        memmove(existing, existing + 1,
                (size_t)(ranking->items + ranking->count - existing) * sizeof *existing);
        break;
    }
    insert_candidate(ranking, candidate);
    return candidate;
}

/* Sets one config key of `job` to its value number `index`, which may make the mesh invalid.
 * Returns false if `index` is past the last value. */
typedef bool Variation(PlanJob *job, int index);

/* Powers of two up to cp, each with a ring and with an all-gather across the groups. */
static bool vary_ulysses(PlanJob *job, int index) {
    ParallelConfig *parallel = &job->config.parallel;
    int64_t ulysses_ranks = min64((int64_t)1 << index / 2, parallel->cp);
    if (parallel->cp / ulysses_ranks <= MAX_RING_SIZE)
        set_ulysses(parallel, ulysses_ranks, index % 2 ? CP_ALLGATHER : CP_RING);
    return parallel->cp > 1 && (int64_t)1 << index / 2 < 2 * parallel->cp;
}

/* The embedding and the head may each have a stage with no layer. */
static bool vary_stages(PlanJob *job, int index) {
    ParallelConfig *parallel = &job->config.parallel;
    parallel->virtual_stages = (int64_t)1 << index;
    return parallel->pp * parallel->virtual_stages <= job->config.model.shape.layer_count + 2 &&
           index < 4;
}

static bool vary_experts(PlanJob *job, int index) {
    job->config.parallel.ep = (int64_t)1 << index;
    return job->config.parallel.ep <= job->config.model.shape.moe.expert_count;
}

static bool vary_sharding(PlanJob *job, int index) {
    job->config.parallel.shard = index % 2 ? SHARD_OPTIMIZER : SHARD_FULL;
    job->config.parallel.replicas = (int64_t)1 << index / 2;
    return index < 2 ||
           job->config.parallel.replicas * job_count_ranks_per_node(job) <= job->rank_count;
}

static bool vary_memory_level(PlanJob *job, int index) {
    if (index < COUNT_OF(MEMORY_LEVELS))
        *job = apply_memory_level(*job, index);
    return index < COUNT_OF(MEMORY_LEVELS);
}

static bool vary_micro_rows(PlanJob *job, int index) {
    int64_t rows = job->config.train.micro_rows = (int64_t)1 << index;
    return rows * job_get_mesh(job).dp <= job->config.train.rows &&
           rows * job->config.data.seq_len <= INT32_MAX / MAX_TOP_K && index < 8;
}

static void refine_candidate(Search *search, Candidate best) {
    static Variation *const variations[] = {vary_stages,  vary_ulysses,      vary_sharding,
                                            vary_experts, vary_memory_level, vary_micro_rows};
    for (int variation = 0; variation < COUNT_OF(variations); variation++) {
        const PlanJob start = best.job;
        for (int i = 0; !exceeds_budget(search, TOTAL_SEARCH_BUDGET); i++) {
            PlanJob job = start;
            if (!variations[variation](&job, i))
                break;
            char *overrides = format_overrides_between(&start, &job);
            MemoryFootprint footprint;
            if (*overrides && has_valid_mesh(&job) &&
                fits_in_memory(&job, &footprint, &search->search_cost)) {
                Candidate candidate = time_candidate(search, &job, &footprint);
                best = is_significantly_faster(candidate.seconds, best.seconds) ? candidate : best;
            }
            free(overrides);
        }
    }
}

Ranking search_meshes(const PlanJob *job, StepSample *sample) {
    Ranking meshes = list_meshes(job);
    Search search = {.sample = sample, .ranking.mesh_count = meshes.count};
    for (int i = 0; i < meshes.count && !exceeds_budget(&search, MESH_SEARCH_BUDGET); i++) {
        MemoryFootprint footprint;
        search.ranking.tried_mesh_count++;
        if (choose_memory_settings(&meshes.items[i].job, &footprint, &search.search_cost))
            time_candidate(&search, &meshes.items[i].job, &footprint);
    }
    int refined_count = cast_to_int(min64(search.ranking.count, REFINED_MESH_COUNT));
    for (int i = 0; i < refined_count; i++)
        meshes.items[i] = search.ranking.items[i];
    for (int i = 0; i < refined_count; i++)
        refine_candidate(&search, meshes.items[i]);
    free(meshes.items);
    return search.ranking;
}

/* Advice */

static bool choose_fitting_mesh(PlanJob *job, MemoryFootprint *footprint) {
    Ranking meshes = list_meshes(job);
    double search_cost = 0;
    bool has_fit = false;
    for (int i = 0; i < meshes.count && !has_fit && search_cost < MESH_SEARCH_BUDGET / 10; i++) {
        *job = meshes.items[i].job;
        has_fit = choose_memory_settings(job, footprint, &search_cost);
    }
    free(meshes.items);
    return has_fit;
}

Candidate find_fitting_candidate(const PlanJob *job) {
    PlanJob alternative = *job;
    MemoryFootprint footprint = {};
    double search_cost = 0;
    bool has_fit =
        has_valid_mesh(job) && choose_memory_settings(&alternative, &footprint, &search_cost);
    for (int64_t rank_count = job->rank_count; !has_fit && rank_count <= MAX_ADVISED_RANKS;
         rank_count *= 2) {
        alternative = job_create(&job->config, job->hardware, (int)rank_count);
        /* Any mesh needs 16 bytes per parameter: the weight, its gradient and two moments. */
        if (!footprint.parameter_count ||
            16 * footprint.parameter_count / rank_count <= footprint.available_bytes)
            has_fit = choose_fitting_mesh(&alternative, &footprint);
    }
    return has_fit ? (Candidate){alternative, footprint.arena.used_bytes, NAN} : (Candidate){};
}

char *format_overrides_between(const PlanJob *base, const PlanJob *target) {
    /* cp_method: ulysses implies ulysses_ranks, and overrides the configured value. */
    Config base_config = base->config;
    if (target->config.parallel.cp_method == CP_ULYSSES)
        base_config.parallel.ulysses_ranks = target->config.parallel.ulysses_ranks;
    else if (base_config.parallel.cp_method == CP_ULYSSES)
        base_config.parallel.ulysses_ranks = 0;
    char *overrides = duplicate_string("");
    for (const Option *option = OPTIONS; option->key; option++) {
        bool is_searched = is_option_in_section(option, "parallel") ||
                           is_option_in_section(option, "memory") ||
                           is_option_in_section(option, "train.micro_rows");
        if (!is_searched || is_option_equal(option, &base_config, &target->config))
            continue;
        char *value = format_option_value(option, &target->config);
        append_string(&overrides, "%s%s=%s", *overrides ? " " : "", option->key, value);
        free(value);
    }
    return overrides;
}
