/* rank_checks CHECK CONFIG [key=value ...] */
#include "tests/ranks/checks.h"

#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    void (*run)(Job);
} CHECKS[] = {{"messages", check_messages},
              {"collectives", check_collectives},
              {"huge", check_huge_transfers},
              {"ulysses", check_ulysses},
              {"lengths", check_lengths},
              {"chunks", check_chunks},
              {"norm", check_norm},
              {"copies", check_copies},
              {"heartbeat", check_heartbeat_prevents_timeout},
              {"frozen", check_frozen_parameters}};

Engine *start_engine(const Job *job) {
    Engine *engine =
        engine_plan(&job->config, job->device, job->world->rank, job->world->size, true);
    engine_start(engine, job->world, &job->config, (WeightSource){});
    return engine;
}

int main(int argc, char **argv) {
    REQUIRE(argc >= 3);
    Job job = {
        .world = world_open(),
        .device = device_open((DeviceRequest){
            .kind = DEVICE_CPU, .thread_count = 1, .local_rank_count = 1, .deterministic = true}),
        .config = config_load(argv[2], argv + 3, argc - 3)};
    job.world->timeout_seconds = job.config.run.timeout;
    for (int i = 0; i < COUNT_OF(CHECKS); i++) {
        if (strcmp(argv[1], CHECKS[i].name) != 0)
            continue;
        CHECKS[i].run(job);
        world_barrier(job.world);
        if (job.world->rank == 0)
            puts("passed");
    }
    config_free(&job.config);
    device_close(job.device);
    world_close(job.world);
    return 0;
}
