#include "engine/rank_device.h"

#include "base/strings.h"
#include "engine/build_id.h"
#include "engine/cores.h"
#include "options/options.h"
#include "parallel/comm/consistency.h"

#include <inttypes.h>

static void check_same_build(World *world) {
    char *id = get_build_id(), *line = format_string("build id %s", id);
    check_rank_consistency(world, "builds of longship", line,
                           "Use the same executable on every node");
    free(line);
    free(id);
}

static void check_same_config(World *world, const Config *config) {
    char *lines = nullptr;
    for (const Option *option = OPTIONS; option->key; option++) {
        char *value = format_option_value(option, config);
        append_string(&lines, "%s=%s\n", option->key, value);
        free(value);
    }
    check_rank_consistency(world, "configs", lines,
                           "Use the same config files and overrides on every rank");
    free(lines);
}

static void check_same_device_kind(World *world, const Device *device) {
    double has_any_gpu = device->kind == DEVICE_CUDA;
    world_max(world, &has_any_gpu, 1);
    if (has_any_gpu > 0 && device->kind == DEVICE_CPU)
        raise_input_error("other ranks found a GPU, but rank %d selected the %s; make a GPU "
                          "visible to it, or set run.device to cpu",
                          world->rank, device->description);
}

Device *open_rank_device(World *world, const Config *config) {
    world->timeout_seconds = config->run.timeout;
    check_same_build(world);
    check_same_config(world, config);
    int available_count = compute_thread_count(world);
    int64_t requested_count = config->run.threads;
    Device *device = device_open((DeviceRequest){
        .kind = config->run.device,
        .thread_count = requested_count > 0 ? cast_to_int(requested_count) : available_count,
        .local_rank = world->local_rank,
        .local_rank_count = world->local_size,
        .deterministic = config->run.deterministic});
    check_same_device_kind(world, device);
    if (device->kind == DEVICE_CPU) {
        warn_if_cores_idle(world, requested_count);
        if (requested_count > available_count)
            warn("run.threads is %" PRId64 ", but a rank has %d dedicated core%s", requested_count,
                 available_count, available_count == 1 ? "" : "s");
    }
    return device;
}
