/* A device: opaque memory, streams of queued work, and events that order them. The CPU runs each
 * call at once, but host code may not rely on that. Every call is Local, and may come from any host
 * thread. */
#pragma once

#include "base/tensor.h"

typedef struct Device Device;
typedef struct OpaqueStream *Stream; /* on CUDA, a cudaStream_t */
typedef struct OpaqueEvent *Event;   /* on CUDA, a cudaEvent_t */

typedef enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA } DeviceKind;

typedef struct {
    DeviceKind kind;
    int thread_count;                 /* for CPU kernels; at least 1 */
    int local_rank, local_rank_count; /* among the ranks on this node */
    bool deterministic;
} DeviceRequest;

struct Device {
    DeviceKind kind;       /* never DEVICE_AUTO */
    char description[256]; /* which device was chosen, and why */
    char identity[48];     /* equal on ranks that share a GPU; empty on the CPU */
    bool has_host_memory;  /* its memory is the host's, and its work is done when a call returns */
    bool has_fast_bf16;    /* the hardware multiplies bf16 */
    bool is_hopper;        /* a GPU of compute capability 9.0 */
    bool deterministic;    /* results are bit-identical on every run */
    double fp32_flops, bf16_flops; /* the peak, in FLOP/s; 0 if unknown */
    int64_t chunk_tokens;          /* tokens in one chunk of the loss and the FFN */
    int block_limit;               /* of a GPU's persistent kernels; 0: one for each SM */
    int64_t workspace_bytes; /* what the kernels need, whatever the sizes of their arguments */
    void *workspace;         /* set by the caller before the first kernel; 256-byte aligned */
    Stream compute;          /* every kernel is queued here */
    const struct Runtime *runtime;
    const struct Kernels *kernels;
    struct Spans *spans; /* kernels/spans.h */
    void *state;         /* private to the backend */
};

/* DEVICE_CUDA without a usable GPU is an input error. */
Device *device_open(DeviceRequest request);
void device_close(Device *device);

/* The backends and their libraries' versions, a line each. The caller frees it. */
char *describe_backends(void);

static inline double device_get_peak_flops(const Device *device, DType type) {
    return type == BF16 ? device->bf16_flops : device->fp32_flops;
}

/* Bytes that could be allocated now. */
int64_t device_get_free_bytes(Device *device);

/* 256-byte aligned and uninitialised. Null if out of memory. */
void *device_allocate(Device *device, int64_t bytes);
void device_release(Device *device, void *memory);

/* Page-locked host memory, whose copies do not block the host. If out of memory, the first raises a
 * runtime error and the second returns null. */
void *device_allocate_pinned(Device *device, int64_t bytes);
void *device_try_allocate_pinned(Device *device, int64_t bytes);
void device_release_pinned(Device *device, void *memory);

/* Queued copies of contiguous tensors. Until the stream has passed the copy, the host must not
 * change an upload's source or read a download's destination. */
void device_upload(Device *device, Stream stream, Tensor to, const void *from);
void device_download(Device *device, Stream stream, void *to, Tensor from);

/* The same copies on the compute stream. They return when the copy is done. */
void device_write(Device *device, Tensor to, const void *from);
void device_read(Device *device, void *to, Tensor from);

Stream stream_create(Device *device);
void stream_destroy(Device *device, Stream stream);
/* Later work on `stream` waits for the event's latest record. */
void stream_wait(Device *device, Stream stream, Event event);
/* The host waits for all that is queued on `stream`. */
void stream_synchronize(Device *device, Stream stream);

Event event_create(Device *device);
void event_destroy(Device *device, Event event);
/* The event is done when `stream` has finished all that is queued on it now. */
void event_record(Device *device, Event event, Stream stream);
/* Does not wait. */
bool event_is_done(Device *device, Event event);
