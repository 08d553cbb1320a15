"""Fits the approximations of vector_math.h, and prints its vector_coefficients.h.

python tools/fit_vector_math.py > src/satura/codegen/include/vector_coefficients.h
"""

import math
import textwrap
from fractions import Fraction

import mpmath
import numpy as np
from numpy.typing import NDArray
from scipy import special

Array = NDArray[np.float64]


def nodes(low: float, high: float, count: int = 2000) -> Array:
    """Chebyshev nodes: dense at the ends, where the error of a fit swings fastest."""
    return low + (high - low) * (1 - np.cos(np.pi * (np.arange(count) + 0.5) / count)) / 2


def powers(x: Array, exponents: range) -> Array:
    """One column for each power of x."""
    return np.stack([x**exponent for exponent in exponents], axis=1)


def minimax(basis: Array, target: Array, scale: Array) -> Array:
    """The float32 coefficients c that make the largest |basis @ c - target| / scale small.

    Lawson's reweighted least squares. Coefficients are rounded one at a time, and the rest fitted again to make
    up for it.
    """
    found = np.zeros(basis.shape[1])
    weights = np.ones(len(target))
    for fixed in range(len(found)):
        rest = target - basis[:, :fixed] @ found[:fixed]
        for _ in range(200):
            rows = np.sqrt(weights) / scale
            found[fixed:] = np.linalg.lstsq(basis[:, fixed:] * rows[:, None], rest * rows, rcond=1e-15)[0]
            weights *= np.abs((basis @ found - target) / scale)
            weights = weights / weights.max() + 1e-9
        found[fixed] = np.float32(found[fixed])
    return found


def polynomial(x: Array, exact: Array, leading: Array | float, exponents: range) -> Array:
    """The coefficients of the powers that follow `leading`, for the least relative error."""
    return minimax(powers(x, exponents), exact - leading, np.abs(exact))


def erf_odds(count: int) -> Array:
    """P in erf(x) = y / (y + sqrt(pi) / 2), where y = x + w^2 and w = x (P(x)^4 + 3/4)."""
    x = nodes(0, 3.92)  # From there on, erf rounds to 1.
    exact = math.sqrt(math.pi) / 2
    # The header's constant is rounded. P can make up for that, but only away from 0, where it has a say.
    constant = exact + (float(np.float32(exact)) - exact) * np.tanh(30 * x) ** 2
    y = constant * special.erf(x) / special.erfc(x)
    w = np.sqrt(y - x)
    p = (w / x - 0.75) ** 0.25
    # How far P has to move to cause a relative error of 1 in erf.
    return minimax(powers(x, range(count)), p, y / special.erfc(x) / (8 * w * x * p**3))


def split(value: str, *bits: int) -> list[float]:
    """A constant as a sum of numbers with so many significant bits."""
    rest, parts = Fraction(value), []
    for width in bits:
        unit = Fraction(2) ** (math.frexp(rest)[1] - width)
        parts.append(float(round(rest / unit) * unit))
        rest -= Fraction(parts[-1])
    return parts


def tables() -> dict[str, tuple[str, Array | list[float]]]:
    """Each table by name, with what it stands for."""
    mpmath.mp.dps = 40
    r = nodes(-0.5, 0.5) * math.log(2)
    f = nodes(math.sqrt(0.5) - 1, math.sqrt(2) - 1)
    angle = nodes(0, 1.005 * math.pi / 2)  # A little over, as the nearest multiple of pi is found inexactly.
    return {
        "LN2": ("log(2) as a sum. An exponent times the first part is exact.", split(str(+mpmath.ln2), 15, 24)),
        "PI": ("pi as a sum.", split(str(+mpmath.pi), 24, 24, 24)),
        "EXP": ("exp(r) = 1 + r P(r) for |r| <= log(2) / 2.", polynomial(r, np.exp(r), 1, range(1, 6))),
        "EXPM1": ("expm1(r) = r + r^2 P(r) for |r| <= log(2) / 2.", polynomial(r, np.expm1(r), r, range(2, 7))),
        "TANH": (
            "expm1(2 r) / 2 = r + r^2 P(r) for |r| <= log(2) / 4.",
            polynomial(r / 2, np.expm1(r) / 2, r / 2, range(2, 7)),
        ),
        "LOG": (
            "log(1 + f) = f + f^2 P(f) for 1 + f from sqrt(1/2) to sqrt(2).",
            polynomial(f, np.log1p(f), f, range(2, 10)),
        ),
        "SIN": (
            "sin(r) = r + r^3 P(r^2) for |r| <= pi / 2.",
            polynomial(angle, np.sin(angle), angle, range(3, 10, 2)),
        ),
        "ERF": ("erf(x) = y / (y + sqrt(pi) / 2), where y = x + (x (P(x)^4 + 3/4))^2, for x from 0 to 4.", erf_odds(9)),
    }


def main() -> None:
    """Print the header."""
    print("// Written by tools/fit_vector_math.py. Polynomials start with the constant term.")
    for name, (meaning, values) in tables().items():
        literals = "\n    ".join(textwrap.wrap(", ".join(f"{np.float32(value)!s}f" for value in values), 112))
        print(f"\n// {meaning}\nstatic const float TABLE_{name}[] = {{\n    {literals}}};")


if __name__ == "__main__":
    main()
