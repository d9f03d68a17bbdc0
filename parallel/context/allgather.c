#include "parallel/context/allgather.h"

#include "base/heap.h"

AllGather allgather_allocate_buffers(Arena *arena, int rank_count, Tensor kv, bool is_training) {
    DType type = is_training ? FP32 : kv.type;
    AllGather all_gather;
    all_gather.send =
        arena_allocate_tensor(arena, MEMORY_SCRATCH, type, (rank_count - 1) * kv.rows, kv.cols);
    all_gather.recv =
        arena_allocate_tensor(arena, MEMORY_SCRATCH, type, (rank_count - 1) * kv.rows, kv.cols);
    return all_gather;
}

static RingStepBuffers get_step_buffers(const AllGather *all_gather,
                                        const LocalAttentionShard *shard, int step) {
    Tensor send = slice_tensor(all_gather->send, shard->group->size - 1, step - 1);
    Tensor recv = slice_tensor(all_gather->recv, shard->group->size - 1, step - 1);
    return (RingStepBuffers){.send = reinterpret_tensor(send, shard->kv.type, send.rows, send.cols),
                             .recv = reinterpret_tensor(recv, shard->kv.type, recv.rows, recv.cols),
                             .send_gradient = send,
                             .recv_gradient = recv};
}

typedef void MakeExchange(Transfer *, const LocalAttentionShard *, int step, RingStepBuffers);

static TransferRequest start_all_steps(const AllGather *all_gather,
                                       const LocalAttentionShard *shard,
                                       MakeExchange *make_exchange) {
    int count = RING_STEP_TRANSFER_COUNT * (shard->group->size - 1);
    Transfer *transfers = NEW(Transfer, count), *next = transfers;
    for (int step = 1; step < shard->group->size; step++, next += RING_STEP_TRANSFER_COUNT)
        make_exchange(next, shard, step, get_step_buffers(all_gather, shard, step));
    TransferRequest request = transfer_start(shard->group, transfers, count);
    free(transfers);
    return request;
}

static TransferRequest start_kv_gradient_reduce_scatter(const AllGather *all_gather,
                                                        const LocalAttentionShard *shard) {
    return start_all_steps(all_gather, shard, make_kv_gradient_exchange);
}

void allgather_forward(const AllGather *all_gather, const LocalAttentionShard *shard) {
    TransferRequest kv_request = start_all_steps(all_gather, shard, make_kv_exchange);
    attend_local_block_forward(shard);
    transfer_wait(kv_request);
    for (int step = 1; step < shard->group->size; step++)
        attend_remote_block_forward(shard, step, get_step_buffers(all_gather, shard, step));
}

void allgather_backward(const AllGather *all_gather, const LocalAttentionShard *shard) {
    TransferRequest kv_request = start_all_steps(all_gather, shard, make_kv_exchange);
    attend_local_block_backward(shard, FIRST_HALF);
    transfer_wait(kv_request);
    for (int step = 1; step < shard->group->size; step++)
        attend_remote_block_backward(shard, step, get_step_buffers(all_gather, shard, step));

    TransferRequest gradient_request = start_kv_gradient_reduce_scatter(all_gather, shard);
    attend_local_block_backward(shard, SECOND_HALF);
    transfer_wait(gradient_request);
    for (int step = 1; step < shard->group->size; step++)
        add_returned_kv_gradient(shard, step, get_step_buffers(all_gather, shard, step));
}
