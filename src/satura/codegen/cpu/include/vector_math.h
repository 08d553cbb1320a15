// Part of vector.h: the transcendental functions that networks spend their time in, tuned for float32.
// vector_elementary.h has the rest. A lane's result never depends on the other lanes.

#include "vector_coefficients.h"

// Adding this to a small number rounds it to an integer, which then stands in the low bits of the sum.
#define ROUNDER 0x1.8p23f
#define LOG2_E 1.44269504f
#define LN_2 0.693147181f
#define HALF_ROOT_PI 0.886226925f

// Each function also comes as `fn_each_f32(x, n)`, which replaces up to SIDE_BY_SIDE vectors. It takes a step in all
// of them before the next. A core looks only so far ahead, and one long chain after another would leave its units idle.
#define SIDE_BY_SIDE 4
#define ALONE(fn)                   \
    INLINE vf32 fn##_f32(vf32 x) {  \
        fn##_each_f32(&x, 1);       \
        return x;                   \
    }
#if ON_AVX512 || defined(X86)
#define IN_ORDER(v) __asm__ volatile("" : "+v"(v))  // Or the compiler would put the chains back in a row.
#else
#define IN_ORDER(v)
#endif
#define STEP(v, value)                   \
    UNROLL for (int i = 0; i < n; i++) { \
        v[i] = value;                    \
        if (n > 1) IN_ORDER(v[i]);       \
    }

INLINE void horner_each(vf32 *sum, const vf32 *x, int n, const float *coefficients, int count, float scale) {
    STEP(sum, fma_f32(splat_f32(scale * coefficients[count - 1]), x[i], splat_f32(scale * coefficients[count - 2])))
    UNROLL for (int at = count - 3; at >= 0; at--)
        STEP(sum, fma_f32(sum[i], x[i], splat_f32(scale * coefficients[at])))
}
#define POLYNOMIALS(sum, table, x, scale) horner_each(sum, x, n, table, sizeof table / sizeof(float), scale)

// x + k * factor
INLINE vf32 add_multiple(vf32 x, vf32 k, float factor) { return fma_f32(k, splat_f32(factor), x); }
INLINE vf32 with_sign_of(vf32 x, vf32 size) { return (vf32)((vi32)size | ((vi32)x & INT32_MIN)); }
// The float whose exponent field is the low bits of `rounded`.
INLINE vf32 as_exponent(vf32 rounded) { return (vf32)((vu32)rounded << 23); }

// exp(x) = 2^k exp(r), where r = x - k log(2) is small. This gives scale * exp(r), and ROUNDER + bias + k in `rounded`.
// If x is a rounded difference, one part of log(2) errs far less than that rounding.
INLINE void exp_of_rest(vf32 *x, vf32 *rounded, int n, float bias, float scale, int is_difference) {
    vf32 sum[SIDE_BY_SIDE];
    STEP(rounded, add_multiple(splat_f32(ROUNDER + bias), x[i], LOG2_E))
    STEP(sum, rounded[i] - (ROUNDER + bias))
    STEP(x, add_multiple(x[i], sum[i], is_difference ? -LN_2 : -TABLE_LN2[0]))
    if (!is_difference) STEP(x, add_multiple(x[i], sum[i], -TABLE_LN2[1]))
    POLYNOMIALS(sum, TABLE_EXP, x, scale);
    STEP(x, fma_f32(sum[i], x[i], splat_f32(scale)))
}

#if ON_AVX512
// For x up to 89. Below `least` the result is zero without an underflow, which is slow on many processors.
INLINE void exp_above(vf32 *x, int n, float least, int is_difference) {
    vf32 rounded[SIDE_BY_SIDE];
    uint16_t alive[SIDE_BY_SIDE];
    UNROLL for (int i = 0; i < n; i++)
        alive[i] = __builtin_ia32_cmpps512_mask(x[i], splat_f32(least), NOT_LESS, -1, CURRENT_ROUNDING);
    exp_of_rest(x, rounded, n, 0, 1, is_difference);
    STEP(x, __builtin_ia32_scalefps512_mask(x[i], rounded[i] - ROUNDER, (vf32){0}, alive[i], CURRENT_ROUNDING))
}
#endif

INLINE void exp_each_f32(vf32 *x, int n) {
#if ON_AVX512
    STEP(x, at_most_f32(x[i], splat_f32(89)))
    exp_above(x, n, -104, 0);
#else
    // 2^k spans more than a float can, so it comes in two factors. At the lower bound k is -151, and the first is 0.
    vf32 rounded[SIDE_BY_SIDE], second[SIDE_BY_SIDE];
#ifdef X86
    STEP(second, X86(blendvps)(splat_f32(4), splat_f32(0x1p-24f), x[i]))
#else
    STEP(second, select_f32(lt_f32(x[i], (vf32){0}), splat_f32(0x1p-24f), splat_f32(4)))
#endif
    STEP(x, at_least_f32(at_most_f32(x[i], splat_f32(89)), splat_f32(-104.5f)))
    exp_of_rest(x, rounded, n, 254, 1, 0);
    STEP(x, x[i] * (vf32)((vu32)as_exponent(rounded[i]) - (vu32)second[i]) * second[i])
#endif
}
ALONE(exp)

