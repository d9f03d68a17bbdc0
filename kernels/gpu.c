#include "kernels/gpu.h"

#include "kernels/attention_tiles.h"
#include "kernels/staging.h"

Device make_planning_gpu(bool deterministic) {
    return (Device){
        .kind = DEVICE_CUDA,
        .has_fast_bf16 = true,
        .deterministic = deterministic,
        /* Enough for a GEMM to be compute-bound, although it accumulates an fp32 gradient. */
        .chunk_tokens = 4096,
        /* cuBLAS's recommendation from Hopper on. The other kernels adapt to this size. */
        .workspace_bytes = 32 << 20};
}

GpuPeak get_gpu_peak(int capability, int multiprocessors, double hertz) {
    /* FLOP a cycle in one multiprocessor. From Hopper on, the data sheets rate tensor cores below
     * the highest clock. Cards of 8.6, 8.9 and 12.0 differ twofold in bf16 among themselves. */
    static const struct {
        int capability;
        GpuPeak per_cycle;
    } KNOWN_PEAKS[] = {
        {80, {128, 2048}},          {86, {256, 0}}, {89, {256, 0}}, {90, {256, 4096 * 0.924}},
        {100, {256, 8192 * 0.944}}, {120, {256, 0}}};
    double cycles = multiprocessors * hertz;
    for (int i = 0; i < COUNT_OF(KNOWN_PEAKS); i++)
        if (KNOWN_PEAKS[i].capability == capability)
            return (GpuPeak){cycles * KNOWN_PEAKS[i].per_cycle.fp32,
                             cycles * KNOWN_PEAKS[i].per_cycle.bf16};
    return (GpuPeak){};
}

void gpu_reserve_attention(Device *device, AttentionShape shape) {
    if (device->kind != DEVICE_CUDA)
        return;
    device->workspace_bytes = make_planning_gpu(device->deterministic).workspace_bytes;
    if (!device->deterministic && !get_staging_unsupported_reason(shape))
        device->workspace_bytes =
            max64(device->workspace_bytes, staging_allocate_buffers(shape, nullptr).bytes);
}

const char *get_hopper_attention_unsupported_reason(AttentionShape shape) {
    if (shape.type != BF16)
        return "train.precision is not bf16";
    if (shape.head_dim != 64 && shape.head_dim != 128)
        return "the head size is not 64 or 128";
    return nullptr;
}

void gpu_reserve_hopper_attention(Device *device, AttentionShape shape) {
    int64_t counter_count = get_counter_capacity(shape.tokens, shape.heads, shape.kv_heads);
    device->workspace_bytes =
        max64(device->workspace_bytes, round_up(counter_count * (int64_t)sizeof(int32_t), 1 << 20));
}
