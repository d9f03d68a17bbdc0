/* Flushes denormals to zero inside a kernel. Arithmetic on them is many times slower on x86-64, and
 * decaying Adam moments and tiny probabilities reach them. The mode is per thread, so a kernel
 * restores it on return. */
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>

/* Returns the mode for restore_denormals. */
static inline unsigned flush_denormals(void) {
    constexpr int FLUSH_TO_ZERO = 0x8000;
    constexpr int DENORMALS_ARE_ZERO = 0x40;
    unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO);
    return mode;
}

static inline void restore_denormals(unsigned mode) { _mm_setcsr(mode); }
#else
static inline unsigned flush_denormals(void) { return 0; }
static inline void restore_denormals(unsigned mode) { (void)mode; }
#endif
