/* A group of NCCL calls queued on a stream, as synchronous MPI messages. A process's
 * groups run one at a time, in the order of their issue, whatever their communicators. */
#pragma once

#include <nccl.h>
#include <vector>

namespace emulator {

struct Member {
    int process; /* its rank in MPI_COMM_WORLD */
    int tag;     /* it receives this communicator's headers at this tag, and payloads at the next */
};

enum class CallKind { SEND, RECEIVE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE };

struct Call {
    CallKind kind;
    const void *input;
    void *output;
    size_t count; /* as the NCCL function takes it */
    ncclDataType_t type;
    int peer;
    ncclComm_t communicator;
    cudaStream_t stream;
};

/* The caller holds the lock. */
void queue_group(const std::vector<Call> &calls);

void check_mpi(int status);

} // namespace emulator

struct ncclComm {
    int rank;
    std::vector<emulator::Member> members;
    int pending_call_count = 0;
    ncclResult_t error = ncclSuccess;
};
