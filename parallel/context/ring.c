/* Ring attention: the KV exchange of each step, overlapped with the attention kernels. */
#include "parallel/context/ring.h"

Ring ring_allocate_buffers(Arena *arena, int rank_count, Tensor kv, bool is_training) {
    Ring ring = {};
    /* Step i uses buffer i % 2 and step 0 uses none, so two ranks need only buffer 1. */
    for (int i = rank_count > 2 ? 0 : 1; rank_count > 1 && i < 2; i++) {
        ring.blocks[i] = arena_allocate_tensor(arena, MEMORY_SCRATCH, kv.type, kv.rows, kv.cols);
        if (is_training)
            ring.gradients[i] =
                arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, kv.rows, kv.cols);
    }
    if (rank_count > 1)
        ring.send = arena_allocate_tensor(arena, MEMORY_SCRATCH, kv.type, kv.rows, kv.cols);
    if (rank_count > 1 && is_training)
        ring.recv_gradient = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, kv.rows, kv.cols);
    return ring;
}

static RingStepBuffers get_step_buffers(const Ring *ring, int step) {
    return (RingStepBuffers){.send = ring->send,
                             .recv = ring->blocks[step % 2],
                             .send_gradient = ring->gradients[step % 2],
                             .recv_gradient = ring->recv_gradient};
}

static TransferRequest start_kv_exchange(const Ring *ring, const LocalAttentionShard *shard,
                                         int step) {
    if (step == shard->group->size)
        return (TransferRequest){};
    Transfer transfers[RING_STEP_TRANSFER_COUNT];
    make_kv_exchange(transfers, shard, step, get_step_buffers(ring, step));
    return transfer_start(shard->group, transfers, RING_STEP_TRANSFER_COUNT);
}

/* The KV exchange of step i overlaps the attention of step i - 1. Step 0 is the local block. */
void ring_forward(const Ring *ring, const LocalAttentionShard *shard) {
    TransferRequest kv_request = start_kv_exchange(ring, shard, 1);
    attend_local_block_forward(shard);
    for (int step = 1; step < shard->group->size; step++) {
        transfer_wait(kv_request);
        kv_request = start_kv_exchange(ring, shard, step + 1);
        attend_remote_block_forward(shard, step, get_step_buffers(ring, step));
    }
}

static TransferRequest start_kv_gradient_exchange(const Ring *ring,
                                                  const LocalAttentionShard *shard, int step) {
    Transfer transfers[RING_STEP_TRANSFER_COUNT];
    make_kv_gradient_exchange(transfers, shard, step, get_step_buffers(ring, step));
    return transfer_start(shard->group, transfers, RING_STEP_TRANSFER_COUNT);
}

static void finish_kv_gradient_exchange(const Ring *ring, const LocalAttentionShard *shard,
                                        int step, TransferRequest gradient_request) {
    if (step == 0)
        return;
    transfer_wait(gradient_request);
    add_returned_kv_gradient(shard, step, get_step_buffers(ring, step));
}

/* KV exchanges overlap as in ring_forward. The KV gradient is reduced like a reduce_scatter, one
 * block per step: the gradient exchange of step i overlaps the attention of step i + 1. The two
 * halves of the local block overlap the first KV exchange and the last gradient exchange. */
void ring_backward(const Ring *ring, const LocalAttentionShard *shard) {
    TransferRequest kv_request = start_kv_exchange(ring, shard, 1), gradient_request = {};
    attend_local_block_backward(shard, FIRST_HALF);
    for (int step = 1; step < shard->group->size; step++) {
        transfer_wait(kv_request);
        kv_request = start_kv_exchange(ring, shard, step + 1);
        attend_remote_block_backward(shard, step, get_step_buffers(ring, step));
        finish_kv_gradient_exchange(ring, shard, step - 1, gradient_request);
        gradient_request = start_kv_gradient_exchange(ring, shard, step);
    }
    attend_local_block_backward(shard, SECOND_HALF);
    finish_kv_gradient_exchange(ring, shard, shard->group->size - 1, gradient_request);
}
