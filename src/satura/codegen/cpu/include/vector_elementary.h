// Part of vector.h: the remainders of floats, and the transcendental functions that vector_math.h lacks. Each is
// written once, in elementary/, for a register of type Real. A lane's result never depends on the other lanes.

#include "elementary/coefficients.h"

#define NAMED(fn, T) fn##_##T
#define NAMED_FOR(fn, T) NAMED(fn, T)
#define F(fn) NAMED_FOR(fn, REAL)
#define K(number) F(splat)(number)
#define FMA F(fma)
#define CHOOSE F(select)
#define ANY(mask) any_bool((vbool)(mask))
#define SIGN_OF(x) ((Bits)(x) & (Bits)K(-0.0))
#define FLIPPED(x, sign) (Real)((Bits)(x) ^ (sign))
#define OR_NAN(x, mask) (Real)((Mask)(x) | (mask))  // All ones is a NaN.
#define INFINITE K(__builtin_inf())
#define POLY(name, x) F(polynomial)(x, TABLE(name), sizeof TABLE(name) / sizeof TABLE(name)[0])

// float64 comes first, since float32 has it reduce large angles.
#define BITS 64
#define REAL hf64
#define Real vhf64
#define Mask vhi64
#define Bits vhu64
#define Number double
#define FRACTION 52  // bits after the point
#define BIAS 1023
#define TABLE(name) TABLE_##name##_64
#define LIBM(fn) __builtin_##fn
#define COMMON SHARED
#include "elementary/functions.h"

#define BITS 32
#define REAL f32
#define Real vf32
#define Mask vi32
#define Bits vu32
#define Number float
#define FRACTION 23
#define BIAS 127
#define TABLE(name) TABLE_##name
#define LIBM(fn) __builtin_##fn##f
#define COMMON INLINE  // for the functions that networks use, which are short in float32
#include "elementary/functions.h"

WIDE_UNARY(exp, f64) WIDE_UNARY(expm1, f64) WIDE_UNARY(log, f64) WIDE_UNARY(log1p, f64)
WIDE_UNARY(sin, f64) WIDE_UNARY(cos, f64) WIDE_UNARY(tan, f64)
WIDE_UNARY(asin, f64) WIDE_UNARY(acos, f64) WIDE_UNARY(atan, f64) WIDE_BINARY(atan2, f64)
WIDE_UNARY(sinh, f64) WIDE_UNARY(cosh, f64) WIDE_UNARY(tanh, f64)
WIDE_UNARY(asinh, f64) WIDE_UNARY(acosh, f64) WIDE_UNARY(atanh, f64)
WIDE_UNARY(erf, f64) WIDE_UNARY(erfc, f64) WIDE_BINARY(pow, f64)
WIDE_BINARY(fmod, f64) WIDE_BINARY(mod, f64) WIDE_BINARY(floordiv, f64)

// A user's op follows this header, and may want these names.
#undef F
#undef K
#undef FMA
#undef CHOOSE
#undef ANY
#undef SIGN_OF
#undef FLIPPED
#undef OR_NAN
#undef INFINITE
#undef POLY
