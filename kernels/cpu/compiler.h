/* What lets one source be compiled for several instruction sets, with no compiler flag. */
#pragma once

/* Lets one function use the named x86 features. The tests also build attention's AVX-512 code
 * against a portable model of the intrinsics. */
#if defined(__x86_64__) && !defined(AVX512_IS_MODELLED)
#define COMPILED_FOR(features) __attribute__((target(features)))
#else
#define COMPILED_FOR(features)
#endif

/* For plain C that inherits its caller's instruction set and constant arguments. */
#define INLINE static inline __attribute__((always_inline))

/* For the *_template.h files of attention/ and matmul/. Each instruction set has a .c file that
 * defines TARGET as COMPILED_FOR(its features) and includes them, to instantiate their functions. A
 * function with a register tile is never inlined, so that the tile can use every register. */
#define ISA_INLINE INLINE TARGET
#define ISA_NOINLINE static __attribute__((noinline)) TARGET

/* A tile stays in registers only if its loops are unrolled in full. Clang would take the number in
 * GCC's pragma as a factor, not as a limit. */
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
/* NOLINTNEXTLINE(bugprone-macro-parentheses): i is a name to declare */
#define UNROLLED_FOR(i, count) UNROLLED for (int i = 0; i < (count); i++)
