/* Wraps dispatcher_plan_rounds and simulate_routing in a copy of the executable, so that `plan` can
 * replay the routing counts of a run's first step. `train` appends each rank's counts to a file in
 * the directory RECORD_ROUTING, and `plan` reads them in order from the directory
 * REPLAY_ROUTING. */
#include "base/strings.h"
#include "planner/simulated_rank.h"

#include <stdio.h>

static FILE *open_record(const char *directory, const TokenDispatcher *dispatcher,
                         const char *mode) {
    char *path =
        format_string("%s/rank-%d", directory, dispatcher->group->ranks[dispatcher->group->index]);
    FILE *file = fopen(path, mode);
    REQUIRE(file);
    free(path);
    return file;
}

static size_t get_record_bytes(const TokenDispatcher *dispatcher) {
    return (size_t)(dispatcher->group->size * (dispatcher->expert_count + 1)) * sizeof(int32_t);
}

/* The linker sets these names. NOLINTBEGIN(bugprone-reserved-identifier) */
void __real_dispatcher_plan_rounds(TokenDispatcher *dispatcher, Tensor offsets);

void __wrap_dispatcher_plan_rounds(TokenDispatcher *dispatcher, Tensor offsets) {
    __real_dispatcher_plan_rounds(dispatcher, offsets);
    const char *directory = getenv("RECORD_ROUTING");
    if (!directory)
        return;
    FILE *file = open_record(directory, dispatcher, "ab");
    REQUIRE(fwrite(dispatcher->offsets, get_record_bytes(dispatcher), 1, file) == 1 &&
            fclose(file) == 0);
}

void __wrap_simulate_routing(const SimulatedRank *simulated_rank, int32_t *offsets) {
    const TokenDispatcher *dispatcher = &simulated_rank->engine->model->workspace.dispatcher;
    FILE *file = open_record(getenv("REPLAY_ROUTING"), dispatcher, "rb");
    REQUIRE(fseek(file, simulated_rank->routing_count * (long)get_record_bytes(dispatcher),
                  SEEK_SET) == 0);
    REQUIRE(fread(offsets, get_record_bytes(dispatcher), 1, file) == 1 && fclose(file) == 0);
}
/* NOLINTEND(bugprone-reserved-identifier) */
