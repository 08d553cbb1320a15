"""Fits the approximations of the WGSL prelude, and prints its polynomials.wgsl.

python tools/fit_wgsl_math.py > src/satura/codegen/gpu/include/polynomials.wgsl
"""

import math

import mpmath
import numpy as np
from fit_vector_math import Array, minimax, nodes, polynomial, powers, tables
from scipy import special


def polynomials() -> dict[str, tuple[str, Array | list[float]]]:
    """Each polynomial by name, with what it stands for. Those of the CPU's header serve where they can."""
    r = nodes(-0.51, 0.51) * math.log(2)
    angle, slope, small = nodes(0, math.pi / 4), nodes(0, 0.4143), nodes(0, 1)
    x = nodes(0.25, 10.1)  # From there on, erfc rounds to 0.
    scaled = special.erfcx(x) * (x + 0.5)
    return {
        "expm1": ("expm1(r) = r + r^2 P(r) for |r| <= log(2) / 2.", polynomial(r, np.expm1(r), r, range(2, 7))),
        "log": tables()["LOG"],
        "sin": (
            "sin(r) = r + r^3 P(r^2) for |r| <= pi / 4.",
            polynomial(angle, np.sin(angle), angle, range(3, 8, 2)),
        ),
        "cos": ("cos(r) = 1 + r^2 P(r^2) for |r| <= pi / 4.", polynomial(angle, np.cos(angle), 1, range(2, 9, 2))),
        "atan": (
            "atan(t) = t + t^3 P(t^2) for |t| <= tan(pi / 8).",
            polynomial(slope, np.arctan(slope), slope, range(3, 12, 2)),
        ),
        "erf": ("erf(x) = x + x P(x^2) for |x| <= 1.", polynomial(small, special.erf(small), small, range(1, 14, 2))),
        "erfc": (
            "erfc(x) = exp(-x^2) P((x - 2) / (x + 2)) / (x + 1/2) for x from 1/4 to 10.1.",
            minimax(powers((x - 2) / (x + 2), range(10)), scaled, scaled),
        ),
    }


def main() -> None:
    """Print the file."""
    print("// Written by tools/fit_wgsl_math.py.")
    for name, (meaning, values) in polynomials().items():
        last, *others = (f"{np.float32(value)!s}f" for value in values[::-1])
        print(f"\n// {meaning}\nfn {name}_polynomial(x: f32) -> f32 {{\n    var p = {last};")
        print(*(f"    p = fma(p, x, {literal});" for literal in others), "    return p;\n}", sep="\n")
    with mpmath.workprec(256):
        bits = int(2 / mpmath.pi * 2**224)
    words = ", ".join(f"0x{bits >> shift & 0xFFFFFFFF:08x}u" for shift in range(224, -1, -32))
    print("\n// The binary digits of 2 / pi, the highest first. The point is after the first word.")
    print(f"const TWO_OVER_PI = array(\n    {words});")


if __name__ == "__main__":
    main()
