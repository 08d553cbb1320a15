// sin, cos and tan. A size is reduced to r = size - (k - shift) * turns * pi, for the whole k that makes r smallest.
// `turns` is 1 or 1/2, and `shift` is 0 or 1/2.

typedef struct {
    Real r;
    Bits k;  // Only its lowest bit counts.
} F(Angle);

INLINE F(Angle) F(reduced)(Real size, Number turns, Number shift);

#if BITS == 64
// Payne and Hanek's way: long multiplication by 1 / pi in digits of 24 bits, without the columns that only add whole
// turns. A column is exact, and the sum of their fractions rounds only once it is too large to cancel.
COLD F(Angle) F(reduced_from_afar)(Real size, Number turns, Number shift) {
    enum { DIGITS = 4, COLUMNS = 7 };
    Real digits[DIGITS], factors[DIGITS + COLUMNS - 1], rest;
    for (int i = 0; i < LANES / 2; i++) {
        const int exponent = ((Bits)size)[i] >> FRACTION & 0x7ff;
        const int skipped = exponent < 1051 ? 0 : (exponent - 1051) / 24;
        rest[i] = ((Real)((Bits)size - ((uint64_t)(24 * skipped + 48) << FRACTION)))[i];  // Its first digit is whole.
        for (int at = 0; at < DIGITS + COLUMNS - 1; at++) factors[at][i] = TABLE_INVERSE_PI[skipped + at];
    }
    for (int at = DIGITS - 1; at >= 0; at--) {
        digits[at] = F(round)(rest);
        rest = (rest - digits[at]) * 0x1p24;
    }
    Real sum = K(shift), lost = {0}, weight = K(1 / turns);
    Bits k = {0};
    for (int column = 0; column < COLUMNS; column++, weight *= 0x1p-24) {
        Real term = {0};
        for (int at = 0; at < DIGITS; at++) term = FMA(digits[at], factors[column + at], term);
        term *= weight;
        const Real whole = term + sum + WHOLE, part = term - (whole - WHOLE), next = sum + part;
        k ^= (Bits)whole, lost += (sum - next) + part, sum = next;
    }
    return (F(Angle)){turns * FMA(sum, K(TABLE(PI)[0]), FMA(sum, K(TABLE(PI)[1]), lost * TABLE(PI)[0])), k};
}
#else
static __attribute__((noinline, unused)) F(Angle) F(reduced_from_afar)(Real size, Number turns, Number shift) {
    const vf64 wide = cast_f32_f64(size);
    const Angle_hf64 low = reduced_hf64(low_f64(wide), turns, shift), high = reduced_hf64(high_f64(wide), turns, shift);
    return (F(Angle)){narrowed_f32(low.r, high.r), (Bits)low_words((vi32)low.k, (vi32)high.k)};
}
#endif

INLINE F(Angle) F(reduced)(Real size, Number turns, Number shift) {
    const Real factor = K(0.3183098861837907 / turns);
    const Real rounded = shift ? FMA(size, factor, K(shift)) + WHOLE : FMA(size, factor, K(WHOLE));
    const Real k = shift ? rounded - WHOLE - shift : rounded - WHOLE;
    F(Angle) angle = {size, (Bits)rounded};
    UNROLL for (int part = 0; part < 3; part++) angle.r = FMA(k, K(-turns * TABLE(PI)[part]), angle.r);
    Mask far = size > K(BITS == 32 ? 0x1p17 : 0x1p40);  // There, three parts of pi are too few.
    if (RARELY(ANY(far))) {
        const F(Angle) exact = F(reduced_from_afar)(size, turns, shift);
        far &= size < INFINITE;
        angle = (F(Angle)){CHOOSE(far, exact.r, angle.r), (Bits)CHOOSE(far, (Real)exact.k, (Real)angle.k)};
    }
    return angle;
}

INLINE Real F(sine)(F(Angle) angle) {
    const Real r = angle.r, square = r * r, sine = FMA(POLY(SIN, square) * square, r, r);
    return FLIPPED(F(at_least)(F(at_most)(sine, K(1)), K(-1)), angle.k << (BITS - 1));
}

SHARED Real F(sin)(Real x) { return FLIPPED(F(sine)(F(reduced)(F(abs)(x), 1, 0)), SIGN_OF(x)); }
SHARED Real F(cos)(Real x) { return F(sine)(F(reduced)(F(abs)(x), 1, 0.5)); }

SHARED Real F(tan)(Real x) {
    const F(Angle) angle = F(reduced)(F(abs)(x), 0.5, 0);
    const Real r = angle.r, square = r * r, tangent = FMA(POLY(TAN, square) * square, r, r);
    return FLIPPED(CHOOSE((Mask)(angle.k << (BITS - 1)) < 0, -1 / tangent, tangent), SIGN_OF(x));
}
