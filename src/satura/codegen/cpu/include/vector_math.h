// Part of vector.h: transcendental functions. The common float32 ones are vector polynomials; the rest call libm
// for each lane. A lane's result never depends on the other lanes.

#include "vector_coefficients.h"

#define LIBM_32(fn) UNARY(fn, f32, BY_LANE(f32, __builtin_##fn##f(a[i])))
#define LIBM_64(fn) UNARY(fn, f64, BY_LANE(f64, __builtin_##fn(a[i])))
#define LIBM(fn) LIBM_32(fn) LIBM_64(fn)
#define LIBM_BINARY(fn)                                          \
    BINARY(fn, f32, BY_LANE(f32, __builtin_##fn##f(a[i], b[i]))) \
    BINARY(fn, f64, BY_LANE(f64, __builtin_##fn(a[i], b[i])))
LIBM_64(exp) LIBM_64(expm1) LIBM_64(log) LIBM_64(log1p) LIBM_64(tanh) LIBM_64(erf) LIBM_64(sin) LIBM_64(cos)
LIBM(erfc) LIBM(tan) LIBM(asin) LIBM(acos) LIBM(atan) LIBM(sinh) LIBM(cosh) LIBM(asinh) LIBM(acosh) LIBM(atanh)
LIBM_BINARY(pow) LIBM_BINARY(atan2)

// Adding this to a small number rounds it to an integer, which then stands in the low bits of the sum.
#define ROUNDER 0x1.8p23f
#define LOG2_E 1.44269504f
#define HALF_ROOT_PI 0.886226925f
#define INFINITY_32 __builtin_inff()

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

// exp(x) = 2^k exp(r), where r = x - k log(2) is small.
INLINE vf32 exp_f32(vf32 x) {
#if ON_AVX512
    const vf32 bounded = at_most_f32(x, splat_f32(89));
#else
    const vf32 bounded = at_least_f32(at_most_f32(x, splat_f32(89)), splat_f32(-104.5f));
#endif
    const vf32 rounded = add_multiple(splat_f32(ROUNDER + 254), bounded, LOG2_E), k = rounded - (ROUNDER + 254);
    const vf32 r = subtract_ln2s(bounded, k), near_one = fma_f32(POLYNOMIAL(TABLE_EXP, r), r, splat_f32(1));
    // Far below the smallest float the result must be zero without an underflow, which is slow on many processors.
#if ON_AVX512
    const uint16_t alive = __builtin_ia32_cmpps512_mask(x, splat_f32(-104), NOT_LESS, -1, CURRENT_ROUNDING);
    return __builtin_ia32_scalefps512_mask(near_one, k, (vf32){0}, alive, CURRENT_ROUNDING);
#else
    // 2^k spans more than a float can, so it comes in two factors. At the lower bound k is -151, and `first` is 0.
#ifdef X86
    const vf32 second = X86(blendvps)(splat_f32(4), splat_f32(0x1p-24f), x);
#else
    const vf32 second = select_f32(lt_f32(x, (vf32){0}), splat_f32(0x1p-24f), splat_f32(4));
#endif
    const vf32 first = (vf32)((vu32)as_exponent(rounded) - (vu32)second);
    return near_one * first * second;
#endif
}

// The same result in fewer steps, for x at most 0 or NaN. The second factor is a constant, and goes into the polynomial.
INLINE vf32 exp_nonpositive_f32(vf32 x) {
#if ON_AVX512
    return exp_f32(x);
#else
    const vf32 bounded = at_least_f32(x, splat_f32(-104.5f));
    const vf32 rounded = add_multiple(splat_f32(ROUNDER + 151), bounded, LOG2_E);
    const vf32 r = subtract_ln2s(bounded, rounded - (ROUNDER + 151));
    return fma_f32(SCALED_POLYNOMIAL(0x1p-24f, TABLE_EXP, r), r, splat_f32(0x1p-24f)) * as_exponent(rounded);
#endif
}

// expm1(x) = 2^k expm1(r) + (2^k - 1), computed at half scale because k reaches 128.
INLINE vf32 expm1_f32(vf32 x) {
    const vf32 bounded = at_least_f32(at_most_f32(x, splat_f32(89)), splat_f32(-20));
    const vf32 rounded = add_multiple(splat_f32(ROUNDER + 126), bounded, LOG2_E), scale = as_exponent(rounded);
    const vf32 r = subtract_ln2s(bounded, rounded - (ROUNDER + 126));
    const vf32 half = fma_f32(fma_f32(POLYNOMIAL(TABLE_EXPM1, r), r * r, r), scale, scale - 0.5f);
    return select_f32(lt_f32(abs_f32(x), splat_f32(0x1p-25f)), x, half + half);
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

// log(x) = k log(2) + log(1 + f), where 1 + f is within a factor of sqrt(2) of 1.
INLINE vf32 log_f32(vf32 x) {
    const vbool subnormal = lt_f32(x, splat_f32(0x1p-126f));
    const vi32 bits = (vi32)select_f32(subnormal, x * 0x1p23f, x);
    const vi32 exponent = (bits - (vi32)splat_f32(0.70710678f)) >> 23;
    const vf32 f = (vf32)((vu32)bits - ((vu32)exponent << 23)) - 1, k = cast_i32_f32(exponent - (subnormal & 23));
    const vf32 small = add_multiple(fma_f32(POLYNOMIAL(TABLE_LOG, f), f * f, f), k, TABLE_LN2[1]);
    const vf32 result = select_f32(lt_f32(x, splat_f32(INFINITY_32)), add_multiple(small, k, TABLE_LN2[0]), x);
    const vi32 negative = lt_f32(x, (vf32){0});  // All ones is a NaN.
    return select_f32(eq_f32(x, (vf32){0}), splat_f32(-INFINITY_32), (vf32)((vi32)result | negative));
}

// log(1 + x), and a first-order term for what rounding that sum lost.
INLINE vf32 log1p_f32(vf32 x) {
    const vf32 sum = x + 1, plain = log_f32(sum);
    const vf32 result = select_f32(lt_f32(abs_f32(plain), splat_f32(20)), plain + (x - (sum - 1)) / sum, plain);
    return select_f32(eq_f32(sum, splat_f32(1)), x, result);
}

#if HAS_FMA
#define SINE_LIMIT 0x1p17f  // Beyond it, three parts of pi are too few.
#define INVERSE_PI 0.318309886f

// sin(x - k * pi), negated where the lowest bit of `flip` is set.
INLINE vf32 reduced_sine(vf32 x, vf32 k, vu32 flip) {
    vf32 r = x;
    UNROLL for (int part = 0; part < 3; part++) r = add_multiple(r, k, -TABLE_PI[part]);
    const vf32 square = r * r, sine = fma_f32(POLYNOMIAL(TABLE_SIN, square) * square, r, r);
    return (vf32)((vu32)at_least_f32(at_most_f32(sine, splat_f32(1)), splat_f32(-1)) ^ flip << 31);
}

#define MEND_HUGE(libm)                                                     \
    if (__builtin_expect(any_bool(lt_f32(splat_f32(SINE_LIMIT), size)), 0)) \
        result = select_f32(lt_f32(splat_f32(SINE_LIMIT), size), BY_LANE(f32, libm(x[i])), result);

INLINE vf32 sin_f32(vf32 x) {
    const vf32 size = abs_f32(x), rounded = add_multiple(splat_f32(ROUNDER), size, INVERSE_PI);
    vf32 result = reduced_sine(size, rounded - ROUNDER, (vu32)rounded ^ (vu32)x >> 31);
    MEND_HUGE(__builtin_sinf)
    return result;
}

INLINE vf32 cos_f32(vf32 x) {
    const vf32 size = abs_f32(x), rounded = add_multiple(splat_f32(0.5f), size, INVERSE_PI) + ROUNDER;
    vf32 result = reduced_sine(size, rounded - ROUNDER - 0.5f, (vu32)rounded);
    MEND_HUGE(__builtin_cosf)
    return result;
}
#else
// Subtracting multiples of pi this way takes a fused multiply-add.
LIBM_32(sin) LIBM_32(cos)
#endif
