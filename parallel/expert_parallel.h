/* Expert parallelism: the MoE token dispatcher. An all-to-all dispatches tokens to the ranks of
 * their experts, and a second one returns the results to be combined.
 *
 * Each source rank has its rows (one per token and selected expert) sorted by expert. An expert
 * rank receives them ordered by expert and then by source rank, which is the layout of a grouped
 * GEMM. Its buffers have a fixed capacity, and excess rows take further rounds. Every rank derives
 * the rounds from the same row counts. */
#pragma once

#include "base/arena.h"
#include "parallel/comm/transport.h"

typedef struct {
    Device *device;
    const ProcessGroup *group;
    int64_t expert_count;
    int64_t capacity;     /* rows that a rank receives in one round */
    Tensor round_offsets; /* (ranks * (local experts + 1), 1), since round_count <= ranks */

    /* Set by dispatcher_plan_rounds. */
    int32_t *offsets;      /* host copy, (ranks, expert_count + 1); unused in a group of one */
    Tensor device_offsets; /* used in a group of one, which avoids the host synchronization */
    int round_count;       /* at least 1 */
} TokenDispatcher;

/* Each rank of `group` dispatches at most `max_row_count` rows. */
TokenDispatcher dispatcher_create(Device *device, const ProcessGroup *group, int64_t expert_count,
                                  int64_t max_row_count);
void dispatcher_allocate_buffers(TokenDispatcher *dispatcher, Arena *arena);
void dispatcher_free(TokenDispatcher *dispatcher);

/* `offsets` (ranks * (expert_count + 1), 1) has every rank's first row for each expert. Local, and
 * synchronizes with the device unless the group has one rank. */
void dispatcher_plan_rounds(TokenDispatcher *dispatcher, Tensor offsets);

/* The input of this rank's experts in one round. */
typedef struct {
    Tensor offsets;    /* (local experts + 1, 1) */
    int64_t row_count; /* in a group of one, the capacity: the host does not know the count */
} DispatchRound;

DispatchRound dispatcher_get_round(const TokenDispatcher *dispatcher, int round);

/* The two ends of a transfer. In a group of one, they must be the same tensor. */
typedef struct {
    Tensor permuted;   /* (rows, any): on the source rank, sorted by expert */
    Tensor dispatched; /* (capacity, any): on the expert rank */
} DispatchTensors;

/* DISPATCH copies `permuted` to `dispatched`, and COMBINE copies in the other direction. */
typedef enum { DISPATCH, COMBINE } DispatchDirection;

/* Starts one variable-size all-to-all. Collective. */
TransferRequest dispatcher_start_transfer(const TokenDispatcher *dispatcher, int round,
                                          DispatchDirection direction,
                                          const DispatchTensors *tensors, int tensor_count);
