/* The process's one context, for the mocks of the runtime and the libraries. */
#pragma once

#include "tests/emulator/grid.h"
#include "tests/emulator/streams.h"

namespace emulator {

/* Takes the lock for a call that works in a context: the one on the calling thread's GPU. */
Lock enter_context();

/* The GPU's index on the node, independent of CUDA_VISIBLE_DEVICES. */
int get_context_gpu();

/* What <<<...>>> does: checks the launch, and queues it or sets the last error. */
void queue_launch(const Launch &launch, cudaStream_t stream);

/* For each word of a kernel's parameters, pointer or not. */
void reject_host_pointer(const void *kernel, const void *word);

} // namespace emulator
