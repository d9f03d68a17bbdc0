/* NCCL's functions, between the processes of an MPI job on one node. Its messages use
 * MPI_COMM_WORLD, at tags from FIRST_TAG. */
#include "tests/emulator/nccl_group.h"
#include "tests/emulator/report.h"
#include "tests/emulator/runtime.h"
#include "tests/emulator/settings.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mpi.h>
#include <random>
#include <string_view>
#include <thread>
#include <utility>

using namespace emulator;
using namespace std::chrono_literals;

namespace {

constexpr int FIRST_TAG = 20000;

/* A joining process sends this to every other process, since the members are not yet known. */
struct Announcement {
    uint64_t id;
    int rank, size;
    int gpu;
    size_t host_hash; /* of NCCL_HOSTID */
    Member member;
};

auto &announcements_by_id = *new std::map<uint64_t, std::vector<Announcement>>;
int communicator_count;
thread_local int group_depth;
thread_local std::vector<Call> group_calls;

void broadcast_announcement(Announcement local) {
    int initialized, threading = MPI_THREAD_SINGLE, process_count;
    check_mpi(MPI_Initialized(&initialized));
    if (initialized)
        check_mpi(MPI_Query_thread(&threading));
    if (threading != MPI_THREAD_MULTIPLE)
        report_fatal_error("the NCCL mock needs MPI, with MPI_THREAD_MULTIPLE");
    check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &local.member.process));
    check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &process_count));
    local.member.tag = FIRST_TAG + 2 * ++communicator_count;
    announcements_by_id[local.id].push_back(local);
    for (int process = 0; process < process_count; process++)
        if (process != local.member.process)
            check_mpi(MPI_Send(&local, sizeof local, MPI_BYTE, process, FIRST_TAG, MPI_COMM_WORLD));
}

bool receive_announcement() {
    int has_message;
    check_mpi(
        MPI_Iprobe(MPI_ANY_SOURCE, FIRST_TAG, MPI_COMM_WORLD, &has_message, MPI_STATUS_IGNORE));
    if (!has_message)
        return false;
    Announcement received;
    check_mpi(MPI_Recv(&received, sizeof received, MPI_BYTE, MPI_ANY_SOURCE, FIRST_TAG,
                       MPI_COMM_WORLD, MPI_STATUS_IGNORE));
    announcements_by_id[received.id].push_back(received);
    return true;
}

/* Every member's announcement, by rank. */
std::vector<Announcement> gather_announcements(Lock &lock, const Announcement &local) {
    broadcast_announcement(local);
    std::vector<Announcement> &announcements = announcements_by_id[local.id];
    for (double deadline = MPI_Wtime() + get_settings().nccl_timeout_seconds;
         std::cmp_less(announcements.size(), local.size);) {
        if (receive_announcement())
            continue;
        if (MPI_Wtime() > deadline)
            report_fatal_error("mismatched NCCL calls: only %zu of %d ranks have joined",
                               announcements.size(), local.size);
        lock.unlock();
        std::this_thread::sleep_for(1ms);
        lock.lock();
    }
    std::sort(announcements.begin(), announcements.end(),
              [](auto &a, auto &b) { return a.rank < b.rank; });
    for (size_t i = 0; i < announcements.size(); i++)
        if (std::cmp_not_equal(announcements[i].rank, i) || announcements[i].size != local.size)
            report_fatal_error(
                "mismatched NCCL calls: a communicator's ranks disagree on their ranks or count");
    return announcements;
}

ncclResult_t issue_call(const Call &call, ncclRedOp_t reduction = ncclSum) {
    bool is_reduction = call.kind == CallKind::REDUCE_SCATTER || call.kind == CallKind::ALL_REDUCE;
    if (is_reduction && (reduction != ncclSum || call.type != ncclFloat32))
        report_fatal_error("NCCL reductions other than sums of float are not modelled");
    if (!call.communicator || call.peer < 0 ||
        std::cmp_greater_equal(call.peer, call.communicator->members.size()))
        return reject_call(ncclInvalidArgument, "no communicator, or a peer that is not in it");
    ncclGroupStart();
    group_calls.push_back(call);
    return ncclGroupEnd();
}

} // namespace

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclSuccess        ? "no error"
           : result == ncclRemoteError  ? "remote process exited or there was a network error"
           : result == ncclInvalidUsage ? "invalid usage"
                                        : "invalid argument";
}

const char *ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    std::random_device random;
    std::generate_n(id->internal, sizeof(uint64_t), [&] { return static_cast<char>(random()); });
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *communicator, int size, ncclUniqueId id, int rank) {
    Lock lock = enter_context();
    if (rank < 0 || rank >= size)
        return reject_call(ncclInvalidArgument, "a rank outside its communicator");
    const char *host_id = getenv("NCCL_HOSTID");
    Announcement local = {.id = 0,
                          .rank = rank,
                          .size = size,
                          .gpu = get_context_gpu(),
                          .host_hash = std::hash<std::string_view>{}(host_id ? host_id : ""),
                          .member = {}};
    memcpy(&local.id, id.internal, sizeof local.id);
    std::vector<Announcement> announcements = gather_announcements(lock, local);
    std::vector<Member> members;
    for (const Announcement &announcement : announcements) {
        if (std::count_if(announcements.begin(), announcements.end(), [&](auto &a) {
                return a.gpu == announcement.gpu && a.host_hash == announcement.host_hash;
            }) > 1)
            return reject_call(ncclInvalidUsage, "two ranks of an NCCL communicator on one GPU");
        members.push_back(announcement.member);
    }
    *communicator = new ncclComm{.rank = rank, .members = members};
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *error) {
    Lock lock = lock_emulator();
    *error = communicator->error;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
    Lock lock = lock_emulator();
    if (communicator)
        run_until(lock, [&] { return !communicator->pending_call_count; });
    delete communicator;
    return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

/* Nothing is queued before the outermost group ends. */
ncclResult_t ncclGroupEnd() {
    if (!group_depth)
        return reject_call(ncclInvalidUsage, "ncclGroupEnd outside a group");
    if (--group_depth == 0 && !group_calls.empty()) {
        Lock lock = enter_context();
        queue_group(std::exchange(group_calls, {}));
    }
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
    return issue_call({CallKind::SEND, input, nullptr, count, type, peer, communicator, stream});
}

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
    return issue_call(
        {CallKind::RECEIVE, nullptr, output, count, type, peer, communicator, stream});
}

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
    return issue_call({CallKind::ALL_GATHER, input, output, count, type, 0, communicator, stream});
}

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t communicator,
                               cudaStream_t stream) {
    return issue_call(
        {CallKind::REDUCE_SCATTER, input, output, count, type, 0, communicator, stream}, reduction);
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
    return issue_call({CallKind::ALL_REDUCE, input, output, count, type, 0, communicator, stream},
                      reduction);
}
