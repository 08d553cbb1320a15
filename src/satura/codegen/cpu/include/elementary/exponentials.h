// exp and what is made of it. x = k log(2) + r, where r is small, so that exp(x) = 2^k (1 + expm1(r)).

// cosh overflows below the upper bound, and exp is 0 at the lower one.
INLINE Real F(below_overflow)(Real x) { return F(at_most)(x, K(BITS == 32 ? 89.5 : 710.6)); }
INLINE Real F(above_underflow)(Real x) { return F(at_least)(x, K(BITS == 32 ? -104.5 : -746.5)); }

// Gives k. The exponent field of `power` is k + bias.
INLINE Real F(count_ln2s)(Real x, int bias, Bits *power) {
    const Real rounded = FMA(x, K(1.4426950408889634), K(WHOLE + bias));
    *power = (Bits)rounded << FRACTION;
    return rounded - (WHOLE + bias);
}
INLINE Real F(small_expm1)(Real x, Real k) {
    const Real r = FMA(k, K(-TABLE(LN2)[1]), FMA(k, K(-TABLE(LN2)[0]), x));
    return FMA(POLY(EXPM1, r), r * r, r);
}

// 2^k spans more than a float can, so it comes in two factors. `power` has twice the bias. At the lower bound the first
// factor is 0, which gives 0 without an underflow. Those are slow on many processors.
INLINE Real F(scaled)(Real near_one, Real k, Bits power) {
    const Real second = CHOOSE(k < 0, K(0.5 / UNIT / (BITS / 32)), K(4));
    return near_one * (Real)(power - (Bits)second) * second;
}

// expm1(x) / 4, which does not overflow before sinh and cosh do.
INLINE Real F(quarter_expm1)(Real x) {
    Bits power;
    const Real k = F(count_ln2s)(x, BIAS - 2, &power), scale = (Real)power;
    return FMA(F(small_expm1)(x, k), scale, scale - (Number)0.25);
}
INLINE Real F(unless_tiny)(Real x, Real result) { return CHOOSE(F(abs)(x) < K(0.25 / UNIT), x, result); }

COMMON Real F(expm1)(Real x) {
    return F(unless_tiny)(x, 4 * F(quarter_expm1)(F(at_least)(F(below_overflow)(x), K(-40))));
}

// 2 sinh(x) = h + h / (h + 1), where h = expm1(x). For x >= 0 nothing cancels.
SHARED Real F(sinh)(Real x) {
    const Real quarter = F(quarter_expm1)(F(below_overflow)(F(abs)(x)));
    return F(unless_tiny)(x, FLIPPED(FMA(quarter, K(2), quarter / (quarter + (Number)0.25) / 2), SIGN_OF(x)));
}

SHARED Real F(cosh)(Real x) {
    const Real quarter = F(quarter_expm1)(F(below_overflow)(F(abs)(x))) + (Number)0.25;
    return FMA(quarter, K(2), (Number)0.125 / F(at_most)(quarter, K(UNIT)));
}

#if BITS == 64
SHARED Real F(exp)(Real x) {
    Bits power;
    const Real bounded = F(above_underflow)(F(below_overflow)(x)), k = F(count_ln2s)(bounded, 2 * BIAS, &power);
    return F(scaled)(1 + F(small_expm1)(bounded, k), k, power);
}

// tanh(x) = h / (h + 2), where h = expm1(2 x).
SHARED Real F(tanh)(Real x) {
    const Real quarter = F(quarter_expm1)(2 * F(at_most)(F(abs)(x), K(20)));
    return F(unless_tiny)(x, FLIPPED(quarter / (quarter + 0.5), SIGN_OF(x)));
}

// erf(x) = -expm1(-y), where y = -log(erfc(x)) is nearly a parabola. As erf nears 1, errors in y stop mattering.
SHARED Real F(erf)(Real x) {
    const Real size = F(at_most)(F(abs)(x), K(6));
    const Real y = FMA(size, K(1.1283791670955126), size * size * POLY(ERF, size));
    return F(copysign)(F(unless_tiny)(y, 4 * F(quarter_expm1)(-y)), x);
}
#endif
