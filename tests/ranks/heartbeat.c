#include "base/heartbeat.h"
#include "base/clock.h"
#include "tests/ranks/checks.h"

/* The last rank records heartbeats for several timeout periods, while the others wait for it. */
void check_heartbeat_prevents_timeout(Job job) {
    constexpr int TIMEOUT_SECONDS = 2;
    constexpr int PERIOD_COUNT = 3;
    constexpr int HEARTBEAT_COUNT = 60;
    World *world = job.world;
    world_barrier(world);
    world->timeout_seconds = TIMEOUT_SECONDS;
    for (int i = 0; world->rank == world->size - 1 && i < HEARTBEAT_COUNT; i++) {
        sleep_seconds((double)TIMEOUT_SECONDS * PERIOD_COUNT / HEARTBEAT_COUNT);
        record_heartbeat();
    }
    world_barrier(world);
    world->timeout_seconds = job.config.run.timeout;
}
