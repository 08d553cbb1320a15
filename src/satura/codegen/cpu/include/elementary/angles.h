// sin, cos and tan. A size is reduced to r = size - (k - shift) * turns * pi, for the whole k that makes r smallest.
// `turns` is 1 or 1/2, and `shift` is 0 or 1/2.

typedef struct {
    Real r;
    Bits k;  // Only its lowest bit counts.
} F(Angle);

#define NEAR (BITS == 32 ? 0x1p17 : 0x1p40)  // Beyond it, three parts of pi are too few.

INLINE F(Angle) F(reduced_if_near)(Real size, Number turns, Number shift) {
    const Real factor = K(0.3183098861837907 / turns);
    const Real rounded = shift ? FMA(size, factor, K(shift)) + WHOLE : FMA(size, factor, K(WHOLE));
    const Real k = shift ? rounded - WHOLE - shift : rounded - WHOLE;
    F(Angle) angle = {size, (Bits)rounded};
    UNROLL for (int part = 0; part < 3; part++) angle.r = FMA(k, K(-turns * TABLE(PI)[part]), angle.r);
    return angle;
}

#if BITS == 64
// Payne and Hanek's way, for one huge number: its digits times those 192 bits of 1 / pi that neither add only whole
// turns nor fall below the result's last place. Gives k.
INLINE int reduce_huge(double size, double turns, double shift, double *r) {
    typedef unsigned __int128 Fixed;  // with 127 bits after the point
    const uint64_t bits = ((Bits)K(size))[0], digits = bits << 12 >> 12 | 1ULL << 52;
    const unsigned first = (bits >> 52) - (BIAS + 52 - 63) + (turns < 1), skip = first % 64;
    const uint64_t *word = TABLE_INVERSE_PI + first / 64;
#define TIMES(at) ((Fixed)digits * (word[at] << skip | word[at + 1] >> 1 >> (63 - skip)))
    const Fixed half = (Fixed)1 << 126, count = (TIMES(0) << 64) + TIMES(1) + (TIMES(2) >> 64) + (shift ? half : 0);
#undef TIMES
    const int64_t top = (int64_t)(count >> 63) >> 1;
    const double high = top, low = (top - (int64_t)high) + (int64_t)(count >> 1 & INT64_MAX) * 0x1p-63;
    *r = turns * 0x1p-63 * __builtin_fma(high, TABLE(PI)[0], high * TABLE(PI)[1] + low * TABLE(PI)[0]);
    return (count + half) >> 127;
}
#endif

// For the lanes that are not near. Most of float32's are near for float64.
SHARED F(Angle) F(reduced_from_afar)(Real size, Number turns, Number shift) {
#if BITS == 32
    const vf64 wide = cast_f32_f64(size);
    const Angle_hf64 low = reduced_if_near_hf64(low_f64(wide), turns, shift);
    const Angle_hf64 high = reduced_if_near_hf64(high_f64(wide), turns, shift);
    F(Angle) angle = {narrowed_f32(low.r, high.r), (Bits)low_words((vi32)low.k, (vi32)high.k)};
#else
    F(Angle) angle = {size - size, {0}};
#endif
    const Mask huge = (size > K(0x1p40)) & (size < INFINITE);
    _Pragma("GCC unroll 1") for (int i = ANY(huge) ? sizeof size / sizeof size[0] : 0; i--;) {
        double r;
        if (huge[i]) angle.k[i] = reduce_huge(size[i], turns, shift, &r), angle.r[i] = r;
    }
    return angle;
}

INLINE F(Angle) F(reduced)(Real size, Number turns, Number shift) {
    const F(Angle) near = F(reduced_if_near)(size, turns, shift);
    if (!RARELY(ANY(size > K(NEAR)))) return near;
    const F(Angle) far = F(reduced_from_afar)(size, turns, shift);
    return (F(Angle)){CHOOSE(size > K(NEAR), far.r, near.r), (Bits)CHOOSE(size > K(NEAR), (Real)far.k, (Real)near.k)};
}
#undef NEAR

INLINE Real F(sine)(F(Angle) angle) {
    const Real r = angle.r, square = r * r, sine = FMA(POLY(SIN, square) * square, r, r);
    return FLIPPED(F(at_least)(F(at_most)(sine, K(1)), K(-1)), angle.k << (BITS - 1));
}

COMMON Real F(sin)(Real x) { return FLIPPED(F(sine)(F(reduced)(F(abs)(x), 1, 0)), SIGN_OF(x)); }
COMMON Real F(cos)(Real x) { return F(sine)(F(reduced)(F(abs)(x), 1, 0.5)); }

SHARED Real F(tan)(Real x) {
    const F(Angle) angle = F(reduced)(F(abs)(x), 0.5, 0);
    const Real r = angle.r, square = r * r, tangent = FMA(POLY(TAN, square) * square, r, r);
    return FLIPPED(CHOOSE((Mask)(angle.k << (BITS - 1)) < 0, -1 / tangent, tangent), SIGN_OF(x));
}
