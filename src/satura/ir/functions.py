"""The scalar functions and the dtypes that each takes. Composite ops and the verifier look them up here."""

import math

import numpy as np

from satura.ir.dtypes import DType

FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
INTEGERS = frozenset(dtype for dtype in DType if dtype.is_integer)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.bool}
ALL = frozenset(DType)


def _taking(dtypes: frozenset[DType], names: str) -> dict[str, frozenset[DType]]:
    return dict.fromkeys(names.split(), dtypes)


# Integers wrap around. `max` and `min` give NaN if either side is NaN. `round` takes a tie to the even side.
# `floordiv` and `mod` round the quotient down, as Python does; `truncdiv` and `fmod` round it towards zero, as C does.
# Dividing an integer by zero raises ZeroDivisionError. `not`, `and`, `or` and `xor` are bitwise. A shift by a negative
# count, or by the width or more, shifts everything out.
UNARY = (
    _taking(NUMBERS, "neg abs")
    | _taking(BITS, "not")
    | _taking(FLOATS, "recip sqrt floor ceil trunc round exp expm1 log log1p erf erfc")
    | _taking(FLOATS, "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh")
)
COMPARISONS = _taking(NUMBERS, "lt le") | _taking(ALL, "eq ne")
BINARY = (
    _taking(NUMBERS, "add sub mul max min floordiv mod fmod")
    | _taking(FLOATS, "div pow atan2 copysign")
    | _taking(INTEGERS, "truncdiv shl shr")
    | _taking(BITS, "and or xor")
    | COMPARISONS
)
# For dot-product instructions. The 32 bits of a word hold several narrow members, of these types for the first operand
# and the second. Each function multiplies two words member by member, and adds the products.
DOTS = {
    "dot_u8_i8": (DType.uint8, DType.int8),
    "dot_u8_i7": (DType.uint8, DType.int8),
    "dot_i8": (DType.int8, DType.int8),
    "dot_i16": (DType.int16, DType.int16),
    "dot_bf16": (DType.bfloat16, DType.bfloat16),
}
SEVEN_BITS = 64  # In `dot_u8_i7` each pair of products saturates at 16 bits. With members up to this size none does.
PRODUCTS = frozenset({"mul", *DOTS})
# For members of each type: the function that puts two side by side, the first in the lower half, and its own type.
PAIRS = dict.fromkeys((DType.int8, DType.uint8), ("pair_i8", DType.int16))
PAIRS |= {DType.int16: ("pair_i16", DType.int32), DType.bfloat16: ("pair_bf16", DType.float32)}
ON_WORDS = {name: frozenset({DType.float32 if x.is_float else DType.int32}) for name, (x, _) in DOTS.items()}
ON_WORDS |= {name: frozenset({dtype}) for name, dtype in PAIRS.values()}
# The unary function `reinterpret` keeps the bits of its operand, and gives them the type that is listed for it here.
REINTERPRETED = {DType.float32: DType.int32, DType.float64: DType.int64}
REINTERPRETED |= {integer: real for real, integer in REINTERPRETED.items()}
# The associative and commutative functions, which Reduce, Scan and Scatter may carry.
FOLDS = {name: BINARY[name] for name in ("add", "mul", "max", "min", "and", "or")}
# A Scan may also carry one of these, which are no folds: each result depends on the whole line, so it cannot be split.
# `sort` puts the line in rising order. `select` takes the line's last element for a rank, which it clamps, and gives
# every position the element that has that rank among the others.
ORDERINGS = _taking(frozenset({DType.int32, DType.int64}), "sort select")
DIVISIONS = frozenset({"floordiv", "mod", "truncdiv", "fmod"})


def identity(fn: str, dtype: DType) -> float:
    """The identity element of a fold, which is its result over an empty dim."""
    match fn:
        case "add" | "or":
            return 0
        case "mul":
            return 1
        case "and":
            return 1 if dtype is DType.bool else 255 if dtype is DType.uint8 else -1
        case "max":
            return -math.inf if dtype.is_float else np.iinfo(dtype.numpy).min
        case "min":
            return math.inf if dtype.is_float else np.iinfo(dtype.numpy).max
    raise ValueError(f"{fn} is not a fold")
