#include "options/mesh_choice.h"

#include "base/strings.h"

#include <inttypes.h>
#include <math.h>

enum { TP, CP, PP, DP, ULYSSES, REPLICAS, VIRTUAL_STAGES, EP, DEGREE_COUNT };

typedef struct {
    int64_t values[DEGREE_COUNT];
} Degrees;

static const char *const DEGREE_KEYS[DEGREE_COUNT] = {
    "tp", "cp", "pp", "dp", "ulysses_ranks", "replicas", "virtual_stages", "ep"};

/* Each rank must hold an integer number of KV heads, or a replica of one. */
static bool can_partition_kv_heads(int64_t kv_head_count, int64_t rank_count) {
    return kv_head_count % rank_count == 0 || rank_count % kv_head_count == 0;
}

/* Each get_*_error function returns why `degrees` are invalid, or null. The caller frees it. */

static char *get_rank_count_error(Degrees degrees, int rank_count, const char *ranks_flag) {
    const int64_t *degree = degrees.values;
    int64_t ranks_per_dp = degree[TP] * degree[CP] * degree[PP];
    if (ranks_per_dp * degree[DP] == rank_count)
        return nullptr;
    char *error =
        format_string("%d rank%s not fit tp=%" PRId64 " x cp=%" PRId64 " x pp=%" PRId64, rank_count,
                      rank_count == 1 ? " does" : "s do", degree[TP], degree[CP], degree[PP]);
    if (rank_count % ranks_per_dp != 0)
        append_string(&error, ": request a multiple of %" PRId64 " with %s", ranks_per_dp,
                      ranks_flag);
    else
        append_string(&error, " x dp=%" PRId64 ": request %" PRId64 " with %s", degree[DP],
                      ranks_per_dp * degree[DP], ranks_flag);
    return error;
}

static char *get_group_size_error(Degrees degrees) {
    const int64_t *degree = degrees.values;
    if (degree[CP] % degree[ULYSSES] != 0)
        return format_string("parallel.ulysses_ranks=%" PRId64 " does not divide cp=%" PRId64,
                             degree[ULYSSES], degree[CP]);
    if (degree[DP] * degree[CP] % degree[REPLICAS] != 0)
        return format_string("parallel.replicas=%" PRId64 " does not divide dp=%" PRId64
                             " x cp=%" PRId64,
                             degree[REPLICAS], degree[DP], degree[CP]);
    if (degree[DP] * degree[CP] / degree[REPLICAS] % degree[EP] != 0)
        return format_string("parallel.ep=%" PRId64 " does not divide dp=%" PRId64 " x cp=%" PRId64
                             " / replicas=%" PRId64,
                             degree[EP], degree[DP], degree[CP], degree[REPLICAS]);
    if (degree[VIRTUAL_STAGES] > 1 && degree[PP] == 1)
        return format_string("parallel.virtual_stages=%" PRId64 " needs pp above 1",
                             degree[VIRTUAL_STAGES]);
    return nullptr;
}

static char *get_model_partition_error(Degrees degrees, ModelConfig shape) {
    int64_t tp = degrees.values[TP], ulysses = degrees.values[ULYSSES];
    if (shape.head_count % (tp * ulysses) != 0)
        return format_string("%" PRId64 " heads do not split evenly over tp=%" PRId64
                             " x ulysses_ranks=%" PRId64,
                             shape.head_count, tp, ulysses);
    if (!can_partition_kv_heads(shape.kv_head_count, tp) ||
        !can_partition_kv_heads(ceil_div(shape.kv_head_count, tp), ulysses))
        return format_string("%" PRId64 " KV heads can be neither split nor copied evenly over "
                             "tp=%" PRId64 " x ulysses_ranks=%" PRId64,
                             shape.kv_head_count, tp, ulysses);
    int64_t min_ffn_dim =
        shape.moe.expert_count ? min64(shape.ffn_dim, shape.moe.ffn_dim) : shape.ffn_dim;
    if (tp > min64(shape.vocab_size, min_ffn_dim))
        return format_string("tp=%" PRId64 " is more than vocab=%" PRId64 " or ffn_dim=%" PRId64,
                             tp, shape.vocab_size, min_ffn_dim);
    if (shape.moe.expert_count == 0 && degrees.values[EP] > 1)
        return format_string("parallel.ep=%" PRId64 " needs model.moe.experts", degrees.values[EP]);
    if (shape.moe.expert_count % degrees.values[EP] != 0)
        return format_string("%" PRId64 " experts do not split over parallel.ep=%" PRId64,
                             shape.moe.expert_count, degrees.values[EP]);
    return nullptr;
}

static char *get_mesh_error(Degrees degrees, ModelConfig shape, int rank_count,
                            const char *ranks_flag) {
    char *error = get_rank_count_error(degrees, rank_count, ranks_flag);
    error = error ? error : get_group_size_error(degrees);
    return error ? error : get_model_partition_error(degrees, shape);
}

static bool are_degrees_valid(Degrees degrees, ModelConfig shape, int rank_count) {
    char *error = get_mesh_error(degrees, shape, rank_count, "");
    bool is_valid = !error;
    free(error);
    return is_valid;
}

/* The nearest mesh */

typedef struct {
    const ParallelConfig *parallel;
    ModelConfig shape;
    int rank_count;
    Degrees requested, best;
    double distance; /* from `best` to `requested` */
} MeshSearch;

/* The distance is the sum of |log(degree / requested degree)|. An automatic dp is excluded. */
static void consider_candidate(MeshSearch *search, Degrees degrees) {
    double distance = 0;
    for (int i = 0; i < DEGREE_COUNT; i++)
        if (i != DP || search->parallel->dp > 0)
            distance += fabs(log((double)degrees.values[i] / (double)search->requested.values[i]));
    if (distance < search->distance &&
        are_degrees_valid(degrees, search->shape, search->rank_count)) {
        search->best = degrees;
        search->distance = distance;
    }
}

