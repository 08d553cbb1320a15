// Part of Metal's prelude: its library's functions, and those that the library lacks or is not trusted with.

#define EXACT(name, fn) \
    INLINE f32 name##_f32(f32 a) { return metal::fn(a); }
#define PRECISE(fn) \
    INLINE f32 fn##_f32(f32 a) { return metal::precise::fn(a); }
EXACT(abs, fabs) EXACT(round, rint) EXACT(floor, floor) EXACT(ceil, ceil) EXACT(trunc, trunc)
PRECISE(sqrt) PRECISE(exp) PRECISE(log) PRECISE(sin) PRECISE(cos) PRECISE(tan)
PRECISE(asin) PRECISE(acos) PRECISE(atan) PRECISE(sinh) PRECISE(cosh) PRECISE(asinh) PRECISE(acosh) PRECISE(atanh)
INLINE f32 copysign_f32(f32 a, f32 b) { return metal::copysign(a, b); }
INLINE f32 fma_f32(f32 a, f32 b, f32 c) { return metal::fma(a, b, c); }

#define LOG2_E 1.44269504f
#define PI_32 3.14159265f
#define INFINITY_32 from_bits_f32(0x7f800000u)
#define NAN_32 from_bits_f32(0x7fc00000u)

INLINE f32 horner(f32 x, constant const f32 *coefficients, int count) {
    f32 sum = coefficients[count - 1];
    for (int i = count - 2; i >= 0; i--) sum = fma_f32(sum, x, coefficients[i]);
    return sum;
}
#define POLYNOMIAL(table, x) horner(x, table, int(sizeof(table) / sizeof(f32)))

INLINE bool is_negative(f32 a) { return to_bits_f32(a) >> 31 != 0; }

// Rounding the product costs about |a| ulp, which is under one ulp of a sum that holds exp(0).
INLINE f32 exp_nonpositive_f32(f32 a) { return metal::precise::exp2(a * LOG2_E); }

// expm1(x) = 2^k expm1(r) + (2^k - 1), where r = x - k log(2) is small.
INLINE f32 expm1_f32(f32 x) {
    if (!(abs_f32(x) < 20.0f)) return exp_f32(x) - 1.0f;
    if (abs_f32(x) < 2e-8f) return x;
    const f32 k = round_f32(x * LOG2_E), scale = from_bits_f32(u32(i32(k) + 127) << 23);
    const f32 r = fma_f32(k, -TABLE_LN2[1], fma_f32(k, -TABLE_LN2[0], x));
    return fma_f32(fma_f32(POLYNOMIAL(TABLE_EXPM1, r), r * r, r), scale, scale - 1.0f);
}

// The library's tanh has been known to divide two infinities.
INLINE f32 tanh_f32(f32 x) {
    const f32 size = abs_f32(x), grown = expm1_f32(size > 10.0f ? 20.0f : size + size);
    return copysign_f32(grown / (grown + 2.0f), x);
}

// log(1 + x), and a first-order term for what rounding that sum lost.
INLINE f32 log1p_f32(f32 x) {
    const f32 sum = x + 1.0f, plain = log_f32(sum);
    if (sum == 1.0f) return x;
    return abs_f32(plain) < 20.0f ? plain + (x - (sum - 1.0f)) / sum : plain;
}

INLINE f32 erf_f32(f32 x) {
    const f32 size = abs_f32(x) > 4.0f ? 4.0f : abs_f32(x), p = POLYNOMIAL(TABLE_ERF, size), square = p * p;
    const f32 w = size * fma_f32(square, square, 0.75f), y = fma_f32(w, w, size);
    return copysign_f32(y / (y + 0.886226925f), x);
}

// erfc(x) = 2x / pi exp(-x^2) times the integral of exp(-t^2) / (t^2 + x^2) over t > 0. The midpoint rule with a
// step h errs by only exp(-(pi / h)^2), once a term is added for the pole at t = ix. Nothing cancels.
INLINE f32 erfc_f32(f32 x) {
    const f32 h = 0.6875f, size = abs_f32(x) > 11.0f ? 11.0f : abs_f32(x), square = size * size;
    f32 sum = 0.0f;
    for (int k = 5; k >= 0; k--) {
        const f32 t = (f32(k) + 0.5f) * h;
        sum += exp_f32(-t * t) / fma_f32(size, size, t * t);
    }
    const f32 scaled = sum * size * (2.0f * h / PI_32), lost = fma_f32(size, size, -square);
    const f32 pole = size < PI_32 / h ? 2.0f / (1.0f + exp_f32(size * (2.0f * PI_32 / h))) : 0.0f;
    const f32 tail = fma_f32(fma_f32(scaled, -lost, scaled), exp_f32(-square), pole);
    return x < 0.0f ? 2.0f - tail : tail;
}

// The library sees only finite operands, and a positive base. The rest is as C has it.
INLINE f32 pow_f32(f32 x, f32 y) {
    const f32 base = abs_f32(x);
    if (y == 0.0f || x == 1.0f) return 1.0f;
    if (x != x || y != y) return x + y;
    const bool whole = trunc_f32(y) == y, odd = whole && trunc_f32(0.5f * y) != 0.5f * y;
    const bool extreme = base == 0.0f || base == INFINITY_32 || abs_f32(y) == INFINITY_32;
    if (x < 0.0f && !whole && !extreme) return NAN_32;
    const f32 limit = base == 1.0f ? 1.0f : (base > 1.0f) == (y > 0.0f) ? INFINITY_32 : 0.0f;
    const f32 size = extreme ? limit : metal::precise::pow(base, y);
    return odd ? copysign_f32(size, x) : size;
}

// The library sees only finite operands other than zero.
INLINE f32 atan2_f32(f32 y, f32 x) {
    const f32 rise = abs_f32(y), run = abs_f32(x);
    if (x != x || y != y) return x + y;
    if (rise != 0.0f && run != 0.0f && rise != INFINITY_32 && run != INFINITY_32) return metal::precise::atan2(y, x);
    const f32 turn = rise == 0.0f || rise < run ? 0.0f : rise == run ? 0.25f : 0.5f;
    return copysign_f32(PI_32 * (is_negative(x) ? 1.0f - turn : turn), y);
}

// The library's is defined as x - y trunc(x / y), which need not be exact. This is long division of the significands.
INLINE f32 fmod_f32(f32 x, f32 y) {
    if (!(abs_f32(x) < INFINITY_32 && abs_f32(y) > 0.0f)) return NAN_32;
    if (abs_f32(x) < abs_f32(y)) return x;
    const u32 a = to_bits_f32(abs_f32(x)), b = to_bits_f32(abs_f32(y));
    // A subnormal has the exponent of the smallest normal number.
    const u32 high = a >> 23 != 0 ? (a >> 23) - 1 : 0, low = b >> 23 != 0 ? (b >> 23) - 1 : 0;
    const u32 divisor = b - (low << 23);
    u32 rest = (a - (high << 23)) % divisor;
    for (int left = int(high - low); left > 0; left -= 8) rest = (rest << (left < 8 ? left : 8)) % divisor;
    const f32 unit = from_bits_f32((low + 1) << 23);  // of the divisor's leading bit
    return copysign_f32(f32(rest) * 1.1920929e-7f * unit, x);
}
