"""Prints the largest error of each transcendental function of vector.h, for docs/numerics.md.

python tools/measure_vector_math.py [MILLIONS [FUNCTION ...]]

It tries so many million arguments for each function and type, 1 by default. The exact value is the C library's in the
next wider type, so the figures for float64 need a `long double` that is wider than `double`.
"""

import ctypes
import sys

from satura.runtime.toolchain import build
from satura.targets.host import host

COMMON = """
#define PAIRED
#include <math.h>
#include "vector.h"

static uint64_t random_bits(void) {
    static uint64_t state = 1;
    state ^= state << 13, state ^= state >> 7;
    return state ^= state << 17;
}
static double between(double low, double high) { return low + (high - low) * (random_bits() >> 11) * 0x1p-53; }

// Numbers of every size, numbers of the sizes at which these functions bend, and numbers near 1.
static double argument(int range) {
    const double sign = random_bits() & 64 ? 1 : -1, fraction = between(1, 2);
    switch (random_bits() >> 20 & 3) {
        case 0: return sign * ldexp(fraction, between(-1.2 * range, range));
        case 1: return sign * ldexp(fraction, between(-6, 10));
        case 2: return between(-2, 2);
        default: return sign * (1 + between(-1, 1) * ldexp(1, between(-30, 0)));
    }
}

// For half of all x, an exponent that takes the power anywhere from underflow to overflow.
static double exponent(double x, int range) {
    return random_bits() & 64 ? argument(range) : between(-1.2 * range, range) / log2(fabs(x));
}

static double ulps(long double found, long double exact, long double rounded, int range, int fraction) {
    if (isnan(found) || isnan(exact)) return isnan(found) && isnan(exact) ? 0 : INFINITY;
    if (found == rounded && (isinf(found) || exact == 0)) return !signbit(found) == !signbit(exact) ? 0 : INFINITY;
    return fabsl(found - exact) / ldexpl(1, ilogbl(fmaxl(fabsl(exact), ldexpl(1, 2 - range))) - fraction);
}
"""
SWEEP = """
double sweep_{fn}_{t}(int64_t count, double *worst_at) {{
    double worst = 0;
    for (int64_t done = 0; done < count; done += LANES) {{
        {t}_t x[LANES], y[LANES], found[LANES];
        for (int i = 0; i < LANES; i++) x[i] = argument({range}), y[i] = {second};
        store_{t}(found, {fn}_{t}({vectors}));
        for (int i = 0; i < LANES; i++) {{
            const long double exact = {fn}{wider}({numbers});
            const double error = ulps(found[i], exact, ({t}_t)exact, {range}, {fraction});
            if (error > worst) worst = error, worst_at[0] = x[i], worst_at[1] = y[i];
        }}
    }}
    return worst;
}}
"""
TYPES = {"f32": {"range": 128, "fraction": 23, "wider": ""}, "f64": {"range": 1024, "fraction": 52, "wider": "l"}}
FUNCTIONS = "exp expm1 log log1p pow erf erfc sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
SECOND = {"pow": "exponent(x[i], {range})", "atan2": "argument({range})"}


def sweep_source(fn: str, t: str) -> str:
    """The C function that gives the largest error of one function, and where it is."""
    names = "xy" if fn in SECOND else "x"
    vectors, numbers = (", ".join(form.format(name) for name in names) for form in (f"load_{t}({{}})", "{}[i]"))
    second = SECOND.get(fn, "0").format(**TYPES[t])
    return SWEEP.format(fn=fn, t=t, second=second, vectors=vectors, numbers=numbers, **TYPES[t])


def main() -> None:
    """Build the sweeps for this machine and run them."""
    count, functions = int(1e6 * float(sys.argv[1] if sys.argv[1:] else 1)), sys.argv[2:] or FUNCTIONS.split()
    sweeps = (sweep_source(fn, t) for fn in functions for t in TYPES)
    library = ctypes.CDLL(str(build("".join([f"#define LANES {host().lanes}", COMMON, *sweeps]))))
    for fn in functions:
        cells = []
        for t in TYPES:
            sweep, worst_at = library[f"sweep_{fn}_{t}"], (ctypes.c_double * 2)()
            sweep.restype = ctypes.c_double
            error = sweep(ctypes.c_int64(count), worst_at)
            cells.append(f"{t} {error:5.2f} ulp at {', '.join(map(repr, worst_at[: 1 + (fn in SECOND)])):48}")
        print(f"{fn:6}", *cells, flush=True)


if __name__ == "__main__":
    main()
