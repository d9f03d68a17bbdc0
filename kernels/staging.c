#include "kernels/staging.h"

#include "base/arena.h"
#include "kernels/mask_blocks.h"

/* Longer blocks spend a smaller fraction of their time on copies. So a batch that does not fit gets
 * fewer heads before it gets fewer rows. */
constexpr int MAX_ROWS = 32768;
constexpr int ROW_MULTIPLE = 64;

/* The workspace that a plan may request in addition to its tensors. */
constexpr int WORKSPACE_BYTES = 1 << 20;

const char *get_staging_unsupported_reason(AttentionShape shape) {
    if (shape.type != BF16)
        return "cuDNN's has no fp32";
    /* With other head sizes, its backward pass needs memory for max_length in every slot. */
    if (shape.head_dim % 16 != 0 || shape.head_dim > 128)
        return "cuDNN's needs a head size that is a multiple of 16, up to 128";
    return nullptr;
}

static Staging allocate_buffers(Staging staging, void *memory) {
    int64_t rows = staging.rows + STAGING_PADDING_ROWS, heads = staging.heads;
    int64_t q_cols = heads * staging.head_dim, kv_cols = staging.kv_heads * staging.head_dim;
    int64_t per_head_cols = heads > staging.kv_heads ? q_cols : 0;
    const Tensor shapes[STAGED_TENSOR_COUNT] = {
        [STAGED_Q] = make_tensor_view(nullptr, BF16, rows, q_cols),
        [STAGED_K] = make_tensor_view(nullptr, BF16, rows, kv_cols),
        [STAGED_V] = make_tensor_view(nullptr, BF16, rows, kv_cols),
        [STAGED_OUT] = make_tensor_view(nullptr, BF16, rows, q_cols),
        [STAGED_LSE] = make_tensor_view(nullptr, FP32, rows, heads),
        [STAGED_DOUT] = make_tensor_view(nullptr, BF16, rows, q_cols),
        [STAGED_DQ] = make_tensor_view(nullptr, BF16, rows, q_cols),
        [STAGED_DK] = make_tensor_view(nullptr, BF16, rows, kv_cols),
        [STAGED_DV] = make_tensor_view(nullptr, BF16, rows, kv_cols),
        [STAGED_SOFTMAX_DELTA] = make_tensor_view(nullptr, FP32, rows, heads),
        [STAGED_DQ_ACCUMULATOR] = make_tensor_view(nullptr, FP32, rows, q_cols),
        /* The graph calls these bf16, but NVIDIA's own front end sizes them for fp32. */
        [STAGED_DK_PER_HEAD] = make_tensor_view(nullptr, FP32, rows, per_head_cols),
        [STAGED_DV_PER_HEAD] = make_tensor_view(nullptr, FP32, rows, per_head_cols),
        [STAGED_QUERY_COUNTS] = make_tensor_view(nullptr, INT32, MAX_MASK_BLOCKS, 1),
        [STAGED_KEY_COUNTS] = make_tensor_view(nullptr, INT32, MAX_MASK_BLOCKS, 1),
        [STAGED_Q_OFFSETS] = make_tensor_view(nullptr, INT32, MAX_MASK_BLOCKS + 1, 1),
        [STAGED_KV_OFFSETS] = make_tensor_view(nullptr, INT32, MAX_MASK_BLOCKS + 1, 1),
        [STAGED_LSE_OFFSETS] = make_tensor_view(nullptr, INT32, MAX_MASK_BLOCKS + 1, 1),
        [STAGED_WORKSPACE] = make_tensor_view(nullptr, INT32, WORKSPACE_BYTES / 4, 1),
    };
    Arena arena = {.block = memory, .capacity_bytes = MAX_STAGING_BYTES};
    for (int i = 0; i < STAGED_TENSOR_COUNT; i++)
        staging.tensors[i] = arena_allocate_tensor(&arena, MEMORY_WORKSPACE, shapes[i].type,
                                                   shapes[i].rows, shapes[i].cols);
    staging.bytes = arena.used_bytes;
    return staging;
}

static bool is_within_limit(Staging staging) {
    return allocate_buffers(staging, nullptr).bytes <= MAX_STAGING_BYTES;
}

Staging staging_allocate_buffers(AttentionShape shape, void *memory) {
    Staging staging = {.rows = min64(round_up(shape.tokens, ROW_MULTIPLE), MAX_ROWS),
                       .heads = shape.heads,
                       .kv_heads = shape.kv_heads,
                       .head_dim = shape.head_dim};
    while (staging.kv_heads > 1 &&
           (shape.kv_heads % staging.kv_heads != 0 || !is_within_limit(staging))) {
        staging.kv_heads--;
        staging.heads -= shape.heads / shape.kv_heads;
    }
    while (staging.rows > ROW_MULTIPLE && !is_within_limit(staging))
        staging.rows = round_up(staging.rows / 2, ROW_MULTIPLE);
    return allocate_buffers(staging, memory);
}
