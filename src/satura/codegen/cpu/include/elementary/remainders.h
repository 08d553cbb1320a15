// fmod, mod and floordiv of floats, which are exact.

COLD Real F(long_fmod)(Real a, Real b) {
    for (unsigned i = 0; i < sizeof a / sizeof a[0]; i++) a[i] = LIBM(fmod)(a[i], b[i]);
    return a;
}

// While the quotient is short, its whole part is right or one too large, and the multiply-add is exact.
SHARED Real F(fmod)(Real a, Real b) {
#if HAS_FMA
    const Real size = F(abs)(a), step = F(abs)(b), quotient = F(trunc)(size / step);
    if (!RARELY(ANY(quotient >= UNIT))) {
        const Real rest = FMA(-quotient, step, size);
        return CHOOSE(size < step, a, FLIPPED(CHOOSE(rest < 0, rest + step, rest), SIGN_OF(a)));
    }
#endif
    return F(long_fmod)(a, b);
}

INLINE Mask F(rounded_up)(Real rest, Real b) { return (rest != 0) & ((rest < 0) ^ (b < 0)); }

SHARED Real F(mod)(Real a, Real b) {
    const Real rest = F(fmod)(a, b);
    return CHOOSE(F(rounded_up)(rest, b), rest + b, rest);
}

// Through the exact remainder, since a / b can round up to a whole number: 1 // 0.1 is 9.
SHARED Real F(floordiv)(Real a, Real b) {
    const Real rest = F(fmod)(a, b), towards_zero = (a - rest) / b;
    const Real near = CHOOSE(F(rounded_up)(rest, b), towards_zero - 1, towards_zero), below = F(floor)(near);
    const Real whole = CHOOSE(near - below > K(0.5), below + 1, below);
    return CHOOSE(b == 0, a / b, CHOOSE(near == 0, F(copysign)(K(0), a / b), whole));
}
