"""Fits the approximations of the CPU's transcendental functions, and writes their two headers of coefficients.

python tools/fit_vector_math.py
"""

import math
import textwrap
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import mpmath
import numpy as np
from numpy.typing import NDArray
from scipy import special

from satura.runtime.toolchain import INCLUDE

Array = NDArray[np.float64]
Exact = Callable[[Any], Any]  # A function of mpmath's numbers.
Tables = dict[str, tuple[str, Array | list[float]]]


def nodes(low: float, high: float, count: int = 2000) -> Array:
    """Chebyshev nodes: dense at the ends, where the error of a fit swings fastest."""
    return low + (high - low) * (1 - np.cos(np.pi * (np.arange(count) + 0.5) / count)) / 2


def powers(x: Array, exponents: range) -> Array:
    """One column for each power of x."""
    return np.stack([x**exponent for exponent in exponents], axis=1)


def lawson(basis: Array, target: Array, scale: Array, weights: Array, rounds: int) -> Array:
    """The c that makes the largest |basis @ c - target| / scale small, by least squares. It adapts `weights`."""
    for _ in range(rounds):
        rows = np.sqrt(weights) / scale
        found = np.linalg.lstsq(basis * rows[:, None], target * rows, rcond=1e-15)[0]
        weights *= np.abs((basis @ found - target) / scale)
        weights[:] = weights / weights.max() + 1e-9
    return found


def minimax(basis: Array, target: Array, scale: Array) -> Array:
    """The same in float32. Coefficients are rounded one at a time, and the rest fitted again to make up for it."""
    found = np.zeros(basis.shape[1])
    weights = np.ones(len(target))
    for fixed in range(len(found)):
        rest = target - basis[:, :fixed] @ found[:fixed]
        found[fixed] = np.float32(lawson(basis[:, fixed:], rest, scale, weights, 200)[0])
    return found


def fitted(exact: Exact, scale: Exact, low: float, high: float, count: int, dtype: type[np.floating]) -> list[float]:
    """The polynomial P of `count` terms that makes the largest |P(x) - exact(x)| / scale(x) small.

    Doubles cannot tell a float64 fit from its target, so they only fit corrections to a misfit that mpmath computes.
    """
    x = nodes(low, high, 300)
    points = np.array(list(map(mpmath.mpf, x)))
    scales = np.array([float(scale(point)) for point in points])
    misfit, found = np.array(list(map(exact, points))), np.full(count, mpmath.mpf(0))
    basis, exact_basis = powers(x, range(count)), powers(points, range(count))
    norms, weights = np.abs(basis / scales[:, None]).max(axis=0), np.ones(len(x))
    for fixed in range(count):
        for rounds in (1, 1, 30):
            step = lawson(
                (basis / norms)[:, fixed:], misfit.astype(float), scales, weights if rounds > 1 else +weights, rounds
            )
            found[fixed:] += step / norms[fixed:]
            misfit -= exact_basis[:, fixed:] @ (step / norms[fixed:])
        rounding = float(dtype(float(found[fixed]))) - found[fixed]
        found[fixed] += rounding
        misfit -= exact_basis[:, fixed] * rounding
    return list(map(float, found))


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


def tables() -> Tables:
    """The float32 tables that WebGPU shares, by name, with what each stands for."""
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


def odd_function(name: str, high: float, count: int, dtype: type[np.floating]) -> tuple[str, list[float]]:
    """The table of a function that starts as x does, for the least relative error."""
    fn, root = getattr(mpmath, name), mpmath.sqrt

    def scale(z: Any) -> Any:
        return fn(root(z)) / root(z) / z

    found = fitted(lambda z: scale(z) - 1 / z, scale, 0, high**2, count, dtype)
    return f"{name}(x) = x + x^3 P(x^2) for |x| <= {high:.3g}.", found


