#include "parallel/context/ring_schedule.h"

#include "base/heap.h"
#include "base/random.h"

#include <math.h>

constexpr int UNMATCHED = -1;

/* The local search evaluates at most this many (query_rank, kv_rank) edges: a few milliseconds. */
constexpr int SEARCH_EDGE_BUDGET = 1 << 20;

/* The standard ring attention order: in step i, rank r attends to the block of rank r - i. */
static int *make_rotating_sources(int rank_count) {
    int *sources = NEW(int, (int64_t)rank_count * rank_count), *next = sources;
    for (int step = 0; step < rank_count; step++)
        for (int rank = 0; rank < rank_count; rank++)
            *next++ = (rank - step + rank_count) % rank_count;
    return sources;
}

/* The attention of query_rank's queries to kv_rank's block. */
typedef struct {
    int query_rank, kv_rank;
    double cost;
} Edge;

static int compare_cost_descending(const void *left, const void *right) {
    const Edge *a = left, *b = right;
    if (a->cost != b->cost)
        return a->cost < b->cost ? 1 : -1;
    return a->query_rank != b->query_rank ? a->query_rank - b->query_rank : a->kv_rank - b->kv_rank;
}

/* The bipartite matching of query ranks to KV ranks in one ring step. */
typedef struct {
    int rank_count;
    bool *is_scheduled;          /* (query_rank, kv_rank): used by an earlier step */
    int *sources, *destinations; /* by query rank, and by KV rank */
    int *parents, *queue;        /* of the breadth-first search */
} Matching;

static bool *get_scheduled_flag(const Matching *matching, int query_rank, int kv_rank) {
    return &matching->is_scheduled[(int64_t)query_rank * matching->rank_count + kv_rank];
}

/* Matches `query_rank` along a shortest augmenting path. One always exists, because the unscheduled
 * edges form a regular bipartite graph. */
static void augment_matching(Matching *matching, int query_rank) {
    for (int kv_rank = 0; kv_rank < matching->rank_count; kv_rank++)
        matching->parents[kv_rank] = UNMATCHED;
    int free_kv_rank = UNMATCHED;
    matching->queue[0] = query_rank;
    for (int head = 0, tail = 1; free_kv_rank == UNMATCHED; head++)
        for (int kv_rank = 0; kv_rank < matching->rank_count && free_kv_rank == UNMATCHED;
             kv_rank++) {
            if (*get_scheduled_flag(matching, matching->queue[head], kv_rank) ||
                matching->parents[kv_rank] != UNMATCHED)
                continue;
            matching->parents[kv_rank] = matching->queue[head];
            if (matching->destinations[kv_rank] == UNMATCHED)
                free_kv_rank = kv_rank;
            else
                matching->queue[tail++] = matching->destinations[kv_rank];
        }
    while (free_kv_rank != UNMATCHED) {
        int parent = matching->parents[free_kv_rank], previous_source = matching->sources[parent];
        matching->sources[parent] = free_kv_rank;
        matching->destinations[free_kv_rank] = parent;
        free_kv_rank = previous_source;
    }
}

static void match_step(Matching *matching, const Edge *edges, int64_t count) {
    for (int rank = 0; rank < matching->rank_count; rank++)
        matching->sources[rank] = matching->destinations[rank] = UNMATCHED;
    for (const Edge *edge = edges; edge < edges + count; edge++)
        if (matching->sources[edge->query_rank] == UNMATCHED &&
            matching->destinations[edge->kv_rank] == UNMATCHED &&
            !*get_scheduled_flag(matching, edge->query_rank, edge->kv_rank)) {
            matching->sources[edge->query_rank] = edge->kv_rank;
            matching->destinations[edge->kv_rank] = edge->query_rank;
        }
    for (int query_rank = 0; query_rank < matching->rank_count; query_rank++)
        if (matching->sources[query_rank] == UNMATCHED)
            augment_matching(matching, query_rank);
    for (int query_rank = 0; query_rank < matching->rank_count; query_rank++)
        *get_scheduled_flag(matching, query_rank, matching->sources[query_rank]) = true;
}

/* Each step greedily takes the most expensive unscheduled edges. The edges of a step then have
 * similar costs, and ranks that share a document do not wait for ranks that share another. */
