"""How weights lie in memory. All plans of a model read one copy of each matrix, so its layout is settled here.

A matrix's *rows* run along the dim that products sum over. `PANEL` rows are interleaved, so that a vector holds one
step of the sum for many rows, and a panel is one stream through memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from satura.ir.dtypes import Array, DType

PANEL = 32
FLOATS = {"f32": DType.float32, "bf16": DType.bfloat16, "f16": DType.float16}
FORMATS = (*FLOATS, "int8", "int4")
_NUMBERS_AT_ONCE = 1 << 18  # while packing, so that the temporaries stay in the cache


@dataclass(frozen=True)
class Coded:
    """Rows whose numbers are `(codes - zero) * scale - offset`.

    The scale and the offset are each a product of factors. A factor has a column for each of its *groups*, which are
    equal runs of a row. The first scale has the shortest groups.
    """

    codes: Array  # uint8
    bits: int
    zero: int
    scales: tuple[Array, ...]
    offsets: tuple[Array, ...] = ()

    def numbers(self) -> Array:
        def spread(factor: Array) -> Array:
            return factor.astype(np.float32).repeat(self.codes.shape[1] // factor.shape[1], 1)

        scaled: Array = (self.codes.astype(np.float32) - self.zero) * prod(map(spread, self.scales))
        return scaled - prod(map(spread, self.offsets)) if self.offsets else scaled


Rows = Callable[[slice], Array | Coded]


@dataclass(frozen=True)
class Part:
    """One array of a weight, and where it starts among the model's bytes."""

    shape: tuple[int, ...]
    dtype: DType
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Stored:
    """A weight. Unless it is a matrix, it is one part in the model's own shape.

    A matrix's parts are `[panel, step, row]`, after any leading dims, such as one for experts. They are its floats, or
    else the bit planes of its codes, its scales and its offsets.
    """

    parts: tuple[Part, ...]
    rows: int = 0  # of a matrix, without those that fill its last panel
    is_transposed: bool = False  # The model has its rows as columns.
    planes: tuple[int, ...] = ()  # the bits of each, lowest first
    zero: int = 0
    scales: int = 0  # factors
    first: int = 0  # the number of its first row, if other weights lie in the same parts
    has_columns: bool = False  # A last part has a factor for each position in a row.


Encoded = Iterator[tuple[dict[str, Stored], list[Array]]]  # the weights that share some parts, by name, and those


def planes_of(bits: int) -> tuple[int, ...]:
    return tuple(width for width in (8, 4, 2, 1) if bits & width)


def joined(readers: Sequence[Rows], counts: Sequence[int]) -> Rows:
    """The rows of several matrices of one type, which have so many each."""

    def read(at: slice) -> Array | Coded:
        pieces: list[Any] = []
        for reader, start, count in zip(readers, [0, *accumulate(counts)], counts, strict=False):
            own = slice(max(at.start - start, 0), min(at.stop - start, count))
            pieces += [reader(own)] if own.start < own.stop else []
        if len(pieces) == 1 or not isinstance(first := pieces[0], Coded):
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        codes, *factors = map(np.concatenate, zip(*((x.codes, *x.scales, *x.offsets) for x in pieces), strict=True))
        scales = len(first.scales)
        return Coded(codes, first.bits, first.zero, tuple(factors[:scales]), tuple(factors[scales:]))

    return read


def with_columns(stored: Stored, arrays: list[Array], factors: Array) -> tuple[Stored, list[Array]]:
    return replace(stored, parts=(*stored.parts, Part(factors.shape, DType.float32)), has_columns=True), [
        *arrays,
        factors,
    ]


def packed(
    read: Rows, shape: Sequence[int], panel: int, is_transposed: bool, least: int = 0
) -> tuple[Stored, list[Array]]:
    """The matrices of `shape`, which ends with the rows and their length.

    `read` numbers the rows of all in turn, and is asked for at least `least` at once where there are so many.
    """
    *leading, rows, length = shape
    panels, arrays, chunk = -(-rows // panel), list[Array](), None
    for matrix, first, end in _chunks(
        prod(leading), rows, max(_NUMBERS_AT_ONCE // length, least, panel) // panel * panel
    ):
        chunk = read(slice(matrix * rows + first, matrix * rows + end))
        parts = [*_words(chunk), *chunk.scales, *chunk.offsets] if isinstance(chunk, Coded) else [chunk]
        arrays = arrays or [np.empty((prod(leading), panels, x.shape[1], panel), x.dtype) for x in parts]
        for whole, part in zip(arrays, parts, strict=True):
            filled = np.concatenate([part, np.zeros((-len(part) % panel, part.shape[1]), part.dtype)])
            whole[matrix, first // panel : -(-end // panel)] = filled.reshape(-1, panel, part.shape[1]).swapaxes(1, 2)
    arrays = [x.reshape(*leading, *x.shape[1:]) for x in arrays]
    described = tuple(Part(x.shape, DType.of(x.dtype)) for x in arrays)
    if not isinstance(chunk, Coded):
        return Stored(described, rows, is_transposed), arrays
    return Stored(described, rows, is_transposed, planes_of(chunk.bits), chunk.zero, len(chunk.scales)), arrays


def _chunks(matrices: int, rows: int, step: int) -> Iterator[tuple[int, int, int]]:
    return ((matrix, first, min(first + step, rows)) for matrix in range(matrices) for first in range(0, rows, step))


def _words(coded: Coded) -> Iterator[Array]:
    """Each plane as int32. A dot-product instruction takes four codes, one from each byte of a word.

    Those four come from the four quarters of a group, so that whole vectors of the other factor can be packed to match.
    In a plane of fewer than eight bits, successive fours share a word, from the low bits of its bytes up.
    """
    rows, groups = coded.scales[0].shape
    fours = coded.codes.reshape(rows, groups, 4, -1).swapaxes(2, 3).reshape(rows, -1, 4)
    fours, low = np.ascontiguousarray(fours).view("<u4")[..., 0], 0
    for bits in planes_of(coded.bits):
        fields = (fours >> low & 0x01010101 * (2**bits - 1)).reshape(rows, -1, 8 // bits)
        yield reduce(np.bitwise_or, (fields[..., n] << bits * n for n in range(8 // bits))).view(np.int32)
        low += bits
