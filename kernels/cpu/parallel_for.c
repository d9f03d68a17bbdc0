#include "kernels/cpu/parallel_for.h"

#include "base/heartbeat.h"
#include "kernels/cpu/denormals.h"

/* Below this cost, waking the threads takes longer than the work. */
constexpr int PARALLEL_COST = 1 << 15;

/* All threads or one, never a count in between: libgomp ends the threads that a smaller team leaves
 * idle, and would have to start them again. */
int count_loop_threads(const Device *device, LoopCost loop_cost) {
    const Cpu *cpu = device->state;
    return loop_cost.item_count > 1 && loop_cost.item_count * loop_cost.item_cost >= PARALLEL_COST
               ? cpu->thread_count
               : 1;
}

void *get_thread_scratch(const Device *device, int thread_index) {
    return device->workspace ? (char *)device->workspace + (int64_t)thread_index * SCRATCH_BYTES
                             : nullptr;
}

static void run_range(Device *device, Loop loop, const void *arguments, LoopCost loop_cost,
                      int index) {
    InstructionSet isa = ((const Cpu *)device->state)->isa;
    LoopFunction *function = isa >= ISA_AVX512 ? loop.avx512
                             : isa == ISA_AVX2 ? loop.avx2
                                               : loop.portable;
    Range item_range =
        partition_range(loop_cost.item_count, count_loop_threads(device, loop_cost), index);
    ThreadRange range = {item_range.first, item_range.first + item_range.count, loop_cost.type,
                         get_thread_scratch(device, index)};
    unsigned mode = flush_denormals();
    function(arguments, range);
    restore_denormals(mode);
    record_heartbeat();
}

void run_parallel_for(Device *device, Loop loop, const void *arguments, LoopCost loop_cost) {
    int thread_count = count_loop_threads(device, loop_cost);
    if (thread_count == 1) {
        run_range(device, loop, arguments, loop_cost, 0);
        return;
    }
#pragma omp parallel for num_threads(thread_count) schedule(static)
    for (int index = 0; index < thread_count; index++)
        run_range(device, loop, arguments, loop_cost, index);
}
