#include "parallel/context/blocks.h"

static Tensor slice_keys(Tensor kv) { return slice_columns(kv, 0, kv.cols / 2); }

static Tensor slice_values(Tensor kv) { return slice_columns(kv, kv.cols / 2, kv.cols / 2); }

static const RingPlan *get_ring_plan(const LocalAttentionShard *shard) {
    return &shard->batch->plan->ring_plans[shard->plan_index];
}

static RingStep get_ring_step(const LocalAttentionShard *shard, int step) {
    return get_ring_plan(shard)->steps[step];
}

static RingArrays get_device_arrays(const LocalAttentionShard *shard) {
    return get_ring_arrays(shard->batch->arrays.rings, &shard->batch->plan->shape,
                           shard->plan_index);
}

static RingArrays get_host_arrays(const LocalAttentionShard *shard) {
    const Batch *batch = shard->batch->plan;
    return get_ring_arrays(batch->host.rings, &batch->shape, shard->plan_index);
}

static AttentionParams make_attention_params(const LocalAttentionShard *shard, int step,
                                             Tensor kv) {
    RingArrays arrays = get_device_arrays(shard), host = get_host_arrays(shard);
    return (AttentionParams){
        .q = shard->q,
        .k = slice_keys(kv),
        .v = slice_values(kv),
        .key_ranges = slice_tensor(arrays.key_ranges, shard->group->size, step),
        .head_dim = shard->head_dim,
        .scale = shard->scale,
        .host_key_ranges = slice_tensor(host.key_ranges, shard->group->size, step).data,
        .tiles = slice_tensor(arrays.step_tiles, shard->group->size, step),
        .tile_counts = get_ring_step(shard, step).tile_counts,
        .ring_step = step};
}

static bool has_keys_after(const LocalAttentionShard *shard, int step) {
    for (int later_step = step + 1; later_step < shard->group->size; later_step++)
        if (get_ring_step(shard, later_step).recv_count > 0)
            return true;
    return false;
}

static void run_attention_forward(const LocalAttentionShard *shard, int step, Tensor kv) {
    AttentionOutput output = {.lse = shard->lse,
                              .partial = shard->partial,
                              .out = has_keys_after(shard, step) ? (Tensor){} : shard->out,
                              .is_first = step == 0};
    span_begin(shard->device, (SpanInfo){"attention forward", .details = {{"hop", step}}});
    attention_forward(shard->device, output, make_attention_params(shard, step, kv));
    span_end(shard->device);
}

/* `rows` is the range of the shard's queries that attention.q covers. */
static void run_attention_backward(const LocalAttentionShard *shard, int step,
                                   AttentionParams attention, Tensor dkv, Range rows) {
    AttentionGradients gradients = {.dq = slice_rows(shard->dq, rows.first, rows.count),
                                    .dk = slice_keys(dkv),
                                    .dv = slice_values(dkv),
                                    .dout = slice_rows(shard->dout, rows.first, rows.count),
                                    .lse = slice_rows(shard->lse, rows.first, rows.count),
                                    .softmax_delta =
                                        slice_rows(shard->softmax_delta, rows.first, rows.count)};
    span_begin(shard->device, (SpanInfo){"attention backward", .details = {{"hop", step}}});
    attention_backward(shard->device, gradients, attention);
    span_end(shard->device);
}

static Tensor slice_recv_rows(const LocalAttentionShard *shard, int step, Tensor buffer) {
    return slice_rows(buffer, 0, get_ring_step(shard, step).recv_count);
}

static Tensor slice_send_rows(const LocalAttentionShard *shard, int step, Tensor buffer) {
    return slice_rows(buffer, 0, get_ring_step(shard, step).send_count);
}

static Tensor get_send_indices(const LocalAttentionShard *shard, int step) {
    return slice_send_rows(
        shard, step, slice_tensor(get_device_arrays(shard).send_indices, shard->group->size, step));
}

void make_kv_exchange(Transfer transfers[RING_STEP_TRANSFER_COUNT],
                      const LocalAttentionShard *shard, int step, RingStepBuffers buffers) {
    Tensor packed = slice_send_rows(shard, step, buffers.send);
    gather_rows(shard->device, packed, shard->kv, get_send_indices(shard, step));
    transfers[0] = (Transfer){SEND, packed, get_ring_step(shard, step).destination_rank};
    transfers[1] = (Transfer){RECEIVE, slice_recv_rows(shard, step, buffers.recv),
                              get_ring_step(shard, step).source_rank};
}

void attend_remote_block_forward(const LocalAttentionShard *shard, int step,
                                 RingStepBuffers buffers) {
    if (get_ring_step(shard, step).recv_count > 0)
        run_attention_forward(shard, step, slice_recv_rows(shard, step, buffers.recv));
}

void attend_remote_block_backward(const LocalAttentionShard *shard, int step,
                                  RingStepBuffers buffers) {
    if (get_ring_step(shard, step).recv_count == 0)
        return;
    Tensor gradient = slice_recv_rows(shard, step, buffers.send_gradient);
    fill_tensor(shard->device, gradient, 0);
    run_attention_backward(
        shard, step, make_attention_params(shard, step, slice_recv_rows(shard, step, buffers.recv)),
        gradient, (Range){0, shard->q.rows});
}

void make_kv_gradient_exchange(Transfer transfers[RING_STEP_TRANSFER_COUNT],
                               const LocalAttentionShard *shard, int step,
                               RingStepBuffers buffers) {
    transfers[0] = (Transfer){SEND, slice_recv_rows(shard, step, buffers.send_gradient),
                              get_ring_step(shard, step).source_rank};
    transfers[1] = (Transfer){RECEIVE, slice_send_rows(shard, step, buffers.recv_gradient),
                              get_ring_step(shard, step).destination_rank};
}

void add_returned_kv_gradient(const LocalAttentionShard *shard, int step, RingStepBuffers buffers) {
    scatter_add_rows(shard->device, shard->dkv, slice_send_rows(shard, step, buffers.recv_gradient),
                     get_send_indices(shard, step));
}

void attend_local_block_forward(const LocalAttentionShard *shard) {
    run_attention_forward(shard, 0, shard->kv);
}

void attend_local_block_backward(const LocalAttentionShard *shard, QueryHalf half) {
    Range rows = get_half_queries(shard->batch->plan, shard->plan_index, half);
    AttentionParams attention = make_attention_params(shard, 0, shard->kv);
    attention.q = slice_rows(attention.q, rows.first, rows.count);
    attention.key_ranges = slice_rows(attention.key_ranges, rows.first, rows.count);
    attention.host_key_ranges =
        slice_rows(get_host_arrays(shard).key_ranges, rows.first, rows.count).data;
    attention.tiles = slice_tensor(get_device_arrays(shard).half_tiles, HALF_COUNT, half);
    attention.tile_counts = get_ring_plan(shard)->half_tile_counts[half];
    run_attention_backward(shard, 0, attention, shard->dkv, rows);
}
