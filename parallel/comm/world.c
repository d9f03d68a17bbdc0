/* Initializes and finalizes MPI, and aborts the job after an input or runtime error. */
#include "base/clock.h"
#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/integers.h"
#include "base/strings.h"
#include "parallel/comm/mpi_link.h"
#include "parallel/comm/watchdog.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* MPI is initialized before run.timeout is read, so it has its own timeout. */
constexpr int INIT_TIMEOUT_SECONDS = 1800;
constexpr int RANK_0_TIMEOUT_SECONDS = 10;
constexpr int ABORT_TIMEOUT_SECONDS = 5;

/* Several ranks may raise the same input error, so each sends it to rank 0, which prints the
 * first. */
static void abort_job(void *context, int status, const char *message) {
    World *world = context;
    while (atomic_flag_test_and_set(&world->link->is_ending))
        sleep_seconds(1); /* another thread is aborting, and has set a deadline */
    bool is_stalled = world->watchdog.is_stalled,
         should_forward = status == EXIT_INPUT_ERROR && world->rank != 0;
    /* Any MPI call can hang after a network failure, including MPI_Abort. */
    if (!is_stalled)
        watchdog_set_deadline(ABORT_TIMEOUT_SECONDS +
                              (should_forward ? RANK_0_TIMEOUT_SECONDS : 0));
    if (should_forward &&
        MPI_Send(message, cast_to_int((int64_t)strnlen(message, INPUT_ERROR_BYTES)), MPI_CHAR, 0,
                 TAG_INPUT_ERROR, world->link->messages) == MPI_SUCCESS)
        for (int second = 0; second < RANK_0_TIMEOUT_SECONDS && !world->watchdog.is_stalled;
             second++)
            sleep_seconds(1);
    fprintf(stderr, "longship: %s\n", message);
    if (is_stalled)
        sleep_seconds(STALL_GRACE_SECONDS);
    MPI_Abort(MPI_COMM_WORLD, status);
    _exit(status);
}

static bool has_launcher(void) {
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK");
}

/* Otherwise every task would train alone and write to the same run.dir. mpirun may itself run under
 * srun, so its task count takes precedence. */
static void reject_unconnected_tasks(int world_size) {
    const char *task_count = getenv("OMPI_COMM_WORLD_SIZE");
    task_count = task_count ? task_count : getenv("PMI_SIZE");
    task_count = task_count ? task_count : getenv("SLURM_STEP_NUM_TASKS");
    if (world_size == 1 && task_count && strtol(task_count, nullptr, 10) > 1)
        raise_input_error(
            "the launcher started %s tasks that MPI cannot join: use srun --mpi=pmix, or the "
            "mpirun of the library that `longship --version` names",
            task_count);
}

static void initialize_mpi(World *world) {
    WorldLink *link = world->link = NEW(WorldLink, 1);
    world->timeout_seconds = INIT_TIMEOUT_SECONDS;
    world->watchdog.collective = "MPI to start";
    int thread_level = 0;
    MPI_CHECK(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_level));
    if (thread_level < MPI_THREAD_MULTIPLE)
        raise_runtime_error("this MPI library lacks MPI_THREAD_MULTIPLE");
    MPI_CHECK(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    MPI_CHECK(MPI_Comm_rank(MPI_COMM_WORLD, &world->rank));
    MPI_CHECK(MPI_Comm_size(MPI_COMM_WORLD, &world->size));
    MPI_CHECK(MPI_Comm_dup(MPI_COMM_WORLD, &link->collectives));
    MPI_CHECK(MPI_Comm_dup(MPI_COMM_WORLD, &link->transfers));
    MPI_CHECK(MPI_Comm_dup(MPI_COMM_WORLD, &link->messages));

    MPI_Comm node_comm = MPI_COMM_NULL;
    MPI_CHECK(
        MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node_comm));
    MPI_CHECK(MPI_Comm_rank(node_comm, &world->local_rank));
    MPI_CHECK(MPI_Comm_size(node_comm, &world->local_size));
    MPI_CHECK(MPI_Comm_free(&node_comm));

    world->watchdog.collective = nullptr;
    world->timeout_seconds = INFINITY;
    record_heartbeat();

    error_set_job(world->rank, abort_job, world);
    if (pthread_create(&link->control_thread, nullptr, run_control_thread, world) != 0)
        raise_runtime_error("cannot start the control thread");
}

World *world_open(void) {
    World *world = NEW(World, 1);
    world->size = world->local_size = 1;
    world->timeout_seconds = INFINITY;
    watchdog_start(world);
    if (has_launcher())
        initialize_mpi(world);
    reject_unconnected_tasks(world->size);
    return world;
}

void world_close(World *world) {
    /* mpirun kills every rank once one exits non-zero. */
    fflush(nullptr);
    world_barrier(world);
    WorldLink *link = world->link;
    if (link) {
        world->watchdog.collective = "MPI to close";
        link->is_closing = true;
        REQUIRE(pthread_join(link->control_thread, nullptr) == 0);
        error_set_job(world->rank, nullptr, nullptr);
        MPI_CHECK(MPI_Comm_free(&link->collectives));
        MPI_CHECK(MPI_Comm_free(&link->transfers));
        MPI_CHECK(MPI_Comm_free(&link->messages));
        MPI_CHECK(MPI_Finalize());
        world->watchdog.collective = nullptr;
    }
    world->link = nullptr; /* the watchdog still reads `world` */
    free(link);
}

char *get_mpi_version(void) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int length = 0;
    MPI_CHECK(MPI_Get_library_version(version, &length));
    return format_string("%.*s", (int)strcspn(version, ",\n"), version);
}
