#include "parallel/comm/mpi_link.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/heartbeat.h"

#include <math.h>
#include <string.h>

void mpi_check(int status, const char *call) {
    if (status == MPI_SUCCESS)
        return;
    char reason[MPI_MAX_ERROR_STRING] = "unknown error";
    int length = 0;
    MPI_Error_string(status, reason, &length);
    raise_runtime_error("%.*s failed: %s", (int)strcspn(call, "("), call, reason);
}

/* MPI progresses only inside its calls, and MPI_Wait spins on a core that a kernel could use. So
 * poll, with sleeps that are a small fraction of the elapsed time. */
void mpi_wait_for_requests(MPI_Request *requests, int count) {
    for (double start_seconds = get_monotonic_seconds();;) {
        int is_done = 0;
        MPI_CHECK(MPI_Testall(count, requests, &is_done, MPI_STATUSES_IGNORE));
        if (is_done)
            break;
        double elapsed_seconds = get_monotonic_seconds() - start_seconds;
        if (elapsed_seconds > 30e-6)
            sleep_seconds(fmin(elapsed_seconds / 16, 1e-3));
    }
    record_heartbeat();
}
