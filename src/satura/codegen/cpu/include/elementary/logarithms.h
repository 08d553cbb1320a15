// log and what is made of it.

// Gives f in x = 2^k (1 + f), where 1 + f is within a factor of sqrt(2) of 1. For a positive and finite x.
INLINE Real F(split_exponent)(Real x, Real *k) {
    const Mask subnormal = x < K(BITS == 32 ? 0x1p-126 : 0x1p-1022);
    const Bits bits = (Bits)CHOOSE(subnormal, x * UNIT, x);
    const Bits biased = (bits + ((Bits)K(1) - (Bits)K(0.7071067811865476))) >> FRACTION;
    *k = (Real)(biased | (Bits)K(UNIT)) - CHOOSE(subnormal, K(UNIT + BIAS + FRACTION), K(UNIT + BIAS));
    return (Real)(bits + (Bits)K(1) - (biased << FRACTION)) - 1;
}

// `ordinary` where x is positive and finite, and elsewhere the logarithm of an x that is not negative.
INLINE Real F(log_at_ends)(Real x, Real ordinary) {
    return CHOOSE(x == 0, -INFINITE, CHOOSE(x < INFINITE, ordinary, x));
}

COMMON Real F(log)(Real x) {
    Real k;
    const Real f = F(split_exponent)(x, &k);
#if BITS == 32
    const Real small = FMA(POLY(LOG, f), f * f, f);
#else
    // The series in f would be too long. log(1 + f) = 2 atanh(s), and 2 s = f - f s.
    const Real s = f / (2 + f), z = s * s, small = FMA(s, FMA(z, FMA(z, POLY(ATANH, z), K(2. / 3)), -f), f);
#endif
    return OR_NAN(F(log_at_ends)(x, FMA(k, K(TABLE(LN2)[0]), FMA(k, K(TABLE(LN2)[1]), small))), x < 0);
}

// log(1 + x), and a first-order term for what rounding that sum lost.
COMMON Real F(log1p)(Real x) {
    const Real sum = x + 1, plain = F(log)(sum);
    return CHOOSE(sum == 1, x, CHOOSE(F(abs)(plain) < 40, plain + (x - (sum - 1)) / sum, plain));
}

// log1p(near), or log(2 x) where x is so large that its square might overflow.
INLINE Real F(log_of_sum)(Real x, Real near) {
    const Mask large = x > K(0x1p60);
    return F(log1p)(CHOOSE(large, x, near)) + CHOOSE(large, K(0.6931471805599453), K(0));
}

SHARED Real F(asinh)(Real x) {
    const Real size = F(abs)(x), near = FMA(size, size / (1 + F(sqrt)(FMA(size, size, K(1)))), size);
    return FLIPPED(F(log_of_sum)(size, near), SIGN_OF(x));
}

SHARED Real F(acosh)(Real x) {
    const Real past = x - 1;
    return OR_NAN(F(log_of_sum)(x, past + F(sqrt)(FMA(past, past, past + past))), x < 1);
}

SHARED Real F(atanh)(Real x) {
    const Real size = F(abs)(x);
    return FLIPPED(F(log1p)(2 * (size / (1 - size))) / 2, SIGN_OF(x));
}
