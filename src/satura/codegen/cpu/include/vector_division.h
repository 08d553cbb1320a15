// Part of vector.h: integer quotients and remainders. No target divides integer lanes, but each divides doubles, and
// the rounded quotient of two integers under 2^53 has the same whole part as the true one.

INLINE vi32 quotient_i32(vi32 a, vi32 b) {
    if (__builtin_constant_p(b[0])) return a / b;  // The compiler multiplies by a reciprocal.
    const vf64 quotient = div_f64(cast_i32_f64(a), cast_i32_f64(b));
    return narrowed_i32(low_f64(quotient), high_f64(quotient));
}

SHARED vhi64 long_quotient(vhi64 a, vhi64 b) {
    vhi64 quotient;
    UNROLL for (int i = 0; i < LANES / 2; i++) quotient[i] = a[i] / b[i];
    return quotient;
}

INLINE vhi64 quotient_hi64(vhi64 a, vhi64 b) {
    const vhu64 excess = (vhu64)((a + (1LL << 50)) | (b + (1LL << 50))) >> 51;
    if (RARELY(any_bool((vi32)excess != 0))) return long_quotient(a, b);
    return small_as_integer(trunc_hf64(small_as_double(a) / small_as_double(b)));
}

#define DIVISIONS(T)                                                                                    \
    /* 0 and -1 are the divisors that can trap. For both, the quotient is a * b and the remainder 0. */ \
    INLINE v##T can_trap_##T(v##T b) { return ((b + 1) & -2) == 0; }                                    \
    INLINE v##T safe_divisor_##T(v##T b) { return select_##T(can_trap_##T(b), splat_##T(1), b); }       \
    BINARY(truncdiv, T, select_##T(can_trap_##T(b), -a & b, quotient_##T(a, safe_divisor_##T(b))))      \
    BINARY(fmod, T, a - quotient_##T(a, safe_divisor_##T(b)) * safe_divisor_##T(b))                     \
    INLINE v##T rounded_up_##T(v##T rest, v##T b) { return (rest != 0) & ((rest ^ b) < 0); }            \
    INLINE v##T floordiv_##T(v##T a, v##T b) {                                                          \
        const v##T quotient = truncdiv_##T(a, b);                                                       \
        return quotient + (rounded_up_##T(a - quotient * b, b) & (b != 0));                             \
    }                                                                                                   \
    INLINE v##T mod_##T(v##T a, v##T b) {                                                               \
        const v##T rest = fmod_##T(a, b);                                                               \
        return rest + (rounded_up_##T(rest, b) & b);                                                    \
    }
DIVISIONS(i32)
DIVISIONS(hi64)
WIDE_BINARY(truncdiv, i64) WIDE_BINARY(floordiv, i64) WIDE_BINARY(fmod, i64) WIDE_BINARY(mod, i64)

#define NARROW_DIVISIONS(T) WRAPPED(truncdiv, T) WRAPPED(floordiv, T) IN_RANGE(mod, T) IN_RANGE(fmod, T)
NARROW_DIVISIONS(u8)
NARROW_DIVISIONS(i8)
NARROW_DIVISIONS(i16)
