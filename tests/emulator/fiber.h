/* Fibers: cooperatively scheduled stacks on one host thread. On x86-64 a switch is a dozen
 * instructions; elsewhere it is swapcontext, which makes a system call. */
#pragma once

#include <cstddef>
#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace emulator {

/* A zeroed Fiber represents the host thread that first switches away from it. */
struct Fiber {
#if defined(__x86_64__)
    void *context;
#else
    ucontext_t context;
#endif
    void (*entry)();
    const void *stack;
    size_t stack_bytes;
};

/* `entry` runs at the first switch to the fiber, and never returns. */
void fiber_create(Fiber &fiber, void (*entry)());

/* Discards a suspended fiber's frames, without destructors: it starts again from `entry`. */
void fiber_restart(Fiber &fiber);

void fiber_switch(Fiber &from, Fiber &to);

} // namespace emulator