def elementary_tables(dtype: type[np.floating]) -> Tables:
    """Those that both types have, and `tables` lacks."""
    wide, bits, root = dtype is np.float64, np.finfo(dtype).nmant + 1, mpmath.sqrt

    def atanh(z: Any) -> Any:
        return (2 * mpmath.atanh(root(z)) / root(z) - 2 - 2 * z / 3) / z**2

    def erfc(t: Any) -> Any:
        x = 3 * (1 + t) / (1 - t)
        return mpmath.erfc(x) * mpmath.exp(x * x) * (1 + 2 * x)

    return {
        "TWO_THIRDS": ("2/3 as a sum.", split("2/3", bits, bits)),
        "TAN": odd_function("tan", 1.01 * math.pi / 4, 14 if wide else 6, dtype),
        "ASIN": odd_function("asin", 0.5, 12 if wide else 5, dtype),
        "ATAN": odd_function("atan", 1, 20 if wide else 8, dtype),
        "ATANH": (
            "2 atanh(s) = 2 s + s^3 (2/3 + s^2 P(s^2)) for |s| <= 0.172.",
            fitted(atanh, lambda z: z**-2, 0, 0.172**2, 7 if wide else 3, dtype),
        ),
        "ERFC": (
            "erfc(x) = exp(-x^2) (1 + P(t)) / (1 + 2 x), where t = (x - 3) / (x + 3), until erfc is 0.",
            fitted(lambda t: erfc(t) - 1, erfc, -1, 0.81 if wide else 0.56, 23 if wide else 10, dtype),
        ),
    }


def float64_tables() -> Tables:
    """Those of the functions that float32 has in `tables`."""
    half = 1.001 * math.log(2) / 2

    def exponent(x: Any) -> Any:
        return (-mpmath.log(mpmath.erfc(x)) - 2 / math.sqrt(math.pi) * x) / x**2

    return {
        "LN2": ("log(2) as a sum.", split(str(+mpmath.ln2), 42, 53)),
        "PI": ("pi as a sum.", split(str(+mpmath.pi), 53, 53, 53)),
        "EXPM1": (
            "expm1(r) = r + r^2 P(r) for |r| <= log(2) / 2.",
            fitted(lambda r: (mpmath.expm1(r) - r) / r**2, lambda r: 1 / abs(r), -half, half, 11, np.float64),
        ),
        "SIN": odd_function("sin", 1.005 * math.pi / 2, 8, np.float64),
        "ERF": (
            "-log(erfc(x)) = 2 x / sqrt(pi) + x^2 P(x) for x from 0 to 6.",
            fitted(exponent, lambda x: mpmath.erf(x) / mpmath.erfc(x) / x**2, 0, 6, 21, np.float64),
        ),
    }


def inverse_pi(count: int) -> str:
    """The C for its first words."""
    with mpmath.workprec(64 * count + 64):
        words = [f"{int(mpmath.ldexp(1 / mpmath.pi, 64 * place)) % 2**64:#018x}" for place in range(count)]
    return array("uint64_t TABLE_INVERSE_PI", "The bits of 1 / pi, from 64 places before the point.", words)


def array(declared: str, meaning: str, literals: list[str]) -> str:
    """The C for one table."""
    lines = "\n    ".join(textwrap.wrap(", ".join(literals), 112, break_on_hyphens=False))
    return f"\n// {meaning}\nstatic const {declared}[] = {{\n    {lines}}};\n"


def header(narrow: Tables, wide: Tables) -> str:
    """The C for tables of float32 and of float64."""
    text = "// Written by tools/fit_vector_math.py. Polynomials start with the constant term.\n"
    for name, (meaning, values) in narrow.items():
        text += array(f"float TABLE_{name}", meaning, [f"{np.float32(value)!s}f" for value in values])
    for name, (meaning, values) in wide.items():
        text += array(f"double TABLE_{name}_64", meaning, list(map(repr, values)))
    return text


def main() -> None:
    """Metal's functions use the first header too, so it must have no doubles."""
    (INCLUDE / "vector_coefficients.h").write_text(header(tables(), {}))
    mpmath.mp.dps = 70
    text = header(elementary_tables(np.float32), float64_tables() | elementary_tables(np.float64))
    (INCLUDE / "elementary" / "coefficients.h").write_text(text + inverse_pi(20))


if __name__ == "__main__":
    main()
