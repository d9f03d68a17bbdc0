/* The cost model of kernels: launch latency plus the maximum of compute time and memory time. */
#include "planner/simulated_rank.h"

#include <math.h>

/* The bytes that a forward pass reads from and writes to `output`. */
static int64_t count_attention_output_bytes(AttentionOutput output) {
    int64_t lse_bytes = get_tensor_bytes(output.lse);
    int64_t read_bytes = output.is_first ? 0 : lse_bytes + get_tensor_bytes(output.partial);
    return read_bytes + lse_bytes + get_tensor_bytes(output.out.data ? output.out : output.partial);
}

/* `compute_seconds` is for one GPU or core. Returns the duration, excluding launch latency. */
static double add_kernel_time(Device *device, TimePart part, double compute_seconds, double bytes) {
    SimulatedRank *simulated = device->state;
    double seconds = fmax(compute_seconds, bytes / (1e9 * simulated->hardware->memory_gb_per_s)) /
                     simulated->compute_units;
    add_simulated_time(simulated, part, seconds + simulated->hardware->kernel_microseconds / 1e6);
    return seconds;
}

/* Each entry of the kernel table defines count_<name>_bytes, and default_<name>, which simulates a
 * memory-bound kernel. */
#define DEFINE_DEFAULT(name, parameters, bytes)                                                    \
    [[maybe_unused]] static double count_##name##_bytes parameters { return (double)(bytes); }     \
    [[maybe_unused]] static void default_##name KERNEL_PARAMETERS parameters {                     \
        add_kernel_time(device, TIME_OTHER, 0, (double)(bytes));                                   \
    }
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
FOR_EACH_KERNEL(DEFINE_DEFAULT)
#pragma GCC diagnostic pop

static void add_gemm_time(Device *device, Gemm operands, int64_t group_count, double bytes) {
    const Hardware *hardware = ((SimulatedRank *)device->state)->hardware;
    double k = (double)(operands.transpose_a ? operands.a.rows : operands.a.cols);
    double flops = 2 * (double)get_element_count(operands.c) * k;
    /* With transpose_a, each group reduces over only its own rows. */
    flops /= operands.transpose_a ? (double)group_count : 1;
    add_kernel_time(
        device, TIME_MATMUL,
        flops / (hardware_get_peak_flops(hardware, operands.a.type) * hardware->matmul_share),
        bytes);
}

static void add_attention_time(Device *device, AttentionParams attention, bool is_backward,
                               double bytes) {
    SimulatedRank *simulated = device->state;
    const Hardware *hardware = simulated->hardware;
    const SimulatedWork *work = get_simulated_work(simulated);
    int64_t block = simulated->batches->shape.block;
    double pairs = compute_attention_cost(
        profile_get_load(work->profile, work->ring_rank, attention.ring_step));
    double flops = (is_backward ? 10 : 4) * (double)attention.q.cols * pairs * work->scale *
                   (double)attention.q.rows / (double)block;
    double peak_fraction =
        is_backward ? hardware->attention_backward_share : hardware->attention_forward_share;
    double seconds = add_kernel_time(
        device, TIME_ATTENTION,
        flops / (hardware_get_peak_flops(hardware, attention.q.type) * peak_fraction), bytes);
    add_simulated_time(simulated, TIME_AXES + AXIS_CONTEXT, seconds * work->profile->wait_fraction);
}

static void simulate_gemm(Device *device, Gemm operands) {
    add_gemm_time(device, operands, 1, count_gemm_bytes(operands));
}

static void simulate_grouped_gemm(Device *device, Gemm operands, Tensor offsets) {
    add_gemm_time(device, operands, offsets.rows - 1, count_grouped_gemm_bytes(operands, offsets));
}

static void simulate_attention_forward(Device *device, AttentionOutput output,
                                       AttentionParams attention) {
    add_attention_time(device, attention, false, count_attention_forward_bytes(output, attention));
}

static void simulate_attention_backward(Device *device, AttentionGradients gradients,
                                        AttentionParams attention) {
    add_attention_time(device, attention, true,
                       count_attention_backward_bytes(gradients, attention));
}

/* The later initialisers replace the defaults of the kernels that need more than a byte count. */
#pragma GCC diagnostic ignored "-Woverride-init"
#define REGISTER_DEFAULT(name, parameters, bytes) .name = default_##name,
/* clang-format off */
const Kernels SIMULATED_KERNELS = {
    FOR_EACH_KERNEL(REGISTER_DEFAULT)
    .gemm = simulate_gemm,
    .grouped_gemm = simulate_grouped_gemm,
    .attention_forward = simulate_attention_forward,
    .attention_backward = simulate_attention_backward,
};
/* clang-format on */
