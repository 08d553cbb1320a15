"""Prints the largest error of each float32 polynomial in vector_math.h, against libm in float64.

python tools/measure_vector_math.py [STEP]

tries every STEP-th bit pattern. The default is 101; 1 tries them all, which takes minutes.
"""

import ctypes
import sys

from satura.runtime.toolchain import build
from satura.targets.host import host

SWEEP = """
double sweep_{fn}(int step, float *worst_at) {{
    double worst = 0;
    for (int64_t first = 0; first < 1LL << 32; first += LANES * step) {{
        const vf32 x = (vf32)(lane_i32() * step + (int32_t)first), y = {fn}_f32(x);
        for (int i = 0; i < LANES; i++) {{
            const double error = ulps(y[i], {fn}(x[i]));
            if (error > worst) worst = error, *worst_at = x[i];
        }}
    }}
    return worst;
}}
"""
ULPS = """
#include <math.h>
#include "vector.h"
static double ulps(float found, double exact) {
    if (isnan(found) || isnan(exact)) return isnan(found) && isnan(exact) ? 0 : INFINITY;
    if (isinf(found) && found == (float)exact) return 0;
    return fabs(found - exact) / ldexp(1, ilogb(fmax(fabs(exact), 0x1p-126)) - 23);
}
"""
FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")


def main() -> None:
    """Build the sweeps for this machine and run them."""
    step = int(sys.argv[1]) if len(sys.argv) > 1 else 101
    source = f"#define LANES {host().lanes}\n{ULPS}" + "".join(SWEEP.format(fn=fn) for fn in FUNCTIONS)
    library = ctypes.CDLL(str(build(source)))
    for fn in FUNCTIONS:
        sweep, worst_at = library[f"sweep_{fn}"], ctypes.c_float()
        sweep.restype = ctypes.c_double
        print(f"{fn:6} {sweep(step, ctypes.byref(worst_at)):.2f} ulp at {worst_at.value:.9g}", flush=True)


if __name__ == "__main__":
    main()
