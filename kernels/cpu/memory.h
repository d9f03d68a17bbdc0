/* The host's memory, as the CPU device's. */
#pragma once

#include "kernels/cpu/cpu.h"

/* The free memory of the node or the job's cgroup, divided by the node's rank count. */
int64_t cpu_get_free_bytes(Device *device);

void *cpu_allocate(Device *device, int64_t bytes);
void cpu_release(Device *device, void *memory);

/* The free bytes under a process's tightest cgroup v1 or v2 memory limit, or INT64_MAX.
 * `membership` is its cgroup file in /proc, and `mount` is the cgroup mount point. */
int64_t get_cgroup_free_bytes(const char *membership, const char *mount);
