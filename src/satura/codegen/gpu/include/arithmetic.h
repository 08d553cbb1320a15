// Part of the preludes of CUDA and Metal: the scalar functions of ir/functions.py that need no library.
// A name ends in the type that it works on. R is the register that holds it: i32 for the narrow integers, extended.

#define UNARY(fn, T, R, result) \
    INLINE R fn##T(R a) { return result; }
#define BINARY(fn, T, R, result) \
    INLINE R fn##T(R a, R b) { return result; }
#define COMPARISON(fn, T, R, op) \
    INLINE bool fn##T(R a, R b) { return a op b; }
#define ANY_TYPE(T, R)                                  \
    COMPARISON(eq_, T, R, ==) COMPARISON(ne_, T, R, !=) \
    INLINE R select_##T(bool condition, R a, R b) { return condition ? a : b; }
#define NUMBER(T, R) ANY_TYPE(T, R) COMPARISON(lt_, T, R, <) COMPARISON(le_, T, R, <=)

ANY_TYPE(bool, bool)
UNARY(not_, bool, bool, !a)
BINARY(and_, bool, bool, a && b)
BINARY(or_, bool, bool, a || b)
BINARY(xor_, bool, bool, a != b)

// Integers. Signed overflow is undefined, so what can overflow is done in U, the unsigned twin of R, and then wrapped.

UNARY(wrap_, u8, i32, a & 0xff)
UNARY(wrap_, i8, i32, i32((signed char)a))
UNARY(wrap_, i16, i32, i32(short(a)))
UNARY(wrap_, i32, i32, a)
UNARY(wrap_, i64, i64, a)

#define INTEGER(T, R, U, bits)                                                                       \
    NUMBER(T, R)                                                                                     \
    UNARY(not_, T, R, wrap_##T(~a))                                                                  \
    UNARY(neg_, T, R, wrap_##T(R(U(0) - U(a))))                                                      \
    UNARY(abs_, T, R, a < 0 ? neg_##T(a) : a)                                                        \
    BINARY(and_, T, R, a & b)                                                                        \
    BINARY(or_, T, R, a | b)                                                                         \
    BINARY(xor_, T, R, a ^ b)                                                                        \
    BINARY(add_, T, R, wrap_##T(R(U(a) + U(b))))                                                     \
    BINARY(sub_, T, R, wrap_##T(R(U(a) - U(b))))                                                     \
    BINARY(mul_, T, R, wrap_##T(R(U(a) * U(b))))                                                     \
    BINARY(max_, T, R, a < b ? b : a)                                                                \
    BINARY(min_, T, R, b < a ? b : a)                                                                \
    BINARY(shl_, T, R, U(b) < bits ? wrap_##T(R(U(a) << b)) : R(0))                                  \
    BINARY(shr_, T, R, a >> (U(b) < bits ? b : R(bits - 1)))                                         \
    /* Dividing by 0 or -1 can be undefined. For both, the quotient is a * b and the remainder 0. */ \
    BINARY(truncdiv_, T, R, U(b) + 1 < 2 ? mul_##T(a, b) : a / b)                                    \
    BINARY(fmod_, T, R, U(b) + 1 < 2 ? R(0) : a % b)                                                 \
    INLINE bool rounded_up_##T(R rest, R b) { return rest != 0 && (rest ^ b) < 0; }                  \
    BINARY(floordiv_, T, R, truncdiv_##T(a, b) - R(rounded_up_##T(fmod_##T(a, b), b)))               \
    BINARY(mod_, T, R, fmod_##T(a, b) + (rounded_up_##T(fmod_##T(a, b), b) ? b : R(0)))
INTEGER(u8, i32, u32, 32)
INTEGER(i8, i32, u32, 32)
INTEGER(i16, i32, u32, 32)
INTEGER(i32, i32, u32, 32)
INTEGER(i64, i64, u64, 64)

// Floats.

#define EXTREMES(T)                             \
    BINARY(max_, T, T, a < b || b != b ? b : a) \
    BINARY(min_, T, T, b < a || b != b ? b : a)
#define FLOAT(T)                                                                                                \
    NUMBER(T, T)                                                                                                \
    UNARY(neg_, T, T, -a)                                                                                       \
    UNARY(recip_, T, T, T(1) / a)                                                                               \
    BINARY(add_, T, T, a + b)                                                                                   \
    BINARY(sub_, T, T, a - b)                                                                                   \
    BINARY(mul_, T, T, a * b)                                                                                   \
    BINARY(div_, T, T, a / b)                                                                                   \
    INLINE bool rounded_up_##T(T rest, T b) { return rest != T(0) && (rest < T(0)) != (b < T(0)); }             \
    INLINE T mod_##T(T a, T b) {                                                                                \
        const T rest = fmod_##T(a, b);                                                                          \
        return rounded_up_##T(rest, b) ? rest + b : rest;                                                       \
    }                                                                                                           \
    /* Through the exact remainder, since a / b can round up to a whole number: 1 // 0.1 is 9. */               \
    INLINE T floordiv_##T(T a, T b) {                                                                           \
        if (b == T(0)) return a / b;                                                                            \
        const T rest = fmod_##T(a, b), towards_zero = (a - rest) / b;                                           \
        const T close = rounded_up_##T(rest, b) ? towards_zero - T(1) : towards_zero, below = floor_##T(close); \
        return close == T(0) ? copysign_##T(T(0), a / b) : close - below > T(0.5f) ? below + T(1) : below;      \
    }
FLOAT(f32)
#ifndef HAS_EXTREMES_AND_BF16
EXTREMES(f32)
#endif
#ifdef HAS_F64
FLOAT(f64)
EXTREMES(f64)
#endif

// Symbolic sizes. A kernel is given the values of those symbols that it mentions. Divisors are positive.

template <int N> struct Sizes {
    i64 at[N];
};
template <typename A, typename B> INLINE auto floor_div(A a, B b) -> decltype(a / b) { return a / b - (a % b < 0); }
template <typename A, typename B> INLINE auto floor_mod(A a, B b) -> decltype(a / b) { return a - floor_div(a, b) * b; }
