"""Chooses how each of a model's weights is stored, and encodes them one at a time for `building`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from satura.ir.dtypes import Array, DType
from satura.llm import formats, products, rounding
from satura.llm.formats import FLOATS, PANEL, Coded, Part, Rows, Stored
from satura.llm.graphs import Lowered

_LEAST_SIZE = 1024  # A smaller matrix takes no time to read.


@dataclass(frozen=True, eq=False)
class Published:
    """A weight in a file. Tied weights are one object."""

    shape: tuple[int, ...]
    whole: Callable[[], Array]  # in any type of float, or in its own type if it is none
    rows: Rows | None = None  # reads some rows as the file has them, if that is in codes
    is_transposed: bool = False  # The model has those rows as columns.


def encoded(
    published: Mapping[str, Published], step: Lowered, format: str
) -> Iterator[tuple[list[str], Stored, list[Array]]]:
    """Each weight that the step reads, with its names. Those that are no matrices stay exact."""
    summed, looked_up = products.uses(step.graph.outputs)
    inputs = {name: node for node, name in step.named.items()}
    names: dict[Published, list[str]] = {}
    for name in (name for name in inputs if name in published):
        names.setdefault(published[name], []).append(name)
    for weight, own in names.items():
        along = set[int]().union(*(summed[inputs[name]] for name in own))
        is_table = any(inputs[name] in looked_up for name in own)
        is_large = len(weight.shape) in (2, 3) and prod(weight.shape) >= _LEAST_SIZE
        if is_large and (along in ({-1}, {-2}) or (is_table and not along and len(weight.shape) == 2)):
            yield own, *_matrix(weight, along == {-2}, bool(along), is_table, format)
        else:
            array = np.ascontiguousarray(weight.whole().astype(inputs[own[0]].dtype.numpy, copy=False))
            yield own, Stored((Part(weight.shape, DType.of(array.dtype)),)), [array]


def _matrix(
    weight: Published, is_transposed: bool, is_summed: bool, is_table: bool, format: str
) -> tuple[Stored, list[Array]]:
    *leading, rows, length = weight.shape
    rows, length = (length, rows) if is_transposed else (rows, length)
    # A table that is only looked up is read a row at a time.
    shape, panel = (*leading, rows, length), min(PANEL, 1 << (rows - 1).bit_length()) if is_summed else 1
    if weight.rows and format == "gguf" and weight.is_transposed == is_transposed:
        return formats.packed(weight.rows, shape, panel, is_transposed)
    numbers = weight.whole()
    matrices = (numbers.swapaxes(-1, -2) if is_transposed else numbers).reshape(-1, rows, length)

    def read(at: slice) -> Array:
        return matrices[at.start // rows, at.start % rows :][: at.stop - at.start]

    own = DType.of(numbers.dtype)
    dtype = FLOATS.get(format, own if format == "gguf" or own.itemsize == 2 else DType.bfloat16)
    # A table costs one row a token, so fewer bits would lose accuracy and gain no time.
    if format in ("int8", "int4") and is_summed and length % (2 * rounding.LEAST_GROUP) == 0:
        bits = 8 if format == "int8" else 4

        def coded(at: slice) -> Coded:
            if not np.isfinite(chunk := read(at).astype(np.float32)).all():
                raise OverflowError
            return rounding.rounded(chunk, bits)

        try:
            return formats.packed(coded, shape, panel, is_transposed)
        except OverflowError:  # No code stands for an infinity or a NaN.
            pass
    return formats.packed(lambda at: read(at).astype(dtype.numpy, copy=False), shape, panel, is_transposed)
