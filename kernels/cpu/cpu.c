/* Opens the CPU as a device. */
#include "kernels/cpu/cpu.h"
#include "base/heap.h"
#include "base/strings.h"
#include "kernels/cpu/parallel_for.h"
#include "kernels/cpu/peak.h"

#include <stdio.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

constexpr int CHUNK_TOKENS = 512;
static const double PEAK_SECONDS = 0.002; /* spent on measuring each peak */

InstructionSet cpu_get_best_isa(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return ISA_PORTABLE;
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
        !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
        return ISA_AVX2;
    return __builtin_cpu_supports("avx512bf16") ? ISA_AVX512_BF16 : ISA_AVX512;
#else
    return ISA_PORTABLE;
#endif
}

static bool is_amx_supported(void) {
#ifdef __x86_64__
    constexpr int FEATURES_LEAF = 7;
    constexpr int AMX_BF16 = 1 << 22;
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(FEATURES_LEAF, 0, &a, &b, &c, &d) && (d & AMX_BF16);
#else
    return false;
#endif
}

const char *cpu_get_isa_name(InstructionSet isa) {
    static const char *const names[] = {"portable C", "AVX2", "AVX-512", "AVX-512 with bf16"};
    return names[isa];
}

#define REGISTER_KERNEL(name, parameters, bytes) .name = cpu_##name,
static const Kernels CPU_KERNELS = {FOR_EACH_KERNEL(REGISTER_KERNEL)};

void cpu_open(Device *device, DeviceRequest request) {
    REQUIRE(request.thread_count >= 1);
    Cpu *cpu = NEW(Cpu, 1);
    *cpu = (Cpu){
        .thread_count = request.thread_count,
        .isa = cpu_get_best_isa(),
        .has_amx = is_amx_supported(),
        .local_rank_count = request.local_rank_count > 1 ? request.local_rank_count : 1,
    };
    *device = (Device){
        .kind = DEVICE_CPU,
        .has_host_memory = true,
        .has_fast_bf16 = cpu->isa == ISA_AVX512_BF16,
        .deterministic = true,
        .fp32_flops = cpu_measure_peak_flops(cpu, FP32, PEAK_SECONDS),
        .bf16_flops = cpu_measure_peak_flops(cpu, BF16, PEAK_SECONDS),
        .chunk_tokens = CHUNK_TOKENS,
        .workspace_bytes = (int64_t)cpu->thread_count * SCRATCH_BYTES,
        .compute = cpu_runtime.stream_create(device),
        .runtime = &cpu_runtime,
        .kernels = &CPU_KERNELS,
        .state = cpu,
    };
    snprintf(device->description, sizeof device->description, "CPU (%s, %d thread%s)",
             cpu_get_isa_name(cpu->isa), cpu->thread_count, cpu->thread_count == 1 ? "" : "s");
}

char *describe_cpu_backend(void) {
    char *onednn = describe_onednn_version();
    char *line = format_string("cpu: %s, %s", cpu_get_isa_name(cpu_get_best_isa()), onednn);
    free(onednn);
    return line;
}
