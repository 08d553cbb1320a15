// vector_elementary.h includes this once for each type of float.

#define UNIT ((Number)(1ULL << FRACTION))  // From here on, all numbers are whole.
// Adding this to a small number rounds it to an integer, which then stands in the low bits of the sum.
#define WHOLE (UNIT + UNIT / 2)

// A long polynomial is two chains, of the odd and the even powers, that the processor runs side by side.
INLINE Real F(polynomial)(Real x, const Number *coefficients, int count) {
    const int chains = count > 9 ? 2 : 1;
    const Real step = chains == 2 ? x * x : x;
    Real sums[2] = {K(coefficients[count - 1]), K(coefficients[count - 2])};
    _Pragma("GCC unroll 32") for (int i = chains; i < count - 1; i++)
        sums[i % chains] = FMA(sums[i % chains], step, K(coefficients[count - 1 - i]));
    const Real rest = chains == 2 ? FMA(sums[(count - 1) % 2], x, sums[count % 2]) : sums[0];
    return FMA(rest, x, K(coefficients[0]));
}

#include "exponentials.h"
#include "logarithms.h"
#include "inverse_angles.h"
#if HAS_FMA
#include "angles.h"
#include "powers.h"
#else
// These take the exact error of a product from a fused multiply-add, so without one the C library computes them.
#define FROM_LIBM(fn, ...)                                                                    \
    Real out;                                                                                 \
    for (unsigned i = 0; i < sizeof out / sizeof out[0]; i++) out[i] = LIBM(fn)(__VA_ARGS__); \
    return out;
SHARED Real F(sin)(Real x) { FROM_LIBM(sin, x[i]) }
SHARED Real F(cos)(Real x) { FROM_LIBM(cos, x[i]) }
SHARED Real F(tan)(Real x) { FROM_LIBM(tan, x[i]) }
SHARED Real F(erfc)(Real x) { FROM_LIBM(erfc, x[i]) }
SHARED Real F(pow)(Real x, Real y) { FROM_LIBM(pow, x[i], y[i]) }
#endif
#include "remainders.h"

#undef UNIT
#undef WHOLE
#undef BITS
#undef REAL
#undef Real
#undef Mask
#undef Bits
#undef Number
#undef FRACTION
#undef BIAS
#undef TABLE
#undef LIBM
#undef COMMON
