"""Chooses how each of a model's weights is stored, and encodes them one at a time for `building`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from satura.ir.dtypes import Array, DType
from satura.llm import formats, products, rounding
from satura.llm.formats import FLOATS, PANEL, Coded, Encoded, Part, Rows, Stored
from satura.llm.graphs import Lowered

_LEAST_SIZE = 1024  # A smaller matrix takes no time to read.
_LEAST_WIDTH = 1024  # A narrower model has too little redundancy for four bits, so `int4` gives it a fifth.
_ROWS_WITH_FEEDBACK = 2048  # at once, since each column then costs a turn of a loop in Python

# For the matrices of some names, and whether each wants all pairs of columns: the moments that `calibration` gives.
Observe = Callable[[Mapping[str, bool]], dict[str, Array]]


@dataclass(frozen=True, eq=False)
class Published:
    """A weight in a file. Tied weights are one object."""

    shape: tuple[int, ...]
    whole: Callable[[], Array]  # in any type of float, or in its own type if it is none
    rows: Rows | None = None  # reads some rows as the file has them, if that is in codes
    is_transposed: bool = False  # The model has those rows as columns.
    kind: str = ""  # its type in the file


class _Matrix(NamedTuple):
    """Weights that multiply the same factor. They are stored as one, which a single kernel reads in longer streams."""

    members: dict[Published, list[str]]  # with their names
    is_transposed: bool
    is_summed: bool
    gives_logits: bool

    @property
    def counts(self) -> list[int]:
        return [x.shape[-1 if self.is_transposed else -2] for x in self.members]

    @property
    def shape(self) -> tuple[int, ...]:
        first = next(iter(self.members)).shape
        return (*first[:-2], sum(self.counts), first[-2 if self.is_transposed else -1])

    @property
    def name(self) -> str:
        return next(iter(self.members.values()))[0]


def encoded(published: Mapping[str, Published], step: Lowered, format: str, observe: Observe | None = None) -> Encoded:
    """Each weight that the step reads. Those that are no matrices stay exact."""
    uses, inputs = products.uses(step.graph.outputs), {name: node for node, name in step.named.items()}
    names: dict[Published, list[str]] = {}
    for name in (name for name in inputs if name in published):
        names.setdefault(published[name], []).append(name)
    matrices: dict[Hashable, _Matrix] = {}
    for weight, own in names.items():
        nodes = [inputs[name] for name in own]
        along, factors = (frozenset().union(*(table[x] for x in nodes)) for table in (uses.summed, uses.factors))
        is_table = not uses.looked_up.isdisjoint(nodes)
        is_large = len(weight.shape) in (2, 3) and prod(weight.shape) >= _LEAST_SIZE
        if is_large and (along in ({-1}, {-2}) or (is_table and not along and len(weight.shape) == 2)):
            may_join = len(weight.shape) == 2 and len(factors) == 1 and not is_table
            key = (factors, along, weight.kind, weight.is_transposed) if may_join else weight
            matrices.setdefault(key, _Matrix({}, along == {-2}, bool(along), uses.last in nodes)).members[weight] = own
        else:
            array = np.ascontiguousarray(weight.whole().astype(nodes[0].dtype.numpy, copy=False))
            yield dict.fromkeys(own, Stored((Part(weight.shape, DType.of(array.dtype)),))), [array]
    yield from _matrices(list(matrices.values()), format, observe)


def _matrices(matrices: Sequence[_Matrix], format: str, observe: Observe | None) -> Encoded:
    moments: dict[str, Array] = {}
    if format == "int4" and observe:
        # All pairs of columns are counted only where that takes no more memory than the matrix does.
        moments = observe({x.name: x.shape[0] >= x.shape[1] for x in matrices if x.is_summed and len(x.shape) == 2})
    is_narrow = any(x.gives_logits and x.shape[-1] < _LEAST_WIDTH for x in matrices)
    for matrix in matrices:
        # No later layer evens out the errors of the logits.
        bits = {"int8": 8, "int4": 6 if matrix.gives_logits else 4 + is_narrow}.get(format)
        stored, arrays = _packed(matrix, format, bits, moments.pop(matrix.name, None))
        spans = zip(matrix.members.values(), matrix.counts, [0, *accumulate(matrix.counts)], strict=False)
        yield {name: replace(stored, rows=count, first=first) for own, count, first in spans for name in own}, arrays


def _packed(matrix: _Matrix, format: str, bits: int | None, moments: Array | None) -> tuple[Stored, list[Array]]:
    shape, is_transposed = matrix.shape, matrix.is_transposed
    # A table that is only looked up is read a row at a time.
    panel = min(PANEL, 1 << (shape[-2] - 1).bit_length()) if matrix.is_summed else 1
    counts = [count * prod(shape[:-2]) for count in matrix.counts]
    as_they_are = [x.rows for x in matrix.members if x.rows and x.is_transposed == is_transposed]
    if as_they_are and format == "gguf":
        return formats.packed(formats.joined(as_they_are, counts), shape, panel, is_transposed)
    numbers = [x.whole() for x in matrix.members]
    rows = formats.joined([_rows_of(x.swapaxes(-1, -2) if is_transposed else x) for x in numbers], counts)

    def read(at: slice, dtype: DType) -> Array:
        return np.asarray(rows(at)).astype(dtype.numpy, copy=False)

    # A table costs one row a token, so fewer bits would lose accuracy and gain no time.
    if bits and matrix.is_summed and shape[-1] % (2 * rounding.LEAST_GROUP) == 0:
        importance = None if moments is None else rounding.Importance(moments)

        def coded(at: slice) -> Coded:
            if not np.isfinite(chunk := read(at, DType.float32)).all():
                raise OverflowError
            return rounding.rounded(chunk, bits, importance)

        try:
            least = _ROWS_WITH_FEEDBACK if importance and importance.feedback is not None else 0
            stored, arrays = formats.packed(coded, shape, panel, is_transposed, least)
            return formats.with_columns(stored, arrays, 1 / importance.stretch) if importance else (stored, arrays)
        except OverflowError:  # No code stands for an infinity or a NaN.
            pass
    own = DType.of(numbers[0].dtype)
    dtype = FLOATS.get(format, own if format == "gguf" or own.itemsize == 2 else DType.bfloat16)
    return formats.packed(lambda at: read(at, dtype), shape, panel, is_transposed)


def _rows_of(array: Array) -> Rows:
    """It numbers the rows of all matrices in turn, and copies nothing. No slice crosses from one to the next."""
    matrices = array.reshape(-1, *array.shape[-2:])
    return lambda at: matrices[at.start // array.shape[-2], at.start % array.shape[-2] :][: at.stop - at.start]
