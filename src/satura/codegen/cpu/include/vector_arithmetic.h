// Part of vector.h: comparisons, the functions whose results are exact or correctly rounded, and folds.

#define UNARY(fn, T, result) \
    INLINE v##T fn##_##T(v##T a) { return result; }
#define BINARY(fn, T, result) \
    INLINE v##T fn##_##T(v##T a, v##T b) { return result; }
// `lane` is an expression for lane i.
#define BY_LANE(T, lane)                               \
    ({                                                 \
        v##T out;                                      \
        for (int i = 0; i < LANES; i++) out[i] = lane; \
        out;                                           \
    })

// Comparisons.

#define COMPARE_32(fn, T, op) \
    INLINE vbool fn##_##T(v##T a, v##T b) { return (vbool)(a op b); }
#define COMPARE_64(fn, T, op)                                                                                     \
    INLINE vbool fn##_##T(v##T a, v##T b) {                                                                       \
        const Wide x = {.T = a}, y = {.T = b};                                                                    \
        return low_words((vi32)(x.halves_##T[0] op y.halves_##T[0]), (vi32)(x.halves_##T[1] op y.halves_##T[1])); \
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
#define INTEGER(T, bits)                                                                                             \
    BITWISE(T)                                                                                                       \
    RING(T)                                                                                                          \
    UNARY(abs, T, select_##T(lt_##T(a, (v##T){0}), -a, a))                                                           \
    BINARY(max, T, select_##T(lt_##T(a, b), b, a))                                                                   \
    BINARY(min, T, select_##T(lt_##T(b, a), b, a))                                                                   \
    INLINE vbool is_shift_##T(v##T b) { return eq_##T(b & -bits, (v##T){0}); }                                       \
    BINARY(shl, T, select_##T(is_shift_##T(b), (v##T)((vu##bits)a << (vu##bits)(b & (bits - 1))), (v##T){0}))        \
    BINARY(shr, T, a >> select_##T(is_shift_##T(b), b, splat_##T(bits - 1)))                                         \
    /* 0 and -1 are the divisors that can trap. For both, the quotient is a * b and the remainder 0. */              \
    INLINE vbool can_trap_##T(v##T b) { return eq_##T((b + 1) & -2, (v##T){0}); }                                    \
    INLINE v##T safe_divisor_##T(v##T b) { return select_##T(can_trap_##T(b), splat_##T(1), b); }                    \
    BINARY(truncdiv, T, select_##T(can_trap_##T(b), -a & b, a / safe_divisor_##T(b)))                                \
    BINARY(fmod, T, a % safe_divisor_##T(b))                                                                         \
    INLINE vbool rounded_up_##T(v##T rest, v##T b) { return ne_##T(rest, (v##T){0}) & lt_##T(rest ^ b, (v##T){0}); } \
    INLINE v##T floordiv_##T(v##T a, v##T b) {                                                                       \
        const v##T quotient = truncdiv_##T(a, b);                                                                    \
        return select_##T(rounded_up_##T(fmod_##T(a, b), b), quotient - 1, quotient);                                \
    }                                                                                                                \
    INLINE v##T mod_##T(v##T a, v##T b) {                                                                            \
        const v##T rest = fmod_##T(a, b);                                                                            \
        return select_##T(rounded_up_##T(rest, b), rest + b, rest);                                                  \
    }
INTEGER(i32, 32)
INTEGER(i64, 64)

// Narrow integers compute in 32 bits, then wrap the results that can leave their range.
UNARY(wrap, u8, a & 0xff)
UNARY(wrap, i8, (vi32)((vu32)a << 24) >> 24)
UNARY(wrap, i16, (vi32)((vu32)a << 16) >> 16)
#define WRAPPED_UNARY(fn, T) UNARY(fn, T, wrap_##T(fn##_i32(a)))
#define WRAPPED(fn, T) BINARY(fn, T, wrap_##T(fn##_i32(a, b)))
#define IN_RANGE(fn, T) BINARY(fn, T, fn##_i32(a, b))
#define NARROW_INTEGER(T)                                                        \
    WRAPPED_UNARY(neg, T) WRAPPED_UNARY(abs, T) WRAPPED_UNARY(not, T)            \
    WRAPPED(add, T) WRAPPED(sub, T) WRAPPED(mul, T) WRAPPED(shl, T)              \
    WRAPPED(truncdiv, T) WRAPPED(floordiv, T) IN_RANGE(mod, T) IN_RANGE(fmod, T) \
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
#define FMA_64(a, b, c) (half_f64) vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b)
#endif

#ifdef FMA_32
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return FMA_32(a, b, c); }
INLINE vf64 fma_f64(vf64 a, vf64 b, vf64 c) {
    const Wide x = {.f64 = a}, y = {.f64 = b}, z = {.f64 = c};
    return (Wide){.halves_f64 = {FMA_64(x.halves_f64[0], y.halves_f64[0], z.halves_f64[0]),
                                 FMA_64(x.halves_f64[1], y.halves_f64[1], z.halves_f64[1])}}.f64;
}
#elif HAS_FMA
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return BY_LANE(f32, __builtin_fmaf(a[i], b[i], c[i])); }
INLINE vf64 fma_f64(vf64 a, vf64 b, vf64 c) { return BY_LANE(f64, __builtin_fma(a[i], b[i], c[i])); }
#else
INLINE vf32 fma_f32(vf32 a, vf32 b, vf32 c) { return a * b + c; }
INLINE vf64 fma_f64(vf64 a, vf64 b, vf64 c) { return a * b + c; }
#endif

// fma_f32 for unrolled folds, where gcc would move sums from register to register and run out of registers.
#if (ON_AVX512 || (ON_AVX2 && defined(__FMA__))) && !defined(__clang__)
INLINE vf32 fma_in_place_f32(vf32 a, vf32 b, vf32 c) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}
#else
#define fma_in_place_f32 fma_f32
#endif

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
BINARY(max, f64, select_f64(lt_f64(a, b) | ne_f64(b, b), b, a))
BINARY(min, f64, select_f64(lt_f64(b, a) | ne_f64(b, b), b, a))

#if HAS_BUILTIN(__builtin_elementwise_sqrt)
UNARY(sqrt, f32, __builtin_elementwise_sqrt(a))
#elif ON_AVX512 && defined(__clang__)
UNARY(sqrt, f32, __builtin_ia32_sqrtps512(a, CURRENT_ROUNDING))
#elif ON_AVX512
UNARY(sqrt, f32, __builtin_ia32_sqrtps512_mask(a, a, -1, CURRENT_ROUNDING))
#elif defined(X86)
UNARY(sqrt, f32, X86(sqrtps)(a))
#elif ON_NEON
UNARY(sqrt, f32, (vf32)vsqrtq_f32((float32x4_t)a))
#else
UNARY(sqrt, f32, BY_LANE(f32, __builtin_sqrtf(a[i])))
#endif
UNARY(sqrt, f64, BY_LANE(f64, __builtin_sqrt(a[i])))

#if ON_AVX512
#define ROUND_32(libm, x86, neon) __builtin_ia32_rndscaleps_mask(a, x86, a, -1, CURRENT_ROUNDING)
#elif defined(X86)
#define ROUND_32(libm, x86, neon) X86(roundps)(a, x86)
#elif ON_NEON
#define ROUND_32(libm, x86, neon) (vf32) neon((float32x4_t)a)
#else
#define ROUND_32(libm, x86, neon) BY_LANE(f32, __builtin_##libm##f(a[i]))
#endif
#define ROUNDING(fn, libm, x86, neon) \
    UNARY(fn, f32, ROUND_32(libm, x86, neon)) UNARY(fn, f64, BY_LANE(f64, __builtin_##libm(a[i])))
ROUNDING(round, rint, 8, vrndnq_f32)
ROUNDING(floor, floor, 9, vrndmq_f32)
ROUNDING(ceil, ceil, 10, vrndpq_f32)
ROUNDING(trunc, trunc, 11, vrndq_f32)

#define FLOAT(T, bits, scalar_fmod)                                                                                  \
    RING(T)                                                                                                          \
    BINARY(div, T, a / b)                                                                                            \
    UNARY(recip, T, 1 / a)                                                                                           \
    UNARY(abs, T, (v##T)((vi##bits)a & INT##bits##_MAX))                                                             \
    BINARY(copysign, T, (v##T)((vi##bits)abs_##T(a) | ((vi##bits)b & INT##bits##_MIN)))                              \
    BINARY(fmod, T, BY_LANE(T, scalar_fmod(a[i], b[i])))                                                             \
    INLINE vbool rounded_up_##T(v##T rest, v##T b) {                                                                 \
        return ne_##T(rest, (v##T){0}) & (lt_##T(rest, (v##T){0}) ^ lt_##T(b, (v##T){0}));                           \
    }                                                                                                                \
    INLINE v##T mod_##T(v##T a, v##T b) {                                                                            \
        const v##T rest = fmod_##T(a, b);                                                                            \
        return select_##T(rounded_up_##T(rest, b), rest + b, rest);                                                  \
    }                                                                                                                \
    /* Through the exact remainder, since a / b can round up to a whole number: 1 // 0.1 is 9. */                    \
    INLINE v##T floordiv_##T(v##T a, v##T b) {                                                                       \
        const v##T zero = {0}, rest = fmod_##T(a, b), towards_zero = (a - rest) / b;                                 \
        const v##T near = select_##T(rounded_up_##T(rest, b), towards_zero - 1, towards_zero);                       \
        const v##T below = floor_##T(near);                                                                          \
        const v##T whole = select_##T(lt_##T(splat_##T(0.5), near - below), below + 1, below);                       \
        return select_##T(eq_##T(b, zero), a / b, select_##T(eq_##T(near, zero), copysign_##T(zero, a / b), whole)); \
    }
FLOAT(f32, 32, __builtin_fmodf)
FLOAT(f64, 64, __builtin_fmod)

// Folds across the lanes, with the result in all of them.

#define FOLD_STEP(fn, T, bits, distance) a = fn##_##T(a, (v##T)exchange_##bits((vi##bits)a, distance));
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
