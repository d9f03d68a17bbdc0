/* Chooses the backend, and passes the calls of device.h on to it. */
#include "base/heap.h"
#include "base/heartbeat.h"
#include "base/strings.h"
#include "kernels/backend.h"
#include "kernels/spans.h"

#include <stdio.h>
#include <string.h>

static Device *open_backend(DeviceRequest request) {
    Device *device = NEW(Device, 1);
    if (request.kind != DEVICE_CPU && cuda_open(device, request))
        return device;
    if (request.kind == DEVICE_CUDA)
        raise_input_error("run.device is cuda, but %s; set it to cpu or auto", device->description);

    char *reason =
        duplicate_string(request.kind == DEVICE_AUTO ? device->description : "run.device is cpu");
    memset(device, 0, sizeof *device);
    cpu_open(device, request);
    size_t length = strlen(device->description);
    snprintf(device->description + length, sizeof device->description - length, ", because %s",
             reason);
    free(reason);
    return device;
}

Device *device_open(DeviceRequest request) {
    Device *device = open_backend(request);
    spans_open(device);
    return device;
}

void device_close(Device *device) {
    spans_close(device);
    device->runtime->close(device);
    free(device);
}

char *describe_backends(void) {
    char *cpu = describe_cpu_backend(), *cuda = describe_cuda_backend();
    char *description = format_string("%s\n%s", cpu, cuda);
    free(cpu);
    free(cuda);
    return description;
}

int64_t device_get_free_bytes(Device *device) { return device->runtime->get_free_bytes(device); }

void *device_allocate(Device *device, int64_t bytes) {
    return device->runtime->allocate(device, max64(bytes, 1));
}

void device_release(Device *device, void *memory) {
    if (memory)
        device->runtime->release(device, memory);
}

void *device_try_allocate_pinned(Device *device, int64_t bytes) {
    return device->runtime->allocate_pinned(device, max64(bytes, 1));
}

void *device_allocate_pinned(Device *device, int64_t bytes) {
    void *memory = device_try_allocate_pinned(device, bytes);
    if (!memory)
        raise_runtime_error("cannot pin %s of host memory", format_bytes(bytes).text);
    return memory;
}

void device_release_pinned(Device *device, void *memory) {
    if (memory)
        device->runtime->release_pinned(device, memory);
}

void device_upload(Device *device, Stream stream, Tensor to, const void *from) {
    REQUIRE(tensor_is_contiguous(to));
    if (get_tensor_bytes(to) > 0)
        device->runtime->upload(device, stream, to.data, from, get_tensor_bytes(to));
}

void device_download(Device *device, Stream stream, void *to, Tensor from) {
    REQUIRE(tensor_is_contiguous(from));
    if (get_tensor_bytes(from) > 0)
        device->runtime->download(device, stream, to, from.data, get_tensor_bytes(from));
}

void device_write(Device *device, Tensor to, const void *from) {
    device_upload(device, device->compute, to, from);
    stream_synchronize(device, device->compute);
}

void device_read(Device *device, void *to, Tensor from) {
    device_download(device, device->compute, to, from);
    stream_synchronize(device, device->compute);
}

Stream stream_create(Device *device) { return device->runtime->stream_create(device); }

void stream_destroy(Device *device, Stream stream) {
    device->runtime->stream_destroy(device, stream);
}

void stream_wait(Device *device, Stream stream, Event event) {
    device->runtime->stream_wait(device, stream, event);
}

void stream_synchronize(Device *device, Stream stream) {
    device->runtime->stream_synchronize(device, stream);
    record_heartbeat();
}

Event event_create(Device *device) { return device->runtime->event_create(device, false); }

void event_destroy(Device *device, Event event) { device->runtime->event_destroy(device, event); }

void event_record(Device *device, Event event, Stream stream) {
    device->runtime->event_record(device, event, stream);
}

bool event_is_done(Device *device, Event event) {
    return device->runtime->event_is_done(device, event);
}
