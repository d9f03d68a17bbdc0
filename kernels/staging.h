/* The staging buffers of cuDNN's attention. The blocks of a VarlenBatch are packed into them, so
 * cuDNN sees one layout for any mesh and documents, and all its plans can be built and checked at
 * start-up. Pure. */
#pragma once

#include "kernels/gpu.h"

typedef enum {
    /* These have a row for each query or key, and STAGING_PADDING_ROWS more. */
    STAGED_Q,
    STAGED_K,
    STAGED_V,
    STAGED_OUT,
    STAGED_LSE,
    STAGED_DOUT,
    STAGED_DQ,
    STAGED_DK,
    STAGED_DV,
    STAGED_SOFTMAX_DELTA, /* this and the next three are cuDNN's temporaries */
    STAGED_DQ_ACCUMULATOR,
    STAGED_DK_PER_HEAD, /* for each query head */
    STAGED_DV_PER_HEAD,
    /* int32: each slot's length, and in elements where each slot starts and the last ends. */
    STAGED_QUERY_COUNTS,
    STAGED_KEY_COUNTS,
    STAGED_Q_OFFSETS,
    STAGED_KV_OFFSETS,
    STAGED_LSE_OFFSETS,
    STAGED_WORKSPACE,
    STAGED_TENSOR_COUNT
} StagedTensor;

/* cuDNN's last tile may read past the last block, where the values must be finite. */
constexpr int STAGING_PADDING_ROWS = 256;

constexpr int MAX_STAGING_BYTES = 768 << 20;

typedef struct {
    int64_t rows;                      /* a batch's capacity in queries, and in keys */
    int64_t heads, kv_heads, head_dim; /* of a batch, which may cover only some of a rank's heads */
    Tensor tensors[STAGED_TENSOR_COUNT];
    int64_t bytes;
} Staging;

/* Why cuDNN does not support `shape` on any GPU, or null. */
const char *get_staging_unsupported_reason(AttentionShape shape);

/* Selects the largest batch that fits in MAX_STAGING_BYTES, and allocates its tensors in `memory`.
 * If that is null, it only counts the bytes. */
Staging staging_allocate_buffers(AttentionShape shape, void *memory);
