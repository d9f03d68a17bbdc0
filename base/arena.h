/* A bump allocator over one block of device memory. With a null `block` it only counts bytes, so
 * the code that allocates a run's buffers also computes its memory use without a device. */
#pragma once

#include "base/tensor.h"

constexpr int ARENA_ALIGNMENT = 256;

typedef enum {
    MEMORY_WEIGHTS,
    MEMORY_GRADIENTS,
    MEMORY_OPTIMIZER,
    MEMORY_GATHERED,    /* FSDP's unsharded layers and their gradients */
    MEMORY_ACTIVATIONS, /* saved for the backward pass */
    MEMORY_SCRATCH,     /* one layer's temporaries and exchange buffers */
    MEMORY_LOGITS,
    MEMORY_BATCH,
    MEMORY_WORKSPACE, /* internal to the kernels */
    MEMORY_KIND_COUNT
} MemoryKind;

typedef struct {
    char *block; /* null: count only */
    int64_t capacity_bytes, used_bytes;
    int64_t bytes_by_kind[MEMORY_KIND_COUNT];
} Arena;

/* Returns a contiguous, uninitialized tensor of shape (rows, cols). */
Tensor arena_allocate_tensor(Arena *arena, MemoryKind kind, DType type, int64_t rows, int64_t cols);

const char *get_memory_kind_name(MemoryKind kind);
