#include "base/heap.h"
#include "base/integers.h"
#include "parallel/comm/mesh.h"
#include "tests/unit/testing.h"

/* Returns an id that is equal for exactly the ranks of one group, derived independently of
 * mesh.c. */
static int64_t get_group_id(Mesh mesh, int rank, Axis axis) {
    int64_t tp = rank % mesh.tp, cp = rank / mesh.tp % mesh.cp;
    int64_t pp = rank / mesh.tp / mesh.cp % mesh.pp, dp = rank / mesh.tp / mesh.cp / mesh.pp;
    int64_t dp_cp_index = dp * mesh.cp + cp, shard_count = mesh.dp * mesh.cp / mesh.replicas;
    switch (axis) {
    case AXIS_TENSOR:
        tp = 0;
        break;
    case AXIS_KV:
        tp /= mesh.kv_replicas;
        break;
    case AXIS_ULYSSES:
        dp_cp_index /= mesh.ulysses;
        break;
    case AXIS_CONTEXT:
        dp_cp_index = dp * mesh.cp + cp % mesh.ulysses;
        break;
    case AXIS_PIPELINE:
        pp = 0;
        break;
    case AXIS_TIED:
        pp = pp == mesh.pp - 1 ? 0 : pp;
        break;
    case AXIS_SHARD:
        dp_cp_index /= shard_count;
        break;
    case AXIS_EXPERT:
        dp_cp_index /= mesh.ep;
        break;
    case AXIS_EXPERT_SHARD:
        dp_cp_index = dp_cp_index / shard_count * shard_count + dp_cp_index % mesh.ep;
        break;
    default:
        dp_cp_index %= shard_count;
    }
    return (dp_cp_index * mesh.pp + pp) * mesh.tp + tp;
}

static void check_every_rank(Mesh mesh) {
    int rank_count = mesh_count_ranks(mesh);
    for (int axis = 0; axis < AXIS_COUNT; axis++) {
        int *group_sizes = NEW(int, rank_count);
        for (int rank = 0; rank < rank_count; rank++)
            group_sizes[get_group_id(mesh, rank, (Axis)axis)]++;
        for (int rank = 0; rank < rank_count; rank++) {
            ProcessGroup group = mesh_create_group(mesh, rank, (Axis)axis);
            int64_t group_id = get_group_id(mesh, rank, (Axis)axis);
            bool is_correct =
                group.size == group_sizes[group_id] && group.ranks[group.index] == rank;
            for (int i = 0; i < group.size; i++)
                is_correct = is_correct &&
                             get_group_id(mesh, group.ranks[i], (Axis)axis) == group_id &&
                             (i == 0 || group.ranks[i] > group.ranks[i - 1]);
            assert_true(is_correct);
            process_group_free(&group);
        }
        free(group_sizes);
    }
}

TEST(groups_are_correct_for_llama_3_on_16384_ranks) {
    Mesh mesh = {.tp = 8,
                 .cp = 16,
                 .pp = 16,
                 .dp = 8,
                 .ulysses = 1,
                 .replicas = 1,
                 .ep = 1,
                 .kv_replicas = 1};
    assert_int_equal(mesh_count_ranks(mesh), 16384);
    check_every_rank(mesh);
    mesh.ulysses = 4, mesh.replicas = 4, mesh.ep = 8, mesh.kv_replicas = 2;
    check_every_rank(mesh);
}

TEST(groups_are_correct_when_replicas_split_context_groups) {
    check_every_rank((Mesh){.tp = 6,
                            .cp = 6,
                            .pp = 3,
                            .dp = 2,
                            .ulysses = 2,
                            .replicas = 3,
                            .ep = 2,
                            .kv_replicas = 3});
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(groups_are_correct_for_llama_3_on_16384_ranks),
        cmocka_unit_test(groups_are_correct_when_replicas_split_context_groups)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
