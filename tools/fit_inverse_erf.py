"""Fits the two polynomials of the inverse error function in composite/special.py, and prints them.

python tools/fit_inverse_erf.py
"""

import numpy as np
from fit_vector_math import Array, minimax, nodes, powers
from scipy import special


def ratio(w: Array) -> Array:
    """erfinv(x) / x, where w = -log(1 - x^2)."""
    x = np.sqrt(-np.expm1(-w))
    return -special.ndtri_exp(-w - np.log(2 + 2 * x)) / np.sqrt(2) / x


def main() -> None:
    """Print each table, and its largest relative error."""
    w, u = nodes(1e-4, 5), nodes(745**-0.5, 5**-0.5)
    for name, x, exact, count in (("CENTRE", w - 2.5, ratio(w), 10), ("TAIL", u - 0.25, ratio(u**-2) * u, 12)):
        basis = powers(x, range(count))
        found = minimax(basis, exact, exact)
        print(f"_{name} = ({', '.join(str(np.float32(each)) for each in found)})")
        print(f"# {np.abs(basis @ found / exact - 1).max():.1e}")


if __name__ == "__main__":
    main()
