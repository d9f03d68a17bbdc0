#include "parallel/comm/mesh.h"

#include "base/heap.h"

int mesh_count_ranks(Mesh mesh) { return mesh.tp * mesh.cp * mesh.pp * mesh.dp; }

Coordinates mesh_get_coordinates(Mesh mesh, int rank) {
    return (Coordinates){.tp = rank % mesh.tp,
                         .cp = rank / mesh.tp % mesh.cp,
                         .pp = rank / (mesh.tp * mesh.cp) % mesh.pp,
                         .dp = rank / (mesh.tp * mesh.cp * mesh.pp)};
}

int mesh_get_rank(Mesh mesh, Coordinates coordinates) {
    return coordinates.tp +
           mesh.tp * (coordinates.cp + mesh.cp * (coordinates.pp + mesh.pp * coordinates.dp));
}

/* Every group is `size` ranks at intervals of `stride` along one dimension of the mesh. */
typedef struct {
    enum { ALONG_TP, ALONG_PP, ALONG_DP_CP } dimension;
    int size, stride;
} GroupLayout;

static GroupLayout get_group_layout(Mesh mesh, Coordinates coordinates, Axis axis) {
    int shard_count = mesh.dp * mesh.cp / mesh.replicas;
    bool is_tied = mesh.pp > 1 && (coordinates.pp == 0 || coordinates.pp == mesh.pp - 1);
    const GroupLayout layouts[AXIS_COUNT] = {
        [AXIS_TENSOR] = {ALONG_TP, mesh.tp, 1},
        [AXIS_KV] = {ALONG_TP, mesh.kv_replicas, 1},
        [AXIS_ULYSSES] = {ALONG_DP_CP, mesh.ulysses, 1},
        [AXIS_CONTEXT] = {ALONG_DP_CP, mesh.cp / mesh.ulysses, mesh.ulysses},
        [AXIS_PIPELINE] = {ALONG_PP, mesh.pp, 1},
        [AXIS_TIED] = {ALONG_PP, is_tied ? 2 : 1, is_tied ? mesh.pp - 1 : 1},
        [AXIS_SHARD] = {ALONG_DP_CP, shard_count, 1},
        [AXIS_REPLICA] = {ALONG_DP_CP, mesh.replicas, shard_count},
        [AXIS_EXPERT] = {ALONG_DP_CP, mesh.ep, 1},
        [AXIS_EXPERT_SHARD] = {ALONG_DP_CP, shard_count / mesh.ep, mesh.ep},
    };
    return layouts[axis];
}

ProcessGroup mesh_create_group(Mesh mesh, int rank, Axis axis) {
    Coordinates coordinates = mesh_get_coordinates(mesh, rank);
    GroupLayout layout = get_group_layout(mesh, coordinates, axis);
    int dp_cp_index = coordinates.dp * mesh.cp + coordinates.cp;
    int *coordinate = layout.dimension == ALONG_TP   ? &coordinates.tp
                      : layout.dimension == ALONG_PP ? &coordinates.pp
                                                     : &dp_cp_index;
    ProcessGroup group = {.axis = axis,
                          .size = layout.size,
                          .index = *coordinate / layout.stride % layout.size,
                          .ranks = NEW(int, layout.size)};
    *coordinate -= group.index * layout.stride;
    for (int member = 0; member < group.size; member++, *coordinate += layout.stride) {
        coordinates.dp = dp_cp_index / mesh.cp;
        coordinates.cp = dp_cp_index % mesh.cp;
        group.ranks[member] = mesh_get_rank(mesh, coordinates);
    }
    return group;
}

void process_group_free(ProcessGroup *group) { free(group->ranks); }

const char *get_axis_name(Axis axis) {
    static const char *const names[AXIS_COUNT] = {"tensor",   "kv",          "ulysses", "context",
                                                  "pipeline", "tied",        "shard",   "replica",
                                                  "expert",   "expert_shard"};
    return names[axis];
}
