// The scalar functions of ir/functions.py on GNU vectors of LANES lanes, for gcc and clang.
//
// Define LANES as 4, 8 or 16 first. Any of them is right on any target, and the native one is fast.
// A name ends in the type it works on: add_f32, load_part_bf16, cast_i64_f32.
// T_t is an element in memory and vT a register. No register has lanes under 32 bits: vbool is a mask of 0 and -1,
// narrow integers are held extended to int32, and f16 and bf16 are held in vf32. Lanes of 64 bits fill two registers,
// which are the types hi64 and hf64. Comparing those gives a mask of their own width, a vhi64.
//
// prelude.py may define two more names. Source that does without them, as an older plan's does, means the same.
//   PAIRED          A vi64 or vf64 is a struct of its two registers, so it takes no operators and no subscripts.
//   NO_ELEMENTARY   The functions of vector_elementary.h are not needed.

#pragma once

#include <stdint.h>

#pragma GCC diagnostic ignored "-Wpsabi"  // Everything is static, so no vector crosses to other code.

#define INLINE static inline __attribute__((always_inline, unused))
// For a long function, which would keep the compiler busy if each call had a copy.
#define SHARED static __attribute__((noinline, const, unused))
#define COLD static __attribute__((cold, noinline, unused))
#define RARELY(condition) __builtin_expect(condition, 0)
#define UNROLL _Pragma("GCC unroll 16")

// The address may be past the end of its array, so it is never formed as a pointer into it.
#define PREFETCH(pointer, at) __builtin_prefetch((void *)((uintptr_t)(pointer) + (at) * sizeof(*(pointer))), 0, 2)
// Keeps the compiler from carrying loads over to the next step of a fold, in registers that the sums need.
#define END_OF_STEP __asm__ volatile("" ::: "memory")

#ifdef __has_builtin
#define HAS_BUILTIN(name) __has_builtin(name)
#else
#define HAS_BUILTIN(name) 0
#endif

// The instructions whose registers have exactly LANES lanes, if any. On x86 they are reached through builtins,
// because immintrin.h takes longer to parse than a kernel takes to compile.
#if LANES == 16 && defined(__AVX512F__) && defined(__AVX512DQ__)
#define ON_AVX512 1
#elif LANES == 8 && defined(__AVX2__)
#define ON_AVX2 1
#define X86(name) __builtin_ia32_##name##256
#elif LANES == 4 && defined(__SSE4_1__)
#define ON_SSE4 1
#define X86(name) __builtin_ia32_##name
#elif LANES == 4 && defined(__aarch64__)
#define ON_NEON 1
#include <arm_neon.h>
#endif

#if defined(__FMA__) || defined(__AVX512F__) || defined(__aarch64__) || defined(__FP_FAST_FMAF)
#define HAS_FMA 1
#endif

// EACH_LANE(f, x) is the list f(0, x), f(1, x) and so on.
#define TWO_LANES(f, x, i) f((i), x), f((i + 1), x)
#define FOUR_LANES(f, x, i) TWO_LANES(f, x, i), TWO_LANES(f, x, i + 2)
#define EIGHT_LANES(f, x, i) FOUR_LANES(f, x, i), FOUR_LANES(f, x, i + 4)
#if LANES == 4
#define HALF_OF_LANES TWO_LANES
#elif LANES == 8
#define HALF_OF_LANES FOUR_LANES
#elif LANES == 16
#define HALF_OF_LANES EIGHT_LANES
#else
#error "define LANES as 4, 8 or 16 before including vector.h"
#endif
#define EACH_LANE(f, x) HALF_OF_LANES(f, x, 0), HALF_OF_LANES(f, x, LANES / 2)
#define ELEMENT(i, v) v[i]
#define SAME(i, x) x
#define COUNT_FROM(i, x) (i + x)

// Lane i of the result is lane index(i, x) of a and b laid end to end. For 32-bit lanes.
#ifdef __clang__
#define SHUFFLE(a, b, index, x) __builtin_shufflevector(a, b, EACH_LANE(index, x))
#else
#define SHUFFLE(a, b, index, x) __builtin_shuffle(a, b, (vi32){EACH_LANE(index, x)})
#endif

typedef uint8_t bool_t, u8_t;
typedef int8_t i8_t;
typedef int16_t i16_t;
typedef int32_t i32_t;
typedef int64_t i64_t;
typedef uint16_t f16_t, bf16_t;
typedef float f32_t;
typedef double f64_t;

#define VECTOR(type, lanes) type __attribute__((vector_size(sizeof(type) * (lanes))))
typedef VECTOR(int32_t, LANES) vi32;
typedef VECTOR(uint32_t, LANES) vu32;
typedef VECTOR(float, LANES) vf32;
typedef vi32 vbool, vu8, vi8, vi16;
typedef VECTOR(int64_t, LANES / 2) vhi64;
typedef VECTOR(uint64_t, LANES / 2) vhu64;
typedef VECTOR(double, LANES / 2) vhf64;
typedef vhi64 half_i64;
typedef vhf64 half_f64;

// gcc keeps a vector that is wider than a register on the stack, wherever a loop carries it or a branch chooses it.
#ifdef PAIRED
typedef struct {
    vhi64 low, high;
} vi64;
typedef struct {
    vhf64 low, high;
} vf64;
#else
typedef VECTOR(int64_t, LANES) vi64;
typedef VECTOR(uint64_t, LANES) vu64;
typedef VECTOR(double, LANES) vf64;
#endif
typedef union {
    vi64 i64;
    vf64 f64;
    vhi64 halves_i64[2];
    vhf64 halves_f64[2];
    vi32 words[2];
} Wide;

// For sizes and positions. The divisor is positive.
INLINE int64_t floor_div(int64_t x, int64_t by) { return x / by - (x % by < 0); }
INLINE int64_t floor_mod(int64_t x, int64_t by) { return x % by + (x % by < 0 ? by : 0); }

#include "vector_lanes.h"
#include "vector_arithmetic.h"
#include "vector_casts.h"
#include "vector_division.h"
#include "vector_dots.h"
#include "vector_memory.h"
#include "vector_math.h"
#ifndef NO_ELEMENTARY
#include "vector_elementary.h"
#endif
