#include "parallel/expert_parallel.h"

#include "base/heap.h"

static int64_t count_local_experts(const TokenDispatcher *dispatcher) {
    return dispatcher->expert_count / dispatcher->group->size;
}

TokenDispatcher dispatcher_create(Device *device, const ProcessGroup *group, int64_t expert_count,
                                  int64_t max_row_count) {
    /* A capacity factor of 1.5, so that moderately imbalanced routing takes one round. */
    return (TokenDispatcher){.device = device,
                             .group = group,
                             .expert_count = expert_count,
                             .capacity = max_row_count + (group->size == 1 ? 0 : max_row_count / 2),
                             .offsets = NEW(int32_t, group->size * (expert_count + 1))};
}

void dispatcher_allocate_buffers(TokenDispatcher *dispatcher, Arena *arena) {
    int64_t offset_count = dispatcher->group->size * (count_local_experts(dispatcher) + 1);
    dispatcher->round_offsets =
        arena_allocate_tensor(arena, MEMORY_WORKSPACE, INT32, offset_count, 1);
}

void dispatcher_free(TokenDispatcher *dispatcher) { free(dispatcher->offsets); }

/* Returns the permuted rows of `source_rank` that are routed to `experts`. */
static Range get_source_rows(const TokenDispatcher *dispatcher, int source_rank, Range experts) {
    const int32_t *offsets =
        dispatcher->offsets + source_rank * (dispatcher->expert_count + 1) + experts.first;
    return (Range){offsets[0], offsets[experts.count] - offsets[0]};
}

/* Counts the rows of all rounds for the first `expert_count` local experts of `expert_rank`. */
static int64_t count_dispatched_rows(const TokenDispatcher *dispatcher, int expert_rank,
                                     int64_t expert_count) {
    Range experts = {expert_rank * count_local_experts(dispatcher), expert_count};
    int64_t row_count = 0;
    for (int source_rank = 0; source_rank < dispatcher->group->size; source_rank++)
        row_count += get_source_rows(dispatcher, source_rank, experts).count;
    return row_count;
}

/* Counts the rows in `round` for this rank's first `expert_count` local experts. */
static int64_t count_round_rows(const TokenDispatcher *dispatcher, int round,
                                int64_t expert_count) {
    int64_t row_count = count_dispatched_rows(dispatcher, dispatcher->group->index, expert_count);
    return min64(max64(row_count - round * dispatcher->capacity, 0), dispatcher->capacity);
}

void dispatcher_plan_rounds(TokenDispatcher *dispatcher, Tensor offsets) {
    const ProcessGroup *group = dispatcher->group;
    dispatcher->round_count = 1;
    dispatcher->device_offsets = offsets;
    if (group->size == 1)
        return;
    device_read(dispatcher->device, dispatcher->offsets, offsets);
    int64_t local_expert_count = count_local_experts(dispatcher), max_row_count = 1;
    for (int rank = 0; rank < group->size; rank++)
        max_row_count =
            max64(max_row_count, count_dispatched_rows(dispatcher, rank, local_expert_count));
    dispatcher->round_count = cast_to_int(ceil_div(max_row_count, dispatcher->capacity));

    int64_t offset_count = dispatcher->round_count * (local_expert_count + 1);
    int32_t *round_offsets = NEW(int32_t, offset_count);
    for (int64_t expert = 0; expert <= local_expert_count; expert++)
        for (int round = 0; round < dispatcher->round_count; round++)
            round_offsets[round * (local_expert_count + 1) + expert] =
                cast_to_int(count_round_rows(dispatcher, round, expert));
    device_write(dispatcher->device, slice_rows(dispatcher->round_offsets, 0, offset_count),
                 round_offsets);
    free(round_offsets);
}

DispatchRound dispatcher_get_round(const TokenDispatcher *dispatcher, int round) {
    const ProcessGroup *group = dispatcher->group;
    if (group->size == 1)
        return (DispatchRound){dispatcher->device_offsets, dispatcher->capacity};
    return (DispatchRound){slice_tensor(dispatcher->round_offsets, group->size, round),
                           count_round_rows(dispatcher, round, count_local_experts(dispatcher))};
}

/* Writes this rank's sends and receives between `expert_rank` and all source ranks to `next`, and
 * returns the position after them. */
static Transfer *append_transfers(Transfer *next, const TokenDispatcher *dispatcher,
                                  int expert_rank, int round, DispatchDirection direction,
                                  DispatchTensors tensors) {
    int local_rank = dispatcher->group->index;
    bool is_dispatch = direction == DISPATCH;
    int64_t local_expert_count = count_local_experts(dispatcher);
    int64_t offset = -round * dispatcher->capacity; /* in tensors.dispatched */
    for (int64_t i = 0; i < local_expert_count; i++)
        for (int source_rank = 0; source_rank < dispatcher->group->size; source_rank++) {
            Range expert = {expert_rank * local_expert_count + i, 1};
            Range source = get_source_rows(dispatcher, source_rank, expert);
            Range rows =
                intersect_ranges((Range){offset, source.count}, (Range){0, dispatcher->capacity});
            if (rows.count > 0 && source_rank == local_rank)
                *next++ = (Transfer){
                    is_dispatch ? SEND : RECEIVE,
                    slice_rows(tensors.permuted, source.first + rows.first - offset, rows.count),
                    expert_rank};
            if (rows.count > 0 && expert_rank == local_rank)
                *next++ =
                    (Transfer){is_dispatch ? RECEIVE : SEND,
                               slice_rows(tensors.dispatched, rows.first, rows.count), source_rank};
            offset += source.count;
        }
    return next;
}

TransferRequest dispatcher_start_transfer(const TokenDispatcher *dispatcher, int round,
                                          DispatchDirection direction,
                                          const DispatchTensors *tensors, int tensor_count) {
    const ProcessGroup *group = dispatcher->group;
    if (group->size == 1)
        return (TransferRequest){};
    Transfer *transfers = NEW(Transfer, 2 * dispatcher->expert_count * tensor_count);
    Transfer *next = transfers;
    for (int i = 0; i < tensor_count; i++)
        for (int expert_rank = 0; expert_rank < group->size; expert_rank++)
            next = append_transfers(next, dispatcher, expert_rank, round, direction, tensors[i]);
    TransferRequest request = transfer_start(group, transfers, cast_to_int(next - transfers));
    free(transfers);
    return request;
}