// In fewer steps, for a difference that is at most 0 or NaN. The constant second factor goes into the polynomial.
INLINE void exp_nonpositive_each_f32(vf32 *x, int n) {
#if ON_AVX512
    exp_above(x, n, -104, 1);
#else
    vf32 rounded[SIDE_BY_SIDE];
    STEP(x, at_least_f32(x[i], splat_f32(-104.5f)))
    exp_of_rest(x, rounded, n, 151, 0x1p-24f, 1);
    STEP(x, x[i] * as_exponent(rounded[i]))
#endif
}
ALONE(exp_nonpositive)

// The same for x above -87, and zero below about -88, so that hardly any result is subnormal.
INLINE void exp_weight_each_f32(vf32 *x, int n) {
#if ON_AVX512
    exp_above(x, n, -87, 1);
#else
    vf32 rounded[SIDE_BY_SIDE];
    STEP(x, at_least_f32(x[i], splat_f32(-88)))  // There k is -127, whose exponent field makes a zero.
    exp_of_rest(x, rounded, n, 127, 1, 1);
    STEP(x, x[i] * as_exponent(rounded[i]))
#endif
}
ALONE(exp_weight)

// Added to 1, it gives the same bits as exp. It need not reach down far, so 2^k comes in one factor, and a constant 2.
INLINE void exp_beside_one_each_f32(vf32 *x, int n) {
#if ON_AVX512
    exp_each_f32(x, n);
#else
    vf32 rounded[SIDE_BY_SIDE];
    STEP(x, at_least_f32(at_most_f32(x[i], splat_f32(89)), splat_f32(-20)))
    exp_of_rest(x, rounded, n, 126, 2, 0);
    STEP(x, x[i] * as_exponent(rounded[i]))
#endif
}
ALONE(exp_beside_one)

// tanh(x) = h / (h + 1), where h = expm1(2 x) / 2. For x >= 0 nothing cancels.
INLINE void tanh_each_f32(vf32 *x, int n) {
    vf32 r[SIDE_BY_SIDE], rounded[SIDE_BY_SIDE], h[SIDE_BY_SIDE];
    STEP(r, at_most_f32(abs_f32(x[i]), splat_f32(10)))
    STEP(rounded, add_multiple(splat_f32(ROUNDER + 127), r[i], 2 * LOG2_E))
    // One part of log(2) is enough: the error grows with x more slowly than tanh flattens.
    STEP(r, add_multiple(r[i], rounded[i] - (ROUNDER + 127), -0.5f / LOG2_E))
    POLYNOMIALS(h, TABLE_TANH, r, 1);
    STEP(h, fma_f32(h[i], r[i] * r[i], r[i]))
    STEP(h, fma_f32(h[i], as_exponent(rounded[i]), add_multiple(splat_f32(-0.5f), as_exponent(rounded[i]), 0.5f)))
    STEP(x, with_sign_of(x[i], h[i] / (h[i] + 1)))
}
ALONE(tanh)

// erf(x) = y / (y + c), where y / c is erf / erfc. That grows like exp(x^2), which a short polynomial can follow
// when raised to a high power; and as erf nears 1, errors in y stop mattering.
INLINE void erf_each_f32(vf32 *x, int n) {
    vf32 size[SIDE_BY_SIDE], y[SIDE_BY_SIDE];
    STEP(size, at_most_f32(abs_f32(x[i]), splat_f32(4)))
    POLYNOMIALS(y, TABLE_ERF, size, 1);
    STEP(y, y[i] * y[i])
    STEP(y, fma_f32(y[i], y[i], splat_f32(0.75f)))
    STEP(y, size[i] * y[i])
    STEP(y, fma_f32(y[i], y[i], size[i]))
    STEP(x, with_sign_of(x[i], y[i] / (y[i] + HALF_ROOT_PI)))
}
ALONE(erf)

// The C of a predefined op comes next. It may use these names for itself, and it may call the functions below.
#undef LN_2
#undef SIDE_BY_SIDE
#undef ALONE
#undef IN_ORDER
#undef STEP
#undef POLYNOMIALS

INLINE vf32 horner(vf32 x, const float *coefficients, int count, float scale) {
    vf32 sum = splat_f32(scale * coefficients[0]);
    if (count > 1) horner_each(&sum, &x, 1, coefficients, count, scale);
    return sum;
}
#define SCALED_POLYNOMIAL(scale, table, x) horner(x, table, sizeof table / sizeof(float), scale)
#define POLYNOMIAL(table, x) SCALED_POLYNOMIAL(1, table, x)
INLINE vf32 subtract_ln2s(vf32 x, vf32 k) { return add_multiple(add_multiple(x, k, -TABLE_LN2[0]), k, -TABLE_LN2[1]); }
