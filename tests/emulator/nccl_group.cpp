#include "tests/emulator/nccl_group.h"

#include "tests/emulator/call_log.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/report.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/streams.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <deque>
#include <memory>
#include <mpi.h>

namespace emulator {
namespace {

/* The transfer time of one byte, on the simulated clock, which counts FLOP. */
constexpr double FLOP_PER_BYTE = 1;

int64_t issued_group_count, finished_group_count;

/* What the two ends of a message must agree on. A receive expects a send's. */
struct Header {
    CallKind kind;
    ncclDataType_t type;
    size_t count;

    bool operator==(const Header &) const = default;
    std::string format() const {
        const char *names[] = {"ncclSend", "ncclRecv", "ncclAllGather", "ncclReduceScatter",
                               "ncclAllReduce"};
        return std::string(names[static_cast<int>(kind)]) + " of " + std::to_string(count) +
               " elements of type " + std::to_string(type);
    }
};

struct Message {
    const Call *call;
    int peer;
    bool is_incoming;
    std::vector<char> payload;
    Header header = {};
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL}; /* header, payload */
};

Header make_header(const Call &call) { return {call.kind, call.type, call.count}; }

size_t get_chunk_bytes(const Call &call) {
    switch (call.type) {
    case ncclInt8:
    case ncclUint8:
        return call.count;
    case ncclFloat16:
    case ncclBfloat16:
        return call.count * 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
        return call.count * 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
        return call.count * 8;
    default:
        report_fatal_error("NCCL type %d is not modelled", call.type);
    }
}

size_t get_buffer_bytes(const Call &call, const void *buffer, CallKind unsharded_kind) {
    size_t chunk_count = call.kind == unsharded_kind ? call.communicator->members.size() : 1;
    return buffer ? chunk_count * get_chunk_bytes(call) : 0;
}

size_t get_input_bytes(const Call &call) {
    return get_buffer_bytes(call, call.input, CallKind::REDUCE_SCATTER);
}

size_t get_output_bytes(const Call &call) {
    return get_buffer_bytes(call, call.output, CallKind::ALL_GATHER);
}

bool is_in_place(const Call &call) {
    size_t local_offset = call.communicator->rank * get_chunk_bytes(call);
    return static_cast<const char *>(call.input) +
               (call.kind == CallKind::REDUCE_SCATTER ? local_offset : 0) ==
           static_cast<char *>(call.output) +
               (call.kind == CallKind::ALL_GATHER ? local_offset : 0);
}

void check_buffers(const std::vector<Call> &calls) {
    for (const Call &call : calls) {
        if (get_input_bytes(call))
            require_device_memory(call.input, get_input_bytes(call), "NCCL's send buffer");
        if (!get_output_bytes(call))
            continue;
        require_device_memory(call.output, get_output_bytes(call), "NCCL's receive buffer");
        for (const Call &other : calls) {
            bool read = ranges_overlap(call.output, get_output_bytes(call), other.input,
                                       get_input_bytes(other));
            bool written = ranges_overlap(call.output, get_output_bytes(call), other.output,
                                          get_output_bytes(other));
            if (&other == &call ? read && !is_in_place(call) : read || written)
                report_fatal_error("the buffers of %s overlap in violation of NCCL's in-place rule",
                                   make_header(call).format().c_str());
        }
    }
}

/* Several messages to one peer in a group are legal, but NCCL before 2.29.7 can hang on them once
 * the group is long. */
void check_peers(const std::vector<Call> &calls) {
    for (const Call &call : calls) {
        auto count = [&](CallKind kind) {
            return std::ranges::count_if(calls, [&](const Call &other) {
                return other.kind == kind && other.communicator == call.communicator &&
                       other.peer == call.peer;
            });
        };
        if (count(CallKind::SEND) > 1 || count(CallKind::RECEIVE) > 1)
            report_fatal_error("an NCCL group has several messages to or from rank %d", call.peer);
        if (call.peer == call.communicator->rank &&
            count(CallKind::SEND) != count(CallKind::RECEIVE))
            report_fatal_error("an NCCL group has only one end of a rank's message to itself");
    }
}

void add_floats(void *accumulators, const std::vector<char> &addends) {
    for (size_t i = 0; i < addends.size() / sizeof(float); i++)
        static_cast<float *>(accumulators)[i] += reinterpret_cast<const float *>(addends.data())[i];
}

bool is_complete(MPI_Request &request) {
    int done;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    return done;
}

bool is_last_process() {
    int rank, size;
    check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
    check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size));
    return rank == size - 1;
}

class Group {
  public:
    explicit Group(std::vector<Call> issued)
        : calls(std::move(issued)), sequence_number(++issued_group_count) {}

    bool advance() {
        if (!is_started)
            start();
        if (sequence_number != finished_group_count + 1)
            return false;
        if (!deadline)
            post_messages();
        for (Message &message : messages)
            if (message.is_incoming && is_complete(message.requests[0]))
                check_header(message);
        for (Message &message : messages)
            if (!has_arrived(message))
                return false;
        write_outputs();
        return true;
    }

  private:
    std::vector<Call> calls;
    int64_t sequence_number;
    std::deque<Message> messages;
    bool is_started = false, has_fault = false;
    double deadline = 0;

