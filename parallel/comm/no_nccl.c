/* The NCCL transport's entry points in a program that is linked without it. */
#include "parallel/comm/transport.h"

Transport *nccl_transport_open(World *, Device *, const ProcessGroup[AXIS_COUNT]) {
    raise_input_error(
        "this build has no NCCL: set parallel.transport to mpi, or build where NCCL is found");
}

char *get_nccl_version(void) { return nullptr; }
