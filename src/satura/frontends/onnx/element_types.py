"""ONNX's element types that kernels lack: wider unsigned integers, integers of 4 bits and 2, and floats of 8 and fewer.

A tensor of one is `Coded`: the graph holds its bits, in an integer type of the size that NumPy gives an element.
`coded_rules.py` decodes it for an op that computes, and encodes the result.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.ir.dtypes import DType, numpy_dtype
from satura.ir.graph.nodes import Node, Unary


@dataclass(frozen=True)
class Integers:
    name: str  # NumPy's
    bits: int
    held: DType  # the type that holds the bits
    wide: DType  # the type in which it is computed. Only uint64 has values that this lacks.

    @property
    def bounds(self) -> tuple[int, int]:
        least = 0 if self.name.startswith("u") else -(1 << (self.bits - 1))
        return least, least + (1 << self.bits) - 1

    def decode(self, bits: Node) -> Node:
        x, least = pw.cast(bits, self.wide), self.bounds[0]
        return x if self.bits == 64 else pw.add(pw.both(pw.sub(x, least), (1 << self.bits) - 1), least)

    def encode(self, x: Node, saturate: bool = True) -> Node:
        """An integer wraps around, and a float is cut to a whole number first."""
        if x.dtype.is_float and self.bits == 64:
            x = pw.cast(x, DType.float64)
            x = pw.where(pw.lt(x, 2.0**63), x, pw.sub(x, 2.0**64))
        if x.dtype.is_float and self.bits < 8:  # ONNX leaves a float out of range open, and its reference gives 0.
            x = pw.where(pw.both(pw.lt(self.bounds[0] - 1, x), pw.lt(x, self.bounds[1] + 1)), x, 0)
        whole = pw.cast(x, self.wide)
        return pw.cast(pw.both(whole, (1 << self.bits) - 1) if self.bits < 8 else whole, self.held)


@dataclass(frozen=True)
class Floats:
    name: str
    bits: int

    held = DType.uint8
    wide = DType.float32

    @property
    def _values(self) -> list[float]:
        return _values(self.name, self.bits)

    @property
    def _layout(self) -> tuple[int, int, int]:
        """The bits of the fraction, the exponent of the least normal number, and the code of the largest number."""
        positive = self._values[: 1 << (self.bits - 1)]
        fraction = positive.index(2.0) - positive.index(1.0)
        return (
            fraction.bit_length() - 1,
            int(math.log2(positive[fraction])),
            positive.index(max(filter(math.isfinite, positive))),
        )

    def decode(self, bits: Node) -> Node:
        (fraction, least, _), sign = self._layout, 1 << (self.bits - 1)
        code = pw.both(pw.cast(bits, DType.int32), 2 * sign - 1)
        size = pw.both(code, sign - 1)
        normal = Unary("reinterpret", pw.binary("shl", pw.add(size, (126 + least) << fraction), 23 - fraction))
        value = pw.where(
            pw.lt(size, 1 << fraction), pw.mul(pw.cast(size, DType.float32), 2.0 ** (least - fraction)), normal
        )
        value = pw.where(pw.lt(code, sign), value, pw.neg(value))
        for at, special in enumerate(self._values):
            value = value if math.isfinite(special) else pw.where(pw.eq(code, at), special, value)
        return value

    def encode(self, x: Node, saturate: bool = True) -> Node:
        """Rounded to the nearest, with ties to even. Too large a number becomes the largest, or else is not finite."""
        (fraction, least, largest), sign = self._layout, 1 << (self.bits - 1)
        x = pw.cast(x, DType.float32)
        size, dropped = pw.absolute(x), 23 - fraction
        word = pw.minimum(Unary("reinterpret", size), 0x7F800000)
        odd = pw.both(pw.binary("shr", word, dropped), 1)
        normal = pw.binary("shr", pw.add(word, pw.add(odd, (1 << (dropped - 1)) - 1)), dropped)
        small = pw.cast(pw.unary("round", pw.mul(pw.minimum(size, 1), 2.0 ** (fraction - least))), DType.int32)
        code = pw.where(pw.lt(size, 2.0**least), small, pw.sub(normal, (126 + least) << fraction))
        negative = pw.lt(Unary("reinterpret", x), 0)
        if math.isnan(self._values[sign]):  # The code of -0 is the only NaN.
            negative = pw.both(negative, pw.ne(code, 0))
        signed = pw.either(pw.minimum(code, largest), pw.where(negative, pw.cast(sign, DType.int32), 0))

        def coded(value: float) -> Node:
            ends = (
                np.array(each, np.float32).astype(numpy_dtype(self.name)).view(np.uint8).item()
                for each in (-value, value)
            )
            return pw.where(negative, *(pw.cast(end, DType.int32) for end in ends))

        signed = signed if saturate else pw.where(pw.lt(largest, code), coded(math.inf), signed)
        return pw.cast(pw.where(pw.isnan(x), coded(math.nan), signed), self.held)


@cache
def _values(name: str, bits: int) -> list[float]:
    with np.errstate(invalid="ignore"):
        return list(np.arange(1 << bits, dtype=np.uint8).view(numpy_dtype(name)).astype(np.float32).tolist())


Coding = Integers | Floats
CODINGS: dict[str, Coding] = {
    x.name: x
    for x in list[Coding](
        [
            Integers("uint16", 16, DType.int16, DType.int32),
            Integers("uint32", 32, DType.int32, DType.int64),
            Integers("uint64", 64, DType.int64, DType.int64),
            *(Integers(f"{kind}{bits}", bits, DType.uint8, DType.int8) for kind in ("int", "uint") for bits in (2, 4)),
            *(Floats(f"float8_{layout}", 8) for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")),
            Floats("float4_e2m1fn", 4),
        ]
    )
}


@dataclass(frozen=True)
class Coded:
    bits: Node
    coding: Coding

    def decoded(self) -> Node:
        return self.coding.decode(self.bits)


def dtype_of(dtype: Any) -> DType:
    """The type in which a graph holds the elements of a NumPy array."""
    name = np.dtype(dtype).name
    if name not in DType.__members__ and name not in CODINGS:
        raise UnsupportedError(f"tensors of {'strings' if name == 'object' else name} are not supported")
    return CODINGS[name].held if name in CODINGS else DType[name]


def typed(node: Node, dtype: Any) -> Node | Coded:
    """The value of a node that holds an array of NumPy's `dtype`."""
    return Coded(node, CODINGS[name]) if (name := np.dtype(dtype).name) in CODINGS else node


def held(x: Any) -> Any:
    return x.bits if isinstance(x, Coded) else x


def outer_name(x: object) -> str:
    return x.coding.name if isinstance(x, Coded) else ""
