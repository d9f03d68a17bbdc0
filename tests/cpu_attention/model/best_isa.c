/* Makes the tests try the modelled instruction sets. Only attention is modelled, so they must call
 * no other kernel. AVX2 still runs on the CPU itself. */
#include "kernels/cpu/cpu.h"

InstructionSet get_real_best_isa(void) __asm__("__real_cpu_get_best_isa");
InstructionSet get_modelled_best_isa(void) __asm__("__wrap_cpu_get_best_isa");

InstructionSet get_modelled_best_isa(void) {
    return get_real_best_isa() >= ISA_AVX2 ? ISA_AVX512_BF16 : get_real_best_isa();
}