static int *make_greedy_sources(AttentionLoadMatrix loads) {
    int rank_count = loads.rank_count;
    int64_t count = (int64_t)rank_count * rank_count;
    Edge *edges = NEW(Edge, count), *next = edges;
    for (int query_rank = 0; query_rank < rank_count; query_rank++)
        for (int kv_rank = 0; kv_rank < rank_count; kv_rank++) {
            double cost = compute_attention_cost(*load_matrix_get(loads, query_rank, kv_rank));
            *next++ = (Edge){query_rank, kv_rank, query_rank == kv_rank ? INFINITY : cost};
        }
    qsort(edges, (size_t)count, sizeof *edges, compare_cost_descending);

    int *sources = NEW(int, count);
    Matching matching = {.rank_count = rank_count,
                         .is_scheduled = NEW(bool, count),
                         .sources = sources,
                         .destinations = NEW(int, rank_count),
                         .parents = NEW(int, rank_count),
                         .queue = NEW(int, rank_count)};
    for (; matching.sources < sources + count; matching.sources += rank_count)
        match_step(&matching, edges, count);
    free(matching.is_scheduled);
    free(matching.destinations);
    free(matching.parents);
    free(matching.queue);
    free(edges);
    return sources;
}

static RingSchedule evaluate_schedule(CostModel model, AttentionLoadMatrix loads, int *sources) {
    return (RingSchedule){sources, compute_exchange_time(model, loads, sources)};
}

static bool has_negligible_waits(ModeledTime modeled) {
    return modeled.time <= 1.01 * modeled.time_without_waits;
}

/* Swaps the sources of `query_rank` in the steps `first` and `second`, and those of the other ranks
 * on its cycle, so that both steps remain permutations. It is its own inverse. */
static void swap_sources(int *first, int *second, int query_rank) {
    for (int cycle_end = first[query_rank];;) {
        int source = second[query_rank], next = 0;
        while (source != cycle_end && first[next] != source)
            next++;
        second[query_rank] = first[query_rank];
        first[query_rank] = source;
        if (source == cycle_end)
            return;
        query_rank = next;
    }
}

/* Includes all ranks' times, because the maximum alone is flat under most useful swaps. */
static double compute_schedule_cost(ModeledTime modeled, int rank_count) {
    return modeled.time * modeled.time * rank_count + modeled.sum_of_squares;
}

/* Local search: tries swaps in a fixed pseudo-random order, and keeps those that do not raise the
 * cost. */
static void improve_schedule(RingSchedule *schedule, CostModel model, AttentionLoadMatrix loads) {
    uint64_t rank_count = (uint64_t)loads.rank_count;
    if (rank_count <= 2)
        return;
    int64_t edge_count = (int64_t)(rank_count * rank_count);
    uint64_t attempt_count =
        (uint64_t)min64(edge_count * loads.rank_count, SEARCH_EDGE_BUDGET / edge_count);
    for (uint64_t i = 0; i < attempt_count && !has_negligible_waits(schedule->modeled_time); i++) {
        /* Two distinct steps, both other than step 0. */
        uint64_t step = random_bits(1, i) % (rank_count - 1),
                 other_step = random_bits(2, i) % (rank_count - 2);
        int *first = schedule->sources + (1 + step) * rank_count;
        int *second = schedule->sources + (1 + other_step + (other_step >= step)) * rank_count;
        int query_rank = (int)(random_bits(3, i) % rank_count);
        swap_sources(first, second, query_rank);
        ModeledTime modeled = compute_exchange_time(model, loads, schedule->sources);
        if (compute_schedule_cost(modeled, loads.rank_count) <=
            compute_schedule_cost(schedule->modeled_time, loads.rank_count))
            schedule->modeled_time = modeled;
        else
            swap_sources(first, second, query_rank);
    }
}

RingSchedule make_ring_schedule(CostModel model, AttentionLoadMatrix loads) {
    RingSchedule rotating =
        evaluate_schedule(model, loads, make_rotating_sources(loads.rank_count));
    if (has_negligible_waits(rotating.modeled_time))
        return rotating;
    RingSchedule greedy = evaluate_schedule(model, loads, make_greedy_sources(loads));
    bool is_greedy_faster = greedy.modeled_time.time < rotating.modeled_time.time;
    free(is_greedy_faster ? rotating.sources : greedy.sources);
    RingSchedule schedule = is_greedy_faster ? greedy : rotating;
    improve_schedule(&schedule, model, loads);
    return schedule;
}
