// Part of vector.h: the transcendental functions that networks spend their time in, tuned for float32.
// vector_elementary.h has the rest. A lane's result never depends on the other lanes.

#include "vector_coefficients.h"

// Adding this to a small number rounds it to an integer, which then stands in the low bits of the sum.
#define ROUNDER 0x1.8p23f
#define LOG2_E 1.44269504f
#define HALF_ROOT_PI 0.886226925f

INLINE vf32 horner(vf32 x, const float *coefficients, int count, float scale) {
    vf32 sum = splat_f32(scale * coefficients[count - 1]);
    UNROLL for (int i = count - 2; i >= 0; i--) sum = fma_f32(sum, x, splat_f32(scale * coefficients[i]));
    return sum;
}
#define SCALED_POLYNOMIAL(scale, table, x) horner(x, table, sizeof table / sizeof(float), scale)
#define POLYNOMIAL(table, x) SCALED_POLYNOMIAL(1, table, x)

// x + k * factor
INLINE vf32 add_multiple(vf32 x, vf32 k, float factor) { return fma_f32(k, splat_f32(factor), x); }
INLINE vf32 subtract_ln2s(vf32 x, vf32 k) { return add_multiple(add_multiple(x, k, -TABLE_LN2[0]), k, -TABLE_LN2[1]); }
INLINE vf32 with_sign_of(vf32 x, vf32 size) { return (vf32)((vi32)size | ((vi32)x & INT32_MIN)); }
// The float whose exponent field is the low bits of `rounded`.
INLINE vf32 as_exponent(vf32 rounded) { return (vf32)((vu32)rounded << 23); }

// exp(x) = 2^k exp(r), where r = x - k log(2) is small. This gives exp(r), for the k that ROUNDER + bias has rounded.
INLINE vf32 exp_of_rest(vf32 x, vf32 rounded, float bias) {
    const vf32 r = subtract_ln2s(x, rounded - (ROUNDER + bias));
    return fma_f32(POLYNOMIAL(TABLE_EXP, r), r, splat_f32(1));
}

#if ON_AVX512
// For x up to 89. Below `least` the result is zero without an underflow, which is slow on many processors.
INLINE vf32 exp_above(vf32 x, float least) {
    const vf32 rounded = add_multiple(splat_f32(ROUNDER), x, LOG2_E);
    const uint16_t alive = __builtin_ia32_cmpps512_mask(x, splat_f32(least), NOT_LESS, -1, CURRENT_ROUNDING);
    const vf32 near_one = exp_of_rest(x, rounded, 0);
    return __builtin_ia32_scalefps512_mask(near_one, rounded - ROUNDER, (vf32){0}, alive, CURRENT_ROUNDING);
}
#endif

INLINE vf32 exp_f32(vf32 x) {
#if ON_AVX512
    return exp_above(at_most_f32(x, splat_f32(89)), -104);
#else
    const vf32 bounded = at_least_f32(at_most_f32(x, splat_f32(89)), splat_f32(-104.5f));
    const vf32 rounded = add_multiple(splat_f32(ROUNDER + 254), bounded, LOG2_E);
    // 2^k spans more than a float can, so it comes in two factors. At the lower bound k is -151, and `first` is 0.
#ifdef X86
    const vf32 second = X86(blendvps)(splat_f32(4), splat_f32(0x1p-24f), x);
#else
    const vf32 second = select_f32(lt_f32(x, (vf32){0}), splat_f32(0x1p-24f), splat_f32(4));
#endif
    const vf32 first = (vf32)((vu32)as_exponent(rounded) - (vu32)second);
    return exp_of_rest(bounded, rounded, 254) * first * second;
#endif
}

// The same result in fewer steps, for x at most 0 or NaN. The constant second factor goes into the polynomial.
INLINE vf32 exp_nonpositive_f32(vf32 x) {
#if ON_AVX512
    return exp_above(x, -104);
#else
    const vf32 bounded = at_least_f32(x, splat_f32(-104.5f));
    const vf32 rounded = add_multiple(splat_f32(ROUNDER + 151), bounded, LOG2_E);
    const vf32 r = subtract_ln2s(bounded, rounded - (ROUNDER + 151));
    return fma_f32(SCALED_POLYNOMIAL(0x1p-24f, TABLE_EXP, r), r, splat_f32(0x1p-24f)) * as_exponent(rounded);
#endif
}

// The same for x above -87, and zero below about -88, so that hardly any result is subnormal.
INLINE vf32 exp_weight_f32(vf32 x) {
#if ON_AVX512
    return exp_above(x, -87);
#else
    const vf32 bounded = at_least_f32(x, splat_f32(-88));  // There k is -127, whose exponent field makes a zero.
    const vf32 rounded = add_multiple(splat_f32(ROUNDER + 127), bounded, LOG2_E);
    return exp_of_rest(bounded, rounded, 127) * as_exponent(rounded);
#endif
}

// tanh(x) = h / (h + 1), where h = expm1(2 x) / 2. For x >= 0 nothing cancels.
INLINE vf32 tanh_f32(vf32 x) {
    const vf32 size = at_most_f32(abs_f32(x), splat_f32(10));
    const vf32 rounded = add_multiple(splat_f32(ROUNDER + 127), size, 2 * LOG2_E), scale = as_exponent(rounded);
    // One part of log(2) is enough: the error grows with x more slowly than tanh flattens.
    const vf32 r = add_multiple(size, rounded - (ROUNDER + 127), -0.5f / LOG2_E);
    const vf32 reduced = fma_f32(POLYNOMIAL(TABLE_TANH, r), r * r, r);
    const vf32 h = fma_f32(reduced, scale, add_multiple(splat_f32(-0.5f), scale, 0.5f));
    return with_sign_of(x, h / (h + 1));
}

// erf(x) = y / (y + c), where y / c is erf / erfc. That grows like exp(x^2), which a short polynomial can follow
// when raised to a high power; and as erf nears 1, errors in y stop mattering.
INLINE vf32 erf_f32(vf32 x) {
    const vf32 size = at_most_f32(abs_f32(x), splat_f32(4)), p = POLYNOMIAL(TABLE_ERF, size), square = p * p;
    const vf32 w = size * fma_f32(square, square, splat_f32(0.75f)), y = fma_f32(w, w, size);
    return with_sign_of(x, y / (y + HALF_ROOT_PI));
}
