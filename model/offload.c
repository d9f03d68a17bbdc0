#include "model/offload.h"

void offload_open(Offload *offload, Device *device) {
    offload->device = device;
    offload->copy_stream = stream_create(device);
    for (int i = 0; i < COUNT_OF(offload->buffers); i++) {
        offload->buffers[i].compute_done = event_create(device);
        offload->buffers[i].copy_done = event_create(device);
        event_record(device, offload->buffers[i].copy_done, offload->copy_stream);
    }
}

void offload_close(Offload *offload) {
    Device *device = offload->device;
    stream_synchronize(device, offload->copy_stream);
    for (int i = 0; i < COUNT_OF(offload->buffers); i++) {
        event_destroy(device, offload->buffers[i].compute_done);
        event_destroy(device, offload->buffers[i].copy_done);
    }
    stream_destroy(device, offload->copy_stream);
}

int64_t get_offload_layer_bytes(const Offload *offload) {
    return get_tensor_bytes(offload->buffers[0].activations.memory);
}

static OffloadBuffer *get_buffer(Offload *offload, int64_t depth) {
    return &offload->buffers[depth % COUNT_OF(offload->buffers)];
}

const LayerActivations *offload_acquire(Offload *offload, int64_t depth) {
    OffloadBuffer *buffer = get_buffer(offload, depth);
    stream_wait(offload->device, offload->device->compute, buffer->copy_done);
    buffer->host_copy = nullptr;
    return &buffer->activations;
}

static void begin_copy(const Offload *offload, const OffloadBuffer *buffer) {
    event_record(offload->device, buffer->compute_done, offload->device->compute);
    stream_wait(offload->device, offload->copy_stream, buffer->compute_done);
}

static void end_copy(const Offload *offload, OffloadBuffer *buffer, const void *host) {
    event_record(offload->device, buffer->copy_done, offload->copy_stream);
    buffer->host_copy = host;
}

void offload_store(Offload *offload, int64_t depth, void *host) {
    OffloadBuffer *buffer = get_buffer(offload, depth);
    begin_copy(offload, buffer);
    device_download(offload->device, offload->copy_stream, host, buffer->activations.memory);
    end_copy(offload, buffer, host);
}

void offload_fetch(Offload *offload, int64_t depth, const void *host) {
    OffloadBuffer *buffer = get_buffer(offload, depth);
    /* A stage's last two layers are still resident if its backward pass follows immediately. */
    if (buffer->host_copy == host)
        return;
    begin_copy(offload, buffer);
    device_upload(offload->device, offload->copy_stream, buffer->activations.memory, host);
    end_copy(offload, buffer, host);
}
