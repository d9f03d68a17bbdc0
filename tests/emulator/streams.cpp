#include "tests/emulator/streams.h"

#include "tests/emulator/call_log.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/report.h"
#include "tests/emulator/runtime.h"
#include "tests/emulator/settings.h"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

using namespace emulator;
using namespace std::chrono_literals;

struct CUstream_st {
    std::deque<Operation> queue;
    bool is_destroyed = false;
};

/* Each record has a flag of its own, as a wait is for the latest record at the time of its call. */
struct CUevent_st {
    std::shared_ptr<bool> is_reached = std::make_shared<bool>(true);
    std::thread::id recording_thread;
    int query_count = 0; /* of this record, by recording_thread */
    bool has_timing = false;
    std::shared_ptr<double> milliseconds = nullptr; /* once it has been recorded */
};

namespace {

constexpr auto IDLE_TIMEOUT = 250ms;

std::vector<cudaStream_t> &streams = *new std::vector<cudaStream_t>; /* in order of creation */
int64_t queued_count;

void check_stream(cudaStream_t stream) {
    if (std::find(streams.begin(), streams.end(), stream) == streams.end() || stream->is_destroyed)
        report_fatal_error("work for a default stream, or for one that was destroyed");
}

bool are_all_streams_empty() {
    return std::all_of(streams.begin(), streams.end(),
                       [](cudaStream_t stream) { return stream->queue.empty(); });
}

bool run_one_operation() {
    for (size_t i = 1; i <= streams.size(); i++) {
        std::deque<Operation> &queue =
            streams[(get_settings().last_stream + i) % streams.size()]->queue;
        if (!queue.empty() && queue.front()()) {
            queue.pop_front();
            return true;
        }
    }
    return false;
}

/* Runs until `is_done`, or until all queues wait for other ranks. Returns whether any ran. */
bool run_ready_operations(const std::function<bool()> &is_done) {
    DeviceAccess access;
    bool has_run = false;
    while (!is_done() && run_one_operation())
        has_run = true;
    return has_run;
}

void run_progress_thread() {
    sigset_t signals;
    sigfillset(&signals);
    sigdelset(&signals, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &signals, nullptr);
    for (int64_t last_queued_count = -1;;) {
        std::this_thread::sleep_for(IDLE_TIMEOUT);
        Lock lock = lock_emulator();
        run_until(lock,
                  [&] { return queued_count != last_queued_count || are_all_streams_empty(); });
        last_queued_count = queued_count;
    }
}

} // namespace

namespace emulator {

Lock lock_emulator() {
    static std::mutex mutex;
    return Lock(mutex);
}

void enqueue(cudaStream_t stream, Operation operation) {
    check_stream(stream);
    stream->queue.push_back(std::move(operation));
    queued_count++;
}

void run_until(Lock &lock, const std::function<bool()> &is_done) {
    constexpr auto MIN_SLEEP = 50us, MAX_SLEEP = 2000us;
    for (auto sleep = MIN_SLEEP;; sleep = std::min(2 * sleep, MAX_SLEEP)) {
        if (run_ready_operations(is_done))
            sleep = MIN_SLEEP;
        if (is_done())
            return;
        lock.unlock();
        std::this_thread::sleep_for(sleep);
        lock.lock();
    }
}

/* Other threads may keep enqueueing, so it waits for a marker, not for an empty queue. */
void synchronize_stream(Lock &lock, cudaStream_t stream) {
    bool is_reached = false;
    enqueue(stream, [&] { return is_reached = true; });
    run_until(lock, [&] { return is_reached; });
}

void synchronize_all_streams(Lock &lock) { run_until(lock, are_all_streams_empty); }

void start_progress_thread() {
    static std::once_flag started;
    std::call_once(started, [] { std::thread(run_progress_thread).detach(); });
}

} // namespace emulator

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
    Lock lock = enter_context();
    if (flags & ~unsigned{cudaStreamNonBlocking})
        return reject_call(cudaErrorInvalidValue, "unknown flags for a stream");
    streams.push_back(*stream = new CUstream_st);
    return cudaSuccess;
}

/* It does not wait: what is queued still runs. */
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    Lock lock = enter_context();
    check_stream(stream);
    stream->is_destroyed = true;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    Lock lock = enter_context();
    log_call("wait", __func__);
    synchronize_stream(lock, stream);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    Lock lock = enter_context();
    if (flags)
        return reject_call(cudaErrorInvalidValue, "flags for a wait outside a capture");
    enqueue(stream, [is_reached = event->is_reached] { return *is_reached; });
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    Lock lock = enter_context();
    enqueue(stream, [=] {
        function(data);
        return true;
    });
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    Lock lock = enter_context();
    *event = new CUevent_st;
    (*event)->has_timing = !(flags & cudaEventDisableTiming);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    Lock lock = enter_context();
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    Lock lock = enter_context();
    *event = {.is_reached = std::make_shared<bool>(false),
              .recording_thread = std::this_thread::get_id(),
              .has_timing = event->has_timing,
              .milliseconds = std::make_shared<double>()};
    enqueue(stream, [record = *event] {
        *record.milliseconds = get_simulated_milliseconds();
        return *record.is_reached = true;
    });
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    Lock lock = enter_context();
    if (!start->has_timing || !end->has_timing || !start->milliseconds || !end->milliseconds)
        return reject_call(cudaErrorInvalidResourceHandle,
                           "an event without timing, or never recorded");
    if (!*start->is_reached || !*end->is_reached)
        return cudaErrorNotReady;
    *milliseconds = static_cast<float>(*end->milliseconds - *start->milliseconds);
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    Lock lock = enter_context();
    log_call("wait", __func__);
    run_until(lock, [is_reached = event->is_reached] { return *is_reached; });
    return cudaSuccess;
}

/* A thread that polls its own record repeatedly is waiting for it. Any other thread is only
 * monitoring, and must not make the queues run early. */
cudaError_t cudaEventQuery(cudaEvent_t event) {
    Lock lock = enter_context();
    static int64_t query_count;
    if (++query_count == get_settings().query_blocks_at)
        for (lock.unlock();;)
            std::this_thread::sleep_for(std::chrono::hours(1));
    if (event->recording_thread != std::this_thread::get_id())
        start_progress_thread();
    else if (++event->query_count > 2)
        run_ready_operations([&] { return *event->is_reached; });
    return *event->is_reached ? cudaSuccess : cudaErrorNotReady;
}
