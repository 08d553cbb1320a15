// pow and erfc. exp magnifies the error of its argument, so theirs are held as a number and the `tail` that it lacks.

// factor * exp(x + tail), for a factor near 1. With a factor of 1, it is less than half a unit off before its last
// rounding, so a result that a float can hold is exact.
INLINE Real F(exact_exp)(Real x, Real tail, Real factor) {
    Bits power;
    const Real bounded = F(above_underflow)(F(below_overflow)(x)), k = F(count_ln2s)(bounded, 2 * BIAS, &power);
    const Real high = FMA(k, K(-TABLE(LN2)[0]), bounded);
    const Real low = FMA(k, K(-TABLE(LN2)[1]), CHOOSE(bounded == x, tail, K(0)));
    const Real r = high + low, sum = 1 + r, lost = (high - r) + low;
    const Real rest = FMA(POLY(EXPM1, r), r * r, FMA(lost, sum, (1 - sum) + r));
    return F(scaled)((sum + rest) * factor, k, power);
}

// log(1 + f) = 2 s + s^3 (2/3 + s^2 P(s^2)), where s = f / (2 + f).
INLINE Real F(exact_log)(Real x, Real *tail) {
    Real k;
    const Real f = F(split_exponent)(x, &k), below = 2 + f, inverse = 1 / below;
    const Real s = f * inverse, s_tail = FMA(-s, f, FMA(s, K(-2), f)) * inverse;
    const Real z = s * s, cube = s * z, cube_tail = FMA(s, FMA(s, s, -z), FMA(s, z, -cube));
    const Real p = POLY(ATANH, z), series = FMA(z, p, K(TABLE(TWO_THIRDS)[0]));
    const Real series_tail = FMA(z, p, TABLE(TWO_THIRDS)[0] - series) + TABLE(TWO_THIRDS)[1];
    const Real small = FMA(cube, series, s + s), large = k * TABLE(LN2)[0], sum = large + small;
    Real lost = FMA(cube, series, (s + s) - small);
    lost = FMA(cube, series_tail, FMA(cube_tail, series, lost));
    lost = FMA(s_tail + s_tail, FMA(z, z, z) + 1, lost);
    *tail = FMA(k, K(TABLE(LN2)[1]), ((large - sum) + small) + lost);
    return F(log_at_ends)(x, sum);
}

SHARED Real F(pow)(Real x, Real y) {
    Real tail;
    const Real size = F(abs)(x), logarithm = F(exact_log)(size, &tail), product = y * logarithm;
    const Real result = F(exact_exp)(product, FMA(y, tail, FMA(y, logarithm, -product)), K(1));
    const Mask whole = F(trunc)(y) == y, odd = whole & (F(trunc)(y / 2) * 2 != y);
    const Mask one = (y == 0) | (x == 1) | ((size == 1) & whole), complex = (x < 0) & (size < INFINITE) & ~whole;
    return OR_NAN(FLIPPED(CHOOSE(one, K(1), result), SIGN_OF(x) & (Bits)odd), complex);
}

// erfc(x) = exp(-x^2) P(t) / (1 + 2 x), where t = (x - 3) / (x + 3) and P stays near 1.
SHARED Real F(erfc)(Real x) {
    const Real size = F(at_most)(F(abs)(x), K(BITS == 32 ? 10.5 : 27.5)), square = size * size;
    const Real inverse = 1 / (size + 3), rough = (size - 3) * inverse;
    const Real t = FMA(FMA(-rough, size, FMA(rough + 1, K(-3), size)), inverse, rough);
    const Real result = F(exact_exp)(-square, FMA(-size, size, square), (1 + POLY(ERFC, t)) / FMA(size, K(2), K(1)));
    return CHOOSE(x == 0, K(1), CHOOSE(x < 0, 2 - result, result));
}
