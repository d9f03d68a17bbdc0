#include "base/arena.h"

#include <inttypes.h>
#include <stdckdint.h>

constexpr int64_t MAX_ARENA_BYTES = INT64_C(1) << 62;

Tensor arena_allocate_tensor(Arena *arena, MemoryKind kind, DType type, int64_t rows,
                             int64_t cols) {
    REQUIRE(rows >= 0 && cols >= 0);
    int64_t element_count = 0;
    if (ckd_mul(&element_count, rows, cols) ||
        element_count > (MAX_ARENA_BYTES - arena->used_bytes) / get_dtype_bytes(FP64))
        raise_input_error("a tensor of %" PRId64 " x %" PRId64 " exceeds the addressable memory",
                          rows, cols);
    Tensor tensor = make_tensor_view(arena->block ? arena->block + arena->used_bytes : nullptr,
                                     type, rows, cols);
    int64_t bytes = round_up(get_tensor_bytes(tensor), ARENA_ALIGNMENT);
    arena->used_bytes += bytes;
    arena->bytes_by_kind[kind] += bytes;
    REQUIRE(!arena->block || arena->used_bytes <= arena->capacity_bytes);
    return tensor;
}

const char *get_memory_kind_name(MemoryKind kind) {
    static const char *const names[MEMORY_KIND_COUNT] = {"weights",  "gradients",   "optimizer",
                                                         "gathered", "activations", "scratch",
                                                         "logits",   "batch",       "workspace"};
    return names[kind];
}
