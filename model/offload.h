/* Activation offloading: a layer's saved activations are copied to pinned host memory after its
 * forward pass, and prefetched before its backward pass. The device has buffers for two layers,
 * which alternate by `depth`, a layer's index in its stage. Local. */
#pragma once

#include "kernels/device.h"
#include "model/activations.h"

typedef struct {
    LayerActivations activations;
    const void *host_copy; /* the host memory that it equals, or null */
    Event compute_done, copy_done;
} OffloadBuffer;

typedef struct {
    Device *device;
    Stream copy_stream;
    OffloadBuffer buffers[2];
} Offload;

void offload_open(Offload *offload, Device *device);
void offload_close(Offload *offload);

/* Returns the bytes of host memory for one layer. */
int64_t get_offload_layer_bytes(const Offload *offload);

/* Returns the buffer for `depth`, which kernels may write: they wait for its last copy. */
const LayerActivations *offload_acquire(Offload *offload, int64_t depth);

/* Start copying the buffer for `depth` to or from `host`, after all kernels queued so far. */
void offload_store(Offload *offload, int64_t depth, void *host);
void offload_fetch(Offload *offload, int64_t depth, const void *host);
