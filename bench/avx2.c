/* Wraps cpu_open, to make build/longship-avx2 for `run.py peers --avx2`: a longship that uses
 * nothing newer than AVX2. */
#include "kernels/cpu/peak.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
void __real_cpu_open(Device *device, DeviceRequest request);

void __wrap_cpu_open(Device *device, DeviceRequest request) {
    __real_cpu_open(device, request);
    Cpu *cpu = device->state;
    cpu->isa = cpu->isa > ISA_AVX2 ? ISA_AVX2 : cpu->isa;
    device->has_fast_bf16 = false;
    device->fp32_flops = device->bf16_flops = cpu_measure_peak_flops(cpu, FP32, 0.01);
}
/* NOLINTEND(bugprone-reserved-identifier) */
