/* The device mesh: each rank's coordinates and process groups. Nothing here communicates. */
#pragma once

/* From the fastest-varying coordinate of a rank to the slowest: tp, cp, pp, dp. */
typedef struct {
    int tp, cp, pp, dp;
    int ulysses;     /* adjacent cp ranks that shard heads; divides cp */
    int replicas;    /* replicas of the sharded state; divides dp x cp */
    int ep;          /* adjacent ranks that shard the experts; divides dp x cp / replicas */
    int kv_replicas; /* adjacent tp ranks that replicate a KV head; divides tp */
} Mesh;

typedef struct {
    int tp, cp, pp, dp;
} Coordinates;

/* The kinds of process group. Each comment says what the ranks of one group do. */
typedef enum {
    AXIS_TENSOR,       /* shard a layer's weights */
    AXIS_KV,           /* replicate a KV head, and all-reduce its gradient */
    AXIS_ULYSSES,      /* convert between token shards and head shards */
    AXIS_CONTEXT,      /* exchange keys and values, by ring or all-gather */
    AXIS_PIPELINE,     /* send activations from stage to stage */
    AXIS_TIED,         /* all-reduce the tied embedding's gradient (first and last stage) */
    AXIS_SHARD,        /* shard one replica of the weights and optimizer state */
    AXIS_REPLICA,      /* replicate a shard, and all-reduce its gradient */
    AXIS_EXPERT,       /* store different experts, and dispatch tokens to each other */
    AXIS_EXPERT_SHARD, /* shard the same experts; a subset of AXIS_SHARD */
    AXIS_COUNT
} Axis;

typedef struct {
    Axis axis;
    int size, index;             /* this rank is ranks[index] */
    int *ranks;                  /* world ranks, ascending */
    struct Transport *transport; /* null until connected */
} ProcessGroup;

int mesh_count_ranks(Mesh mesh);
Coordinates mesh_get_coordinates(Mesh mesh, int rank);
int mesh_get_rank(Mesh mesh, Coordinates coordinates);

/* Returns the group of `rank` along `axis`, which may have size 1. */
ProcessGroup mesh_create_group(Mesh mesh, int rank, Axis axis);
void process_group_free(ProcessGroup *group);

const char *get_axis_name(Axis axis);
