// asin, acos, atan and atan2.

// turns * pi - angle, where `turns` is 1 or 1/2.
INLINE Real F(complement)(Number turns, Real angle) { return turns * TABLE(PI)[0] - (angle - turns * TABLE(PI)[1]); }

// asin(size) up to 1/2. Past that, where asin gets steep, it is half of acos(size).
INLINE Real F(small_asin)(Real size, Mask steep) {
    const Real z = CHOOSE(steep, (1 - size) / 2, size * size), y = CHOOSE(steep, F(sqrt)(z), size);
    return FMA(POLY(ASIN, z), y * z, y);
}

SHARED Real F(asin)(Real x) {
    const Mask steep = F(abs)(x) > K(0.5);
    const Real angle = F(small_asin)(F(abs)(x), steep);
    return FLIPPED(CHOOSE(steep, F(complement)(0.5, angle + angle), angle), SIGN_OF(x));
}

SHARED Real F(acos)(Real x) {
    const Mask steep = F(abs)(x) > K(0.5);
    const Real angle = F(small_asin)(F(abs)(x), steep), twice = angle + angle;
    const Real outer = CHOOSE(x < 0, F(complement)(1, twice), twice);
    return CHOOSE(steep, outer, F(complement)(0.5, FLIPPED(angle, SIGN_OF(x))));
}

// atan(ratio), or where `steep` atan(1 / ratio). The ratio is from 0 to 1.
INLINE Real F(first_quadrant)(Real ratio, Mask steep) {
    const Real z = ratio * ratio, angle = FMA(POLY(ATAN, z), ratio * z, ratio);
    return CHOOSE(steep, F(complement)(0.5, angle), angle);
}

SHARED Real F(atan)(Real x) {
    const Real size = F(abs)(x);
    return FLIPPED(F(first_quadrant)(CHOOSE(size > 1, 1 / size, size), size > 1), SIGN_OF(x));
}

SHARED Real F(atan2)(Real y, Real x) {
    const Real up = F(abs)(y), along = F(abs)(x);
    const Mask steep = up > along;
    const Real ratio = CHOOSE(steep, along, up) / CHOOSE(steep, up, along);
    // Two zeros lie on the axis, and two infinities on the diagonal.
    const Real angle = F(first_quadrant)(CHOOSE(up == along, CHOOSE(up == 0, up, K(1)), ratio), steep);
    return FLIPPED(CHOOSE((Mask)x < 0, F(complement)(1, angle), angle), SIGN_OF(y));
}
