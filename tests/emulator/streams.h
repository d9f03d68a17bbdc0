/* The GPU's queues. Nothing runs until the host waits. Then the waiting thread runs all that can
 * run, and one stream, the last, only when nothing else can. Two operations that no event orders
 * therefore run in the wrong order for some choice of the last stream. */
#pragma once

#include <cuda_runtime.h>
#include <functional>
#include <mutex>

namespace emulator {

/* Guards all of the emulator's state. It is held while an operation runs. */
using Lock = std::unique_lock<std::mutex>;
Lock lock_emulator();

/* It never blocks: it returns false while it waits for something, and is then called again. */
using Operation = std::function<bool()>;

void enqueue(cudaStream_t stream, Operation operation);

/* Runs the queues until `is_done`. The lock is released while nothing can run. */
void run_until(Lock &lock, const std::function<bool()> &is_done);
void synchronize_stream(Lock &lock, cudaStream_t stream);
void synchronize_all_streams(Lock &lock);

/* For work that is awaited outside the emulator, such as by another rank. After this call, the
 * queues also run whenever the host has enqueued nothing for IDLE_TIMEOUT. */
void start_progress_thread();

} // namespace emulator
