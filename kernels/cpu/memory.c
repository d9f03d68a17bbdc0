#include "kernels/cpu/memory.h"

#include "base/strings.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

constexpr int ALIGNMENT = 256;
constexpr int HUGE_PAGE_BYTES = 2 << 20;

/* The number after `label` at the start of a line, or -1 if the file has none. */
static int64_t read_number(const char *directory, const char *name, const char *label) {
    char *path = format_string("%s/%s", directory, name);
    FILE *file = fopen(path, "r");
    free(path);
    if (!file)
        return -1;
    int64_t number = -1;
    char line[256];
    while (number < 0 && fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *start = line + strlen(label), *end = nullptr;
        int64_t value = strtoll(start, &end, 10);
        number = end == start ? -1 : value;
    }
    fclose(file);
    return number;
}

/* The minimum free bytes under the limits of `group` and its ancestors. The page cache counts as
 * free, since the kernel evicts it under memory pressure. */
static int64_t get_hierarchy_free_bytes(const char *root, const char *group, const char *limit_file,
                                        const char *used_label) {
    char *directory = format_string("%s%s", root, group);
    int64_t free_bytes = INT64_MAX;
    for (char *end = strchr(directory, '\0'); end; end = strrchr(directory + strlen(root), '/')) {
        *end = '\0';
        int64_t limit = read_number(directory, limit_file, "");
        if (limit >= 0)
            free_bytes = min64(free_bytes,
                               limit - max64(0, read_number(directory, "memory.stat", used_label)));
    }
    free(directory);
    return max64(free_bytes, 0);
}

int64_t get_cgroup_free_bytes(const char *membership, const char *mount) {
    FILE *file = fopen(membership, "r");
    if (!file)
        return INT64_MAX;
    char *version1_root = format_string("%s/memory", mount);
    int64_t free_bytes = INT64_MAX;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) {
        *strchrnul(line, '\n') = '\0';
        const char *group = strchr(line, '/');
        if (group && strncmp(line, "0::", 3) == 0)
            free_bytes =
                min64(free_bytes, get_hierarchy_free_bytes(mount, group, "memory.max", "anon "));
        else if (group && strstr(line, ":memory:"))
            free_bytes =
                min64(free_bytes, get_hierarchy_free_bytes(version1_root, group,
                                                           "memory.limit_in_bytes", "total_rss "));
    }
    free(version1_root);
    fclose(file);
    return free_bytes;
}

int64_t cpu_get_free_bytes(Device *device) {
    const Cpu *cpu = device->state;
    int64_t kibibytes = read_number("/proc", "meminfo", "MemAvailable:");
    int64_t available =
        kibibytes >= 0 ? kibibytes * 1024 : sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE);
    int64_t allowed = get_cgroup_free_bytes("/proc/self/cgroup", "/sys/fs/cgroup");
    return min64(available, allowed) / cpu->local_rank_count;
}

void *cpu_allocate(Device *device, int64_t bytes) {
    (void)device;
    bool use_huge_pages = bytes >= HUGE_PAGE_BYTES;
    void *memory = nullptr;
    if (posix_memalign(&memory, use_huge_pages ? HUGE_PAGE_BYTES : ALIGNMENT, (size_t)bytes) != 0)
        return nullptr;
    /* A kernel without huge pages rejects this advice, and the memory remains usable. */
    if (use_huge_pages)
        (void)madvise(memory, (size_t)bytes, MADV_HUGEPAGE);
    return memory;
}

void cpu_release(Device *device, void *memory) {
    (void)device;
    free(memory);
}
