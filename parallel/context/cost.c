#include "parallel/context/cost.h"

#include "base/heap.h"

#include <string.h>

/* Kernels compute whole tiles, so a query costs about this many keys beyond its key range. */
constexpr int TILE_OVERHEAD_KEY_COUNT = 64;

CostModel make_cost_model(int64_t head_count, int64_t kv_head_count, DType type,
                          bool is_all_gather) {
    int64_t pair_flops = 4 * head_count, key_bytes = 2 * kv_head_count * get_dtype_bytes(type);
    return (CostModel){(double)(key_bytes * FLOPS_PER_LINK_BYTE) / (double)pair_flops,
                       is_all_gather};
}

double compute_attention_cost(AttentionLoad load) {
    return (double)(load.pair_count + TILE_OVERHEAD_KEY_COUNT * load.query_count);
}

static double max_time(double a, double b) { return a > b ? a : b; }

/* One rank's time, with and without waiting for peers to post their transfers. */
typedef struct {
    double now, without_waits;
} Clock;

static void advance_past_transfer(Clock *clock, Clock posted, Clock peer, double duration) {
    clock->now = max_time(clock->now, max_time(posted.now, peer.now) + duration);
    clock->without_waits = max_time(clock->without_waits, posted.without_waits + duration);
}

/* In each step a rank posts the next step's send and receive, computes attention, and waits for
 * both. A transfer starts when both ranks have posted it; an empty transfer costs nothing. */
static ModeledTime compute_ring_time(CostModel model, AttentionLoadMatrix loads,
                                     const int *sources) {
    int rank_count = loads.rank_count;
    Clock *start_clocks = NEW(Clock, rank_count), *end_clocks = NEW(Clock, rank_count);
    for (int step = 0; step < rank_count; step++, sources += rank_count) {
        for (int rank = 0; rank < rank_count; rank++) {
            double attention_cost =
                compute_attention_cost(*load_matrix_get(loads, rank, sources[rank]));
            end_clocks[rank] = (Clock){start_clocks[rank].now + attention_cost,
                                       start_clocks[rank].without_waits + attention_cost};
        }
        for (int query_rank = 0; query_rank < rank_count && step + 1 < rank_count; query_rank++) {
            int kv_rank = sources[rank_count + query_rank];
            int64_t key_count = load_matrix_get(loads, query_rank, kv_rank)->key_count;
            if (key_count == 0)
                continue;
            advance_past_transfer(&end_clocks[query_rank], start_clocks[query_rank],
                                  start_clocks[kv_rank], model.key_cost * (double)key_count);
            advance_past_transfer(&end_clocks[kv_rank], start_clocks[kv_rank],
                                  start_clocks[query_rank], model.key_cost * (double)key_count);
        }
        memcpy(start_clocks, end_clocks, (size_t)rank_count * sizeof *start_clocks);
    }
    ModeledTime modeled = {};
    for (const Clock *clock = end_clocks; clock < end_clocks + rank_count; clock++) {
        modeled.time = max_time(modeled.time, clock->now);
        modeled.time_without_waits = max_time(modeled.time_without_waits, clock->without_waits);
        modeled.sum_of_squares += clock->now * clock->now;
    }
    free(start_clocks);
    free(end_clocks);
    return modeled;
}

/* One rank's costs, summed over all ring steps. The link is full duplex. */
typedef struct {
    double local_block, remote_blocks, transfer;
} RankCosts;

static RankCosts compute_rank_costs(CostModel model, AttentionLoadMatrix loads, int rank) {
    RankCosts costs = {.local_block = compute_attention_cost(*load_matrix_get(loads, rank, rank))};
    int64_t recv_count = 0, send_count = 0;
    for (int peer = 0; peer < loads.rank_count; peer++) {
        if (peer == rank)
            continue;
        recv_count += load_matrix_get(loads, rank, peer)->key_count;
        send_count += load_matrix_get(loads, peer, rank)->key_count;
        costs.remote_blocks += compute_attention_cost(*load_matrix_get(loads, rank, peer));
    }
    costs.transfer = model.key_cost * (double)max64(recv_count, send_count);
    return costs;
}

double compute_cost_lower_bound(CostModel model, AttentionLoadMatrix loads) {
    double time = 0;
    for (int rank = 0; rank < loads.rank_count; rank++) {
        RankCosts costs = compute_rank_costs(model, loads, rank);
        time = max_time(time, max_time(costs.local_block + costs.remote_blocks, costs.transfer));
    }
    return time;
}

/* All transfers start together, and overlap only the attention on the local block. */
static double compute_all_gather_time(CostModel model, AttentionLoadMatrix loads) {
    double time = 0;
    for (int rank = 0; rank < loads.rank_count; rank++) {
        RankCosts costs = compute_rank_costs(model, loads, rank);
        time = max_time(time, max_time(costs.local_block, costs.transfer) + costs.remote_blocks);
    }
    return time;
}

ModeledTime compute_exchange_time(CostModel model, AttentionLoadMatrix loads, const int *sources) {
    if (!model.is_all_gather)
        return compute_ring_time(model, loads, sources);
    double time = compute_all_gather_time(model, loads);
    return (ModeledTime){.time = time, .time_without_waits = time};
}
