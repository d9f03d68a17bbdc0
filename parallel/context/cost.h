/* A cost model of one layer's forward attention, including the KV exchange. Its unit is the time of
 * one unmasked query-key pair. It uses no measurements, so every rank computes the same costs. */
#pragma once

#include "base/tensor.h"
#include "parallel/context/attention_load.h"

/* A device's FLOP/s over its link's bytes/s. At 400 TFLOP/s this is a link of 200 GB/s, between
 * InfiniBand and NVLink. */
constexpr int FLOPS_PER_LINK_BYTE = 2000;

typedef struct {
    double key_cost;    /* of transferring one KV row */
    bool is_all_gather; /* all KV exchanges start together, instead of one per ring step */
} CostModel;

/* The head counts are per rank. head_dim scales pair and key costs equally, so it cancels. */
CostModel make_cost_model(int64_t head_count, int64_t kv_head_count, DType type,
                          bool is_all_gather);

/* Returns the attention kernel's time for one block. */
double compute_attention_cost(AttentionLoad load);

/* Returns a lower bound on the time of any ring schedule. */
double compute_cost_lower_bound(CostModel model, AttentionLoadMatrix loads);

typedef struct {
    double time;               /* until the last rank finishes */
    double time_without_waits; /* the same, if no rank waited for a peer to post a transfer */
    double sum_of_squares;     /* of the ring ranks' finish times */
} ModeledTime;

/* In ring step i, rank r attends to the KV block of rank sources[i * rank_count + r]. */
ModeledTime compute_exchange_time(CostModel model, AttentionLoadMatrix loads, const int *sources);
