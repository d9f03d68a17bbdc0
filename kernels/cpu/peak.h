/* Measures the peak arithmetic throughput of the cores. */
#pragma once

#include "kernels/cpu/cpu.h"

/* FLOP/s of cpu->thread_count threads that only multiply and add `type` in registers, in cpu->isa:
 * the best of the short bursts that fit in `seconds`. 0 if the peak is unknown: for portable C, and
 * for bf16 on CPUs with AMX. */
double cpu_measure_peak_flops(const Cpu *cpu, DType type, double seconds);