    /* A group may read its inputs and write its outputs as soon as its stream reaches it. So it
     * snapshots the inputs and poisons the outputs here, and writes the results on completion. */
    void start() {
        is_started = true;
        const char *implicit = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
        if (sequence_number != finished_group_count + 1 && !(implicit && !strcmp(implicit, "1")))
            report_fatal_error("NCCL calls on two streams are ordered neither by an event nor by "
                               "NCCL_LAUNCH_ORDER_IMPLICIT=1");
        for (const Call &call : calls) {
            bool collective = call.kind != CallKind::SEND && call.kind != CallKind::RECEIVE;
            for (size_t peer = 0; peer < call.communicator->members.size(); peer++)
                if (collective || static_cast<int>(peer) == call.peer)
                    add_messages(call, static_cast<int>(peer));
            if (call.output)
                memset(call.output, POISON, get_output_bytes(call));
        }
    }

    void add_messages(const Call &call, int peer) {
        size_t bytes = get_chunk_bytes(call);
        if (bytes > INT_MAX)
            report_fatal_error("NCCL messages above 2 GiB are not modelled");
        if (call.kind != CallKind::RECEIVE) {
            const char *chunk = static_cast<const char *>(call.input) +
                                (call.kind == CallKind::REDUCE_SCATTER ? peer * bytes : 0);
            messages.push_back({&call, peer, false, {chunk, chunk + bytes}, make_header(call)});
        }
        if (call.kind != CallKind::SEND)
            messages.push_back({&call, peer, true, std::vector<char>(bytes)});
    }

    void post_messages() {
        deadline = MPI_Wtime() + get_settings().nccl_timeout_seconds;
        bool error = sequence_number == get_settings().nccl_error_at,
             stall = sequence_number == get_settings().nccl_stall_at;
        has_fault = (error || stall) && is_last_process();
        if (has_fault) {
            calls[0].communicator->error = error ? ncclRemoteError : ncclSuccess;
            return;
        }
        for (Message &message : messages) {
            const ncclComm &communicator = *message.call->communicator;
            int process = communicator.members[message.peer].process;
            int tag =
                communicator.members[message.is_incoming ? communicator.rank : message.peer].tag;
            void *buffers[2] = {&message.header, message.payload.data()};
            int bytes[2] = {sizeof message.header, static_cast<int>(message.payload.size())};
            for (int i = 0; i < 2; i++)
                check_mpi(message.is_incoming
                              ? MPI_Irecv(buffers[i], bytes[i], MPI_BYTE, process, tag + i,
                                          MPI_COMM_WORLD, &message.requests[i])
                              : MPI_Issend(buffers[i], bytes[i], MPI_BYTE, process, tag + i,
                                           MPI_COMM_WORLD, &message.requests[i]));
        }
    }

    void check_header(const Message &message) const {
        Header expected = make_header(*message.call);
        if (expected.kind == CallKind::RECEIVE)
            expected.kind = CallKind::SEND;
        if (!has_fault && message.header != expected)
            report_fatal_error("mismatched NCCL calls: rank %d calls %s, and rank %d calls %s",
                               message.call->communicator->rank,
                               make_header(*message.call).format().c_str(), message.peer,
                               message.header.format().c_str());
    }

    /* A payload is tested only once its header is validated: MPI would end the job with a
     * worse message if it were too long. */
    bool has_arrived(Message &message) const {
        bool header_done = message.is_incoming ? message.requests[0] == MPI_REQUEST_NULL
                                               : is_complete(message.requests[0]);
        if (!has_fault && header_done && is_complete(message.requests[1]))
            return true;
        if (MPI_Wtime() > deadline)
            report_fatal_error("mismatched NCCL calls: rank %d has waited %g s for rank %d, in %s",
                               message.call->communicator->rank,
                               get_settings().nccl_timeout_seconds, message.peer,
                               make_header(*message.call).format().c_str());
        return false;
    }

    /* Reduces in rank order, so every rank gets the same bits. */
    void write_outputs() {
        for (const auto &[call, peer, is_incoming, payload, header, requests] : messages) {
            if (!is_incoming || payload.empty())
                continue;
            advance_simulated_clock(FLOP_PER_BYTE * static_cast<double>(payload.size()));
            char *output = static_cast<char *>(call->output);
            if (call->kind == CallKind::ALL_GATHER)
                memcpy(output + peer * payload.size(), payload.data(), payload.size());
            else if (call->kind == CallKind::RECEIVE || peer == 0)
                memcpy(output, payload.data(), payload.size());
            else
                add_floats(output, payload);
        }
        for (const Call &call : calls)
            call.communicator->pending_call_count--;
        finished_group_count++;
    }
};

} // namespace

void queue_group(const std::vector<Call> &calls) {
    check_buffers(calls);
    check_peers(calls);
    for (const Call &call : calls) {
        if (call.stream != calls[0].stream)
            report_fatal_error("an NCCL group on several streams is not modelled");
        call.communicator->pending_call_count++;
    }
    enqueue(calls[0].stream, [group = std::make_shared<Group>(calls)] { return group->advance(); });
    start_progress_thread();
}

void check_mpi(int status) {
    if (status != MPI_SUCCESS)
        report_fatal_error("an MPI call under NCCL failed with code %d", status);
}

} // namespace emulator
