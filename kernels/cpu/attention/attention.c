/* Flash attention on the CPU, under the contract in kernels/kernels.h. The forward pass is
 * bit-identical for any thread count, and the backward pass for the same thread count.
 *
 * schedule.h partitions a call into tasks, and this file runs them on the threads. The kernels of
 * the CPU's instruction set (isa_kernels.h) compute each task. */
#include "base/heartbeat.h"
#include "kernels/cpu/attention/isa_kernels.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/denormals.h"

#include <omp.h>

static const AttentionIsaKernels *select_isa_kernels(const Cpu *cpu, DType type) {
    switch (cpu->isa) {
#ifdef __x86_64__
    case ISA_AVX512_BF16:
        return type == BF16 ? &attention_avx512_bf16 : &attention_avx512;
    case ISA_AVX512:
        return &attention_avx512;
    case ISA_AVX2:
        return &attention_avx2;
#endif
    default:
        (void)type;
        return &attention_portable;
    }
}

static int get_thread_count(const Device *device) {
    return ((const Cpu *)device->state)->thread_count;
}

static void run_task(Device *device, TaskKernel *kernel, const void *results, AttentionTask task) {
    unsigned mode = flush_denormals();
    kernel(results, &task, get_thread_scratch(device, omp_get_thread_num()));
    restore_denormals(mode);
    record_heartbeat();
}

void cpu_attention_forward(Device *device, AttentionOutput output, AttentionParams attention) {
    AttentionSchedule schedule = schedule_forward(attention, get_thread_count(device));
    TaskKernel *kernel = select_isa_kernels(device->state, attention.q.type)->forward;
#pragma omp parallel for schedule(dynamic) num_threads(get_thread_count(device))
    for (int64_t slot = 0; slot < schedule.slot_count; slot++)
        run_task(device, kernel, &output, get_scheduled_task(&schedule, 0, slot));
}

/* OpenMP orders tasks by addresses. This one is never read: it only identifies one KV head's slice
 * of the gradient rows that start at `row`. */
static float *get_dependency_address(Tensor gradient, int64_t row, int64_t kv_head) {
    return (float *)gradient.data + row * gradient.stride + kv_head;
}

/* A task depends only on earlier tasks of its query block and its key block, not on a whole round.
 * The primary thread creates the tasks: libgomp can leak another thread's dependency table. */
void cpu_attention_backward(Device *device, AttentionGradients gradients,
                            AttentionParams attention) {
    AttentionSchedule schedule = schedule_backward(attention, get_thread_count(device));
    TaskKernel *kernel = select_isa_kernels(device->state, attention.q.type)->backward;
#pragma omp parallel num_threads(get_thread_count(device))
#pragma omp masked
    for (int64_t round = 0; round < schedule.round_count; round++)
        for (int64_t slot = 0; slot < schedule.slot_count; slot++) {
            AttentionTask task = get_scheduled_task(&schedule, round, slot);
            if (task.keys.count == 0)
                continue;
            int64_t first_key = task.keys.first - task.keys.first % schedule.key_block_size;
            float *dq_dependency = get_dependency_address(
                gradients.dq, task.columns.first / task.group_size, task.kv_head);
            float *dk_dependency = get_dependency_address(gradients.dk, first_key, task.kv_head);
            (void)dq_dependency,
                (void)dk_dependency; /* GCC does not count the next line as a use */
#pragma omp task depend(inout : dq_dependency[0], dk_dependency[0])
            run_task(device, kernel, &gradients, task);
        }
}
