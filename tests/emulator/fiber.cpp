#include "tests/emulator/fiber.h"

#include "tests/emulator/report.h"

#include <sys/mman.h>

/* Null without AddressSanitizer, which must be notified of every switch. */
extern "C" [[gnu::weak]] void __sanitizer_start_switch_fiber(void **, const void *, size_t);
extern "C" [[gnu::weak]] void __sanitizer_finish_switch_fiber(void *, const void **, size_t *);
extern "C" [[gnu::weak]] void __asan_unpoison_memory_region(const volatile void *, size_t);

#if defined(__x86_64__)
/* It ends with a jump, as the processor would mispredict a return. */
extern "C" void emulator_switch_stacks(void **from, void *const *to);
asm(R"(
    .pushsection .text
    .globl emulator_switch_stacks
emulator_switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
    .popsection
)");
#endif

namespace emulator {
namespace {

/* Not a power of two, so that the stacks' tops fall in different cache sets. */
constexpr size_t STACK_BYTES = (256 << 10) + 320;
constexpr size_t STACKS_PER_MAPPING = 256;

Fiber *source_fiber, *target_fiber;

char *allocate_stack() {
    static char *mapping;
    static size_t stack_count;
    if (stack_count % STACKS_PER_MAPPING == 0) {
        mapping = static_cast<char *>(
            mmap(nullptr, STACKS_PER_MAPPING * STACK_BYTES, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0));
        if (mapping == MAP_FAILED)
            report_fatal_error("mmap failed for the fiber stacks");
        madvise(mapping, STACKS_PER_MAPPING * STACK_BYTES, MADV_NOHUGEPAGE);
    }
    return mapping + stack_count++ % STACKS_PER_MAPPING * STACK_BYTES;
}

void finish_switch(void *sanitizer_state) {
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(sanitizer_state, &source_fiber->stack,
                                        &source_fiber->stack_bytes);
}

void start_fiber() {
    finish_switch(nullptr);
    target_fiber->entry();
}

void switch_stacks(Fiber &from, Fiber &to) {
#if defined(__x86_64__)
    emulator_switch_stacks(&from.context, &to.context);
#else
    swapcontext(&from.context, &to.context);
#endif
}

} // namespace

void fiber_create(Fiber &fiber, void (*entry)()) {
    fiber.entry = entry;
    fiber.stack = allocate_stack();
    fiber.stack_bytes = STACK_BYTES;
    fiber_restart(fiber);
}

void fiber_restart(Fiber &fiber) {
    char *stack = static_cast<char *>(const_cast<void *>(fiber.stack));
    if (__asan_unpoison_memory_region)
        __asan_unpoison_memory_region(stack, STACK_BYTES);
#if defined(__x86_64__)
    /* Six saved registers, where to jump, and a null return address. */
    void **frame = reinterpret_cast<void **>(stack + STACK_BYTES) - 8;
    frame[6] = reinterpret_cast<void *>(start_fiber);
    fiber.context = frame;
#else
    getcontext(&fiber.context);
    fiber.context.uc_stack.ss_sp = stack;
    fiber.context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&fiber.context, start_fiber, 0);
#endif
}

void fiber_switch(Fiber &from, Fiber &to) {
    target_fiber = &to;
    if (!__sanitizer_start_switch_fiber)
        return switch_stacks(from, to);
    void *sanitizer_state;
    source_fiber = &from;
    __sanitizer_start_switch_fiber(&sanitizer_state, to.stack, to.stack_bytes);
    switch_stacks(from, to);
    finish_switch(sanitizer_state);
}

} // namespace emulator
