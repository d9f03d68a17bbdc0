#include "parallel/context/context_parallel.h"

static bool uses_ulysses(const ContextParallel *context) {
    return context->ulysses.group->size > 1;
}

static bool uses_all_gather(const ContextParallel *context) {
    return context->shape.method == CP_ALLGATHER && context->group->size > 1;
}

static int64_t get_local_head_count(const ContextParallel *context) {
    return get_ulysses_head_columns(context->shape.heads, context->ulysses.group->size);
}

static int64_t get_q_cols(const ContextParallel *context) {
    return get_local_head_count(context) * context->shape.head_dim;
}

static int64_t get_kv_cols(const ContextParallel *context) {
    return 2 * get_ulysses_head_columns(context->shape.kv_heads, context->ulysses.group->size) *
           context->shape.head_dim;
}

static HeadColumns make_qkv_columns(ContextParallelShape shape) {
    return (HeadColumns){{shape.heads, shape.kv_heads, shape.kv_heads}, shape.head_dim};
}

static HeadColumns make_query_columns(ContextParallelShape shape, int64_t width) {
    return (HeadColumns){{shape.heads}, width};
}

static void allocate_ulysses_buffers(Arena *arena, ContextParallel *context) {
    ContextParallelShape shape = context->shape;
    int64_t token_count = shape.batch.tokens,
            cols = (shape.heads + 2 * shape.kv_heads) * shape.head_dim;
    context->ulysses.packed = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, shape.batch.block,
                                                    context->accumulator.cols);
    context->dout = arena_allocate_tensor(arena, MEMORY_SCRATCH, shape.type, shape.batch.block,
                                          get_q_cols(context));
    context->token_qkv =
        arena_allocate_tensor(arena, MEMORY_SCRATCH, shape.type, token_count, cols);
    if (shape.is_training) {
        context->token_dqkv = arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, token_count, cols);
        context->token_softmax_delta =
            arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, token_count, shape.heads);
    }
}

ContextParallel context_parallel_allocate_buffers(Arena *arena, Device *device,
                                                  const ProcessGroup groups[AXIS_COUNT],
                                                  ContextParallelShape shape) {
    ContextParallel context = {.device = device,
                               .group = &groups[AXIS_CONTEXT],
                               .shape = shape,
                               .ulysses = {.device = device, .group = &groups[AXIS_ULYSSES]}};
    int64_t block = shape.batch.block;
    Tensor kv = make_tensor_view(nullptr, shape.type, block, get_kv_cols(&context));
    context.accumulator =
        arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, block, get_q_cols(&context) + kv.cols);
    context.softmax_delta =
        arena_allocate_tensor(arena, MEMORY_SCRATCH, FP32, block, get_local_head_count(&context));
    if (uses_all_gather(&context))
        context.all_gather =
            allgather_allocate_buffers(arena, context.group->size, kv, shape.is_training);
    else
        context.ring = ring_allocate_buffers(arena, context.group->size, kv, shape.is_training);
    if (uses_ulysses(&context))
        allocate_ulysses_buffers(arena, &context);
    return context;
}

SavedAttention get_saved_attention_shapes(const ContextParallel *context) {
    ContextParallelShape shape = context->shape;
    return (SavedAttention){
        .qkv = make_tensor_view(nullptr, shape.type, shape.batch.block, context->accumulator.cols),
        .lse = make_tensor_view(nullptr, FP32, shape.batch.block, get_local_head_count(context)),
        .out = make_tensor_view(nullptr, shape.type, shape.batch.tokens,
                                shape.heads * shape.head_dim)};
}

Tensor context_parallel_get_input(const ContextParallel *context, SavedAttention saved) {
    return uses_ulysses(context) ? context->token_qkv : saved.qkv;
}

static LocalAttentionShard make_local_shard(const ContextParallel *context, SavedAttention saved,
                                            const DeviceBatch *batch, int64_t window) {
    int plan_index = find_ring_plan(&batch->plan->shape, window);
    REQUIRE(plan_index >= 0);
    return (LocalAttentionShard){
        .device = context->device,
        .group = context->group,
        .batch = batch,
        .plan_index = plan_index,
        .head_dim = context->shape.head_dim,
        .scale = context->shape.scale,
        .q = slice_columns(saved.qkv, 0, get_q_cols(context)),
        .kv = slice_columns(saved.qkv, get_q_cols(context), get_kv_cols(context)),
        .lse = saved.lse};
}

void context_parallel_attention_forward(const ContextParallel *context, SavedAttention saved,
                                        const DeviceBatch *batch, int64_t window) {
    ContextParallelShape shape = context->shape;
    if (uses_ulysses(context))
        ulysses_to_heads(&context->ulysses, saved.qkv, context->token_qkv, make_qkv_columns(shape));

    Tensor out = uses_ulysses(context) ? context->dout : saved.out;
    LocalAttentionShard shard = make_local_shard(context, saved, batch, window);
    shard.out = out;
    shard.partial =
        out.type == FP32 ? out : reinterpret_tensor(context->accumulator, FP32, out.rows, out.cols);
    if (uses_all_gather(context))
        allgather_forward(&context->all_gather, &shard);
    else
        ring_forward(&context->ring, &shard);

    if (uses_ulysses(context))
        ulysses_to_tokens(&context->ulysses, saved.out, out,
                          make_query_columns(shape, shape.head_dim));
}

Tensor context_parallel_attention_backward(const ContextParallel *context, SavedAttention saved,
                                           const DeviceBatch *batch, int64_t window, Tensor dout) {
    ContextParallelShape shape = context->shape;
    LocalAttentionShard shard = make_local_shard(context, saved, batch, window);
    shard.dout = uses_ulysses(context) ? context->dout : dout;
    shard.softmax_delta = context->softmax_delta;
    shard.dq = slice_columns(context->accumulator, 0, get_q_cols(context));
    shard.dkv = slice_columns(context->accumulator, get_q_cols(context), get_kv_cols(context));

    compute_rowwise_dot(context->device,
                        uses_ulysses(context) ? context->token_softmax_delta : shard.softmax_delta,
                        dout, saved.out);
    if (uses_ulysses(context)) {
        ulysses_to_heads(&context->ulysses, shard.dout, dout,
                         make_query_columns(shape, shape.head_dim));
        ulysses_to_heads(&context->ulysses, shard.softmax_delta, context->token_softmax_delta,
                         make_query_columns(shape, 1));
    }

    fill_tensor(context->device, context->accumulator, 0);
    if (uses_all_gather(context))
        allgather_backward(&context->all_gather, &shard);
    else
        ring_backward(&context->ring, &shard);

    if (!uses_ulysses(context))
        return context->accumulator;
    ulysses_to_tokens(&context->ulysses, context->token_dqkv, context->accumulator,
                      make_qkv_columns(shape));
    return context->token_dqkv;
}
