// Part of vector.h: comparisons, the functions whose results are exact or correctly rounded, and folds.

#define UNARY(fn, T, result) \
    INLINE v##T fn##_##T(v##T a) { return result; }
#define BINARY(fn, T, result) \
    INLINE v##T fn##_##T(v##T a, v##T b) { return result; }
// `lane` is an expression for lane i.
#define BY_LANE(T, lane)                                                         \
    ({                                                                           \
        v##T out;                                                                \
        for (unsigned i = 0; i < sizeof out / sizeof out[0]; i++) out[i] = lane; \
        out;                                                                     \
    })
// A function of 64-bit lanes, from the one for their halves.
#define WIDE_UNARY(fn, T) UNARY(fn, T, paired_##T(fn##_h##T(low_##T(a)), fn##_h##T(high_##T(a))))
#define WIDE_BINARY(fn, T) \
    BINARY(fn, T, paired_##T(fn##_h##T(low_##T(a), low_##T(b)), fn##_h##T(high_##T(a), high_##T(b))))
#define WIDE_OPERATOR(fn, T, op) BINARY(fn, T, paired_##T(low_##T(a) op low_##T(b), high_##T(a) op high_##T(b)))

// Comparisons.

#define COMPARE_32(fn, T, op) \
    INLINE vbool fn##_##T(v##T a, v##T b) { return (vbool)(a op b); }
#define COMPARE_64(fn, T, op)                                                                   \
    INLINE vbool fn##_##T(v##T a, v##T b) {                                                     \
        return low_words((vi32)(low_##T(a) op low_##T(b)), (vi32)(high_##T(a) op high_##T(b))); \
    }
#define COMPARISONS(define, T) define(lt, T, <) define(le, T, <=) define(eq, T, ==) define(ne, T, !=)
COMPARISONS(COMPARE_32, u8)
COMPARISONS(COMPARE_32, i8)
COMPARISONS(COMPARE_32, i16)
COMPARISONS(COMPARE_32, i32)
COMPARISONS(COMPARE_32, f32)
COMPARISONS(COMPARE_64, i64)
COMPARISONS(COMPARE_64, f64)

// Bits.

#define BITWISE(T) UNARY(not, T, ~a) BINARY(and, T, a & b) BINARY(or, T, a | b) BINARY(xor, T, a ^ b)
BITWISE(bool)
BINARY(eq, bool, ~(a ^ b))
BINARY(ne, bool, a ^ b)

// Integers.

#define RING(T) UNARY(neg, T, -a) BINARY(add, T, a + b) BINARY(sub, T, a - b) BINARY(mul, T, a * b)
#define WIDE_RING(T)                                     \
    UNARY(neg, T, paired_##T(-low_##T(a), -high_##T(a))) \
    WIDE_OPERATOR(add, T, +) WIDE_OPERATOR(sub, T, -) WIDE_OPERATOR(mul, T, *)
#define INTEGER(T, Unsigned, bits)                                                      \
    UNARY(abs, T, select_##T(a < 0, -a, a))                                             \
    BINARY(max, T, select_##T(a < b, b, a))                                             \
    BINARY(min, T, select_##T(b < a, b, a))                                             \
    INLINE v##T is_shift_##T(v##T b) { return (b & -bits) == 0; }                       \
    BINARY(shl, T, is_shift_##T(b) & (v##T)((Unsigned)a << (Unsigned)(b & (bits - 1)))) \
    INLINE v##T bounded_shift_##T(v##T b) { return select_##T(is_shift_##T(b), b, splat_##T(bits - 1)); }
BITWISE(i32)
RING(i32)
INTEGER(i32, vu32, 32)
BINARY(shr, i32, a >> bounded_shift_i32(b))

INTEGER(hi64, vhu64, 64)
// AVX2 shifts 64-bit lanes only as unsigned ones.
BINARY(shr, hi64, (vhi64)((vhu64)(a ^ (a < 0)) >> (vhu64)bounded_shift_hi64(b)) ^ (a < 0))
UNARY(not, i64, paired_i64(~low_i64(a), ~high_i64(a)))
WIDE_OPERATOR(and, i64, &) WIDE_OPERATOR(or, i64, |) WIDE_OPERATOR(xor, i64, ^)
WIDE_RING(i64)
WIDE_UNARY(abs, i64) WIDE_BINARY(max, i64) WIDE_BINARY(min, i64) WIDE_BINARY(shl, i64) WIDE_BINARY(shr, i64)

// Narrow integers compute in 32 bits, then wrap the results that can leave their range.
UNARY(wrap, u8, a & 0xff)
UNARY(wrap, i8, (vi32)((vu32)a << 24) >> 24)
UNARY(wrap, i16, (vi32)((vu32)a << 16) >> 16)
#define WRAPPED_UNARY(fn, T) UNARY(fn, T, wrap_##T(fn##_i32(a)))
#define WRAPPED(fn, T) BINARY(fn, T, wrap_##T(fn##_i32(a, b)))
#define IN_RANGE(fn, T) BINARY(fn, T, fn##_i32(a, b))
#define NARROW_INTEGER(T)                                             \
    WRAPPED_UNARY(neg, T) WRAPPED_UNARY(abs, T) WRAPPED_UNARY(not, T) \
    WRAPPED(add, T) WRAPPED(sub, T) WRAPPED(mul, T) WRAPPED(shl, T)   \
    IN_RANGE(max, T) IN_RANGE(min, T) IN_RANGE(shr, T) IN_RANGE(and, T) IN_RANGE(or, T) IN_RANGE(xor, T)
NARROW_INTEGER(u8)
NARROW_INTEGER(i8)
NARROW_INTEGER(i16)

// Floats: first what has an instruction of its own on some target.

enum { CURRENT_ROUNDING = 4, NOT_LESS = 5, ORDERED = 7 };  // Operands of AVX-512 builtins.

#if HAS_FMA && HAS_BUILTIN(__builtin_elementwise_fma)
#define FMA_32 __builtin_elementwise_fma
#define FMA_64 __builtin_elementwise_fma
#elif ON_AVX512
#define FMA_32(a, b, c) __builtin_ia32_vfmaddps512_mask(a, b, c, -1, CURRENT_ROUNDING)
#define FMA_64(a, b, c) __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, CURRENT_ROUNDING)
#elif defined(X86) && defined(__FMA__)
#define FMA_32 X86(vfmaddps)
#define FMA_64 X86(vfmaddpd)
#elif ON_NEON
#define FMA_32(a, b, c) (vf32) vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b)
#define FMA_64(a, b, c) (vhf64) vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b)
#endif

#ifdef FMA_32
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return FMA_32(a, b, c); }
INLINE vhf64 fma_hf64(vhf64 a, vhf64 b, vhf64 c) { return FMA_64(a, b, c); }
#elif HAS_FMA
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return BY_LANE(f32, __builtin_fmaf(a[i], b[i], c[i])); }
INLINE vhf64 fma_hf64(vhf64 a, vhf64 b, vhf64 c) { return BY_LANE(hf64, __builtin_fma(a[i], b[i], c[i])); }
#else
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return a * b + c; }
INLINE vhf64 fma_hf64(vhf64 a, vhf64 b, vhf64 c) { return a * b + c; }
#endif

// For unrolled folds, where gcc would move sums from register to register and run out of registers.
#if (ON_AVX512 || (ON_AVX2 && defined(__FMA__))) && !defined(__clang__)
#define FMA_IN_PLACE(T, instruction)                                            \
    INLINE v##T fma_in_place_##T(v##T a, v##T b, v##T c) {                      \
        __asm__ volatile(instruction " %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); \
        return c;                                                               \
    }
FMA_IN_PLACE(f32, "vfmadd231ps")
FMA_IN_PLACE(hf64, "vfmadd231pd")
#else
#define fma_in_place_f32 fma_f32
#define fma_in_place_hf64 fma_hf64
#endif
#define WIDE_FMA(fn)                                                              \
    INLINE vf64 fn##_f64(vf64 a, vf64 b, vf64 c) {                                \
        const vhf64 low = fn##_hf64(low_f64(a), low_f64(b), low_f64(c));          \
        return paired_f64(low, fn##_hf64(high_f64(a), high_f64(b), high_f64(c))); \
    }
WIDE_FMA(fma)
WIDE_FMA(fma_in_place)

// at_least(a, b) and at_most(a, b) are one instruction. They keep a NaN in a, but may lose one in b.
#if ON_AVX512 && defined(__clang__)
BINARY(at_least, f32, __builtin_ia32_maxps512(b, a, CURRENT_ROUNDING))
BINARY(at_most, f32, __builtin_ia32_minps512(b, a, CURRENT_ROUNDING))
#elif ON_AVX512
BINARY(at_least, f32, __builtin_ia32_maxps512_mask(b, a, a, -1, CURRENT_ROUNDING))
BINARY(at_most, f32, __builtin_ia32_minps512_mask(b, a, a, -1, CURRENT_ROUNDING))
#elif defined(X86)
BINARY(at_least, f32, X86(maxps)(b, a))
BINARY(at_most, f32, X86(minps)(b, a))
#elif ON_NEON
BINARY(at_least, f32, (vf32)vmaxq_f32((float32x4_t)a, (float32x4_t)b))
BINARY(at_most, f32, (vf32)vminq_f32((float32x4_t)a, (float32x4_t)b))
#else
BINARY(at_least, f32, select_f32(lt_f32(a, b), b, a))
BINARY(at_most, f32, select_f32(lt_f32(b, a), b, a))
#endif
#ifdef X86
BINARY(at_least, hf64, X86(maxpd)(b, a))
BINARY(at_most, hf64, X86(minpd)(b, a))
#else
BINARY(at_least, hf64, select_hf64(a < b, b, a))
BINARY(at_most, hf64, select_hf64(b < a, b, a))
#endif

#if ON_NEON
#define KEEP_NAN(bound, x86, a, b) bound(a, b)
#elif ON_AVX512 && !defined(__clang__)
#define KEEP_NAN(bound, x86, a, b)                  \
    (__builtin_constant_p(b)                        \
         ? select_f32(eq_f32(b, b), bound(a, b), b) \
         : x86(b, a, b, __builtin_ia32_cmpps512_mask(b, b, ORDERED, -1, CURRENT_ROUNDING), CURRENT_ROUNDING))
#elif ON_AVX512
#define KEEP_NAN(bound, x86, a, b) select_f32(eq_f32(b, b), bound(a, b), b)  // Becomes the instruction's mask.
#else
#define KEEP_NAN(bound, x86, a, b) (vf32)((vi32)bound(a, b) | ne_f32(b, b))  // All ones is a NaN.
#endif
// A constant goes second, where the test for NaN folds away: a ReLU is one instruction.
#define EXTREME(bound, x86) (__builtin_constant_p(a[0]) ? KEEP_NAN(bound, x86, b, a) : KEEP_NAN(bound, x86, a, b))
BINARY(max, f32, EXTREME(at_least_f32, __builtin_ia32_maxps512_mask))
BINARY(min, f32, EXTREME(at_most_f32, __builtin_ia32_minps512_mask))
BINARY(max, hf64, (vhf64)((vhi64)at_least_hf64(a, b) | (b != b)))
BINARY(min, hf64, (vhf64)((vhi64)at_most_hf64(a, b) | (b != b)))
WIDE_BINARY(max, f64)
WIDE_BINARY(min, f64)

// For one register of either type: `x86` ends the names of x86's instructions, and `neon` those of NEON's.
#if HAS_BUILTIN(__builtin_elementwise_sqrt)
#define SQRT(T, x86, neon, Neon, libm) __builtin_elementwise_sqrt(a)
#elif ON_AVX512 && defined(__clang__)
#define SQRT(T, x86, neon, Neon, libm) __builtin_ia32_sqrt##x86##512(a, CURRENT_ROUNDING)
#elif ON_AVX512
#define SQRT(T, x86, neon, Neon, libm) __builtin_ia32_sqrt##x86##512_mask(a, a, -1, CURRENT_ROUNDING)
#elif defined(X86)
#define SQRT(T, x86, neon, Neon, libm) X86(sqrt##x86)(a)
#elif ON_NEON
#define SQRT(T, x86, neon, Neon, libm) (v##T) vsqrtq_##neon((Neon)a)
#else
#define SQRT(T, x86, neon, Neon, libm) BY_LANE(T, __builtin_##libm(a[i]))
#endif
UNARY(sqrt, f32, SQRT(f32, ps, f32, float32x4_t, sqrtf))
UNARY(sqrt, hf64, SQRT(hf64, pd, f64, float64x2_t, sqrt))
WIDE_UNARY(sqrt, f64)

#if ON_AVX512
#define ROUND(T, x86, mode, neon, Neon, libm) __builtin_ia32_rndscale##x86##_mask(a, mode, a, -1, CURRENT_ROUNDING)
#elif defined(X86)
#define ROUND(T, x86, mode, neon, Neon, libm) X86(round##x86)(a, mode)
#elif ON_NEON
#define ROUND(T, x86, mode, neon, Neon, libm) (v##T) neon((Neon)a)
#else
#define ROUND(T, x86, mode, neon, Neon, libm) BY_LANE(T, __builtin_##libm(a[i]))
#endif
#define ROUNDING(fn, libm, mode, neon)                                     \
    UNARY(fn, f32, ROUND(f32, ps, mode, neon##_f32, float32x4_t, libm##f)) \
    UNARY(fn, hf64, ROUND(hf64, pd, mode, neon##_f64, float64x2_t, libm))  \
    WIDE_UNARY(fn, f64)
ROUNDING(round, rint, 8, vrndnq)
ROUNDING(floor, floor, 9, vrndmq)
ROUNDING(ceil, ceil, 10, vrndpq)
ROUNDING(trunc, trunc, 11, vrndq)

#define FLOAT(T, Bits, bits)                         \
    UNARY(recip, T, 1 / a)                           \
    UNARY(abs, T, (v##T)((Bits)a & INT##bits##_MAX)) \
    BINARY(copysign, T, (v##T)((Bits)abs_##T(a) | ((Bits)b & INT##bits##_MIN)))
RING(f32)
BINARY(div, f32, a / b)
FLOAT(f32, vi32, 32)
FLOAT(hf64, vhi64, 64)
WIDE_RING(f64)
WIDE_OPERATOR(div, f64, /)
WIDE_UNARY(recip, f64) WIDE_UNARY(abs, f64) WIDE_BINARY(copysign, f64)

INLINE vi32 reinterpret_f32(vf32 a) { return (vi32)a; }
INLINE vf32 reinterpret_i32(vi32 a) { return (vf32)a; }
INLINE vi64 reinterpret_f64(vf64 a) { return paired_i64((vhi64)low_f64(a), (vhi64)high_f64(a)); }
INLINE vf64 reinterpret_i64(vi64 a) { return paired_f64((vhf64)low_i64(a), (vhf64)high_i64(a)); }

// Folds across the lanes, with the result in all of them.

#define EXCHANGED_32(T, distance) (v##T) exchange_32((vi32)a, distance)
#define EXCHANGED_64(T, distance) exchange_##T(a, distance)
#define exchange_i64 exchange_64
INLINE vf64 exchange_f64(vf64 a, int distance) { return reinterpret_i64(exchange_64(reinterpret_f64(a), distance)); }
#define FOLD_STEP(fn, T, bits, distance) a = fn##_##T(a, EXCHANGED_##bits(T, distance));
#define FOLD(fn, T, bits)                        \
    INLINE v##T fold_##fn##_##T(v##T a) {        \
        if (LANES > 8) FOLD_STEP(fn, T, bits, 8) \
        if (LANES > 4) FOLD_STEP(fn, T, bits, 4) \
        FOLD_STEP(fn, T, bits, 2)                \
        FOLD_STEP(fn, T, bits, 1)                \
        return a;                                \
    }
#define BIT_FOLDS(T, bits) FOLD(and, T, bits) FOLD(or, T, bits)
#define NUMBER_FOLDS(T, bits) FOLD(add, T, bits) FOLD(mul, T, bits) FOLD(max, T, bits) FOLD(min, T, bits)
#define NARROW_FOLD(fn, T) UNARY(fold_##fn, T, wrap_##T(fold_##fn##_i32(a)))
#define NARROW_FOLDS(T)                                         \
    NARROW_FOLD(add, T) NARROW_FOLD(mul, T) NARROW_FOLD(max, T) \
    NARROW_FOLD(min, T) NARROW_FOLD(and, T) NARROW_FOLD(or, T)
BIT_FOLDS(bool, 32)
BIT_FOLDS(i32, 32)
BIT_FOLDS(i64, 64)
NUMBER_FOLDS(i32, 32)
NUMBER_FOLDS(i64, 64)
NUMBER_FOLDS(f32, 32)
NUMBER_FOLDS(f64, 64)
NARROW_FOLDS(u8)
NARROW_FOLDS(i8)
NARROW_FOLDS(i16)
