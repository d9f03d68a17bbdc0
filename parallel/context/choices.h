/* The parallelism strategies that a config selects. */
#pragma once

typedef enum { SHARD_FULL, SHARD_OPTIMIZER } Sharding;
typedef enum { CP_RING, CP_ALLGATHER, CP_ULYSSES } ContextParallelMethod;
typedef enum {
    LAYOUT_AUTO,
    LAYOUT_CONTIGUOUS,
    LAYOUT_ZIGZAG,
    LAYOUT_STRIPED,
    LAYOUT_BALANCED
} LayoutKind;
