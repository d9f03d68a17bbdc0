#include "engine/cores.h"

#include "base/heap.h"
#include "base/integers.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    char host[64];
    cpu_set_t cores;
} Affinity;

static cpu_set_t get_affinity(pid_t pid) {
    cpu_set_t cores;
    /* This fails on a machine with more cores than the set holds. */
    if (sched_getaffinity(pid, sizeof cores, &cores) != 0)
        memset(&cores, 0xff, sizeof cores);
    return cores;
}

/* Returns the cgroup's CPU quota in cores. A container's quota can be below its visible cores. */
static int64_t read_cpu_quota(void) {
    char line[64] = "";
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "r");
    if (file) {
        if (!fgets(line, sizeof line, file))
            line[0] = 0;
        fclose(file);
    }
    char *rest = nullptr;
    int64_t quota = strtoll(line, &rest, 10), period = strtoll(rest, nullptr, 10);
    return quota > 0 && period > 0 ? ceil_div(quota, period) : INT_MAX;
}

int compute_thread_count(World *world) {
    Affinity local = {.cores = get_affinity(0)}, *affinities = NEW(Affinity, world->size);
    if (gethostname(local.host, sizeof local.host - 1) != 0)
        local.host[0] = 0;
    world_all_gather(world, affinities, &local, sizeof local);
    int64_t sharing_rank_count = 0;
    for (int rank = 0; rank < world->size; rank++) {
        cpu_set_t shared_cores;
        CPU_AND(&shared_cores, &local.cores, &affinities[rank].cores);
        sharing_rank_count +=
            strcmp(local.host, affinities[rank].host) == 0 && CPU_COUNT(&shared_cores) > 0;
    }
    free(affinities);
    int64_t core_count =
        CPU_COUNT(&local.cores) / max64(1, min64(sharing_rank_count, world->local_size));
    return cast_to_int(max64(1, min64(core_count, read_cpu_quota() / world->local_size)));
}

void warn_if_cores_idle(const World *world, int64_t requested_count) {
    cpu_set_t local_cores = get_affinity(0), launcher_cores = get_affinity(getppid());
    int pinned_count = CPU_COUNT(&local_cores), available_count = CPU_COUNT(&launcher_cores);
    bool has_idle_cores = requested_count == 0
                              ? pinned_count * world->local_size < available_count
                              : pinned_count < min64(requested_count, available_count);
    if (world->link && has_idle_cores)
        warn(
            "the launcher pinned each rank to %d of %d cores; to use them all, pass --bind-to none "
            "to mpirun, or --cpus-per-task to srun",
            pinned_count, available_count);
}