/* Nearest by ratio: a divisor is nearer than `best` if their geometric mean is below
 * `requested`. */
static int64_t find_nearest_divisor(int64_t dividend, int64_t requested) {
    int64_t best = 1;
    for (int64_t divisor = 2; divisor <= dividend; divisor++)
        if (dividend % divisor == 0 &&
            (double)(divisor * best) < (double)requested * (double)requested)
            best = divisor;
    return best;
}

static int64_t compute_gcd(int64_t a, int64_t b) {
    while (b != 0) {
        int64_t remainder = a % b;
        a = b;
        b = remainder;
    }
    return a;
}

static void search_remaining_degrees(MeshSearch *search, int64_t tp, int64_t cp) {
    int64_t remaining_rank_count = search->rank_count / (tp * cp),
            expert_count = max64(search->shape.moe.expert_count, 1);
    const int64_t *requested = search->requested.values;
    for (int64_t pp = 1; pp <= remaining_rank_count; pp++) {
        if (remaining_rank_count % pp != 0)
            continue;
        int64_t dp = remaining_rank_count / pp,
                replicas = find_nearest_divisor(dp * cp, requested[REPLICAS]);
        int64_t ep =
            find_nearest_divisor(compute_gcd(dp * cp / replicas, expert_count), requested[EP]);
        int64_t virtual_stages = pp > 1 ? requested[VIRTUAL_STAGES] : 1;
        for (int64_t ulysses = 1; ulysses <= cp; ulysses++)
            if (cp % ulysses == 0 && (search->parallel->cp_method != CP_ULYSSES || ulysses == cp))
                consider_candidate(
                    search, (Degrees){{tp, cp, pp, dp, ulysses, replicas, virtual_stages, ep}});
    }
}

/* Returns the overrides that select the nearest valid mesh. Pure data parallelism is always
 * valid. */
static char *format_nearest_mesh(MeshSearch search) {
    for (int64_t tp = 1; tp <= search.rank_count; tp++)
        for (int64_t cp = 1; tp * cp <= search.rank_count; cp++)
            if (search.rank_count % (tp * cp) == 0)
                search_remaining_degrees(&search, tp, cp);
    char *overrides = duplicate_string("");
    for (int i = 0; i < DEGREE_COUNT; i++) {
        bool is_derived = (i == DP && search.parallel->dp == 0) ||
                          (i == ULYSSES && search.parallel->cp_method == CP_ULYSSES);
        if (!is_derived && search.best.values[i] != search.requested.values[i])
            append_string(&overrides, " parallel.%s=%" PRId64, DEGREE_KEYS[i],
                          search.best.values[i]);
    }
    return overrides;
}

static Degrees get_requested_degrees(const ParallelConfig *parallel, int rank_count) {
    int64_t auto_dp = max64(1, rank_count / parallel->tp / parallel->cp / parallel->pp);
    return (Degrees){{parallel->tp, parallel->cp, parallel->pp,
                      parallel->dp > 0 ? parallel->dp : auto_dp,
                      parallel->cp_method == CP_ULYSSES ? parallel->cp : parallel->ulysses_ranks,
                      parallel->replicas, parallel->virtual_stages, parallel->ep}};
}

bool is_mesh_valid(const ParallelConfig *parallel, ModelConfig shape, int rank_count) {
    return are_degrees_valid(get_requested_degrees(parallel, rank_count), shape, rank_count);
}

void reset_mesh_to_data_parallel(ParallelConfig *parallel) {
    parallel->tp = parallel->cp = parallel->pp = parallel->ep = 1;
    parallel->replicas = parallel->ulysses_ranks = parallel->virtual_stages = 1;
    parallel->dp = 0;
}

int64_t get_min_rank_count(const ParallelConfig *parallel) {
    /* ep x replicas must divide dp x cp. */
    int64_t divisor = parallel->ep * parallel->replicas;
    int64_t dp = parallel->dp > 0 ? parallel->dp : divisor / compute_gcd(divisor, parallel->cp);
    double rank_count = (double)(parallel->tp * parallel->cp * parallel->pp) * (double)dp;
    return (int64_t)fmin(rank_count, INT_MAX);
}

void check_mesh(const ParallelConfig *parallel, ModelConfig shape, int rank_count,
                const char *ranks_flag) {
    Degrees requested = get_requested_degrees(parallel, rank_count);
    char *error = get_mesh_error(requested, shape, rank_count, ranks_flag);
    if (error)
        raise_input_error("%s; the nearest valid mesh on %d is%s", error, rank_count,
                          format_nearest_mesh((MeshSearch){parallel, shape, rank_count, requested,
                                                           .distance = INFINITY}));
}

Mesh choose_mesh(const ParallelConfig *parallel, ModelConfig shape, int rank_count) {
    check_mesh(parallel, shape, rank_count, "mpirun -np");
    Degrees requested = get_requested_degrees(parallel, rank_count);
    return (Mesh){.tp = cast_to_int(requested.values[TP]),
                  .cp = cast_to_int(requested.values[CP]),
                  .pp = cast_to_int(requested.values[PP]),
                  .dp = cast_to_int(requested.values[DP]),
                  .ulysses = cast_to_int(requested.values[ULYSSES]),
                  .replicas = cast_to_int(requested.values[REPLICAS]),
                  .ep = cast_to_int(requested.values[EP]),
                  .kv_replicas = cast_to_int(ceil_div(requested.values[TP], shape.kv_head_count))};
}
